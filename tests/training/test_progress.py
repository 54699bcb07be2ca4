from contextlib import closing
from types import SimpleNamespace

from covid_jax.runs.run_directory import RunDirectory
from covid_jax.training import metrics_logger
from covid_jax.training.progress import Progress


def test_a_run_without_a_terminal_logs_its_status_every_minute(tmp_path, monkeypatch, caplog):
    progress = Progress(20, None)
    monkeypatch.setattr(metrics_logger, "time", SimpleNamespace(monotonic=lambda: 500 + 30 * progress.step))
    with (
        caplog.at_level("INFO", "covid_jax"),
        closing(metrics_logger.MetricsLogger(RunDirectory(tmp_path), progress)) as logger,
    ):
        for step in range(1, 7):
            progress.step, progress.fraction = step, step / 20
            logger.add_losses({"dice": 1 / step})
            logger.log_losses()
    assert caplog.messages == [
        "step 3 (15%, 8.5 min left): losses dice 0.3333",
        "step 5 (25%, 7.5 min left): losses dice 0.2",
    ]


def test_the_clock_reserves_time_for_the_last_validation_and_skips_none_of_the_schedule():
    progress = Progress(None, 2.0)
    progress.advance_clock(20, is_training=False)
    progress.advance_clock(45)
    assert progress.fraction == 0.25
    progress.advance_clock(55, is_training=False)
    progress.validation_seconds = 5
    progress.advance_clock(75)
    assert progress.fraction == 0.5
    progress.advance_clock(115)
    assert progress.fraction == 1


def test_a_slow_startup_leaves_half_of_the_minutes_for_training():
    progress = Progress(None, 1.0)
    progress.record_startup(500)
    progress.advance_clock(515)
    assert progress.fraction == 0.5

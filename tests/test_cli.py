import os
import shutil
import subprocess
import sys
import warnings
import zipfile

import pytest

import covid_jax
from covid_jax import cli, runtime
from tests.builders import REPOSITORY_ROOT, launch_cli, save_dicom_series


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config=cgna"], "no config 'cgna'.*cgan"),
        (["--config=cgan", "--config.train.minuets=3"], r"Did you mean train\.minutes"),
        (["--config=cgan", "--config.train.steps=many"], "type int, not 'many'"),
        (["--config=cgan", "--config.train.steps", "0"], "above 0"),
        (["--config=cgan", "--config.train.steps=5", "--config.train.minutes=5"], "not both"),
        (["--config=cgan", "--config.data.fold=5", "--config.data.folds=5"], "fold from 0"),
        (["--config=cgan", "--config.data.split_by=scan"], "patient, slice"),
        (["--config=cgan", "--config.preprocess.size=100"], "multiple of 256"),
        (["--config=cgan", "--config.data.source=nowhere"], "nowhere does not exist"),
        (["--config.train.steps=5"], "--workdir alone"),
        (["--config=cgan", "--config.train.steps"], "Missing value for flag --config.train.steps"),
        (["--config=cgan", "--flagfile=nowhere"], "Unable to open flagfile"),
        (["predcit"], "no command 'predcit'"),
        (["predict", "scan.nii"], "required: --out"),
        (["predict", "scan.nii", "--out=out", "--model=nowhere"], "nowhere does not exist"),
        (["predict", "scan.nii", "--out=out", "--to_hu=1024"], "slope and an intercept"),
        (["compare", ".", "--out=out"], "not a run (folder|directory)"),
    ],
)
def test_invalid_arguments_exit_with_a_message(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        cli.main(arguments)


def test_help_shows_examples_and_imports_nothing_heavy():
    assert "covid-jax predict SCAN" in launch_cli("--help").communicate()[0]
    program = "import sys, covid_jax.cli; sys.exit(bool({'jax', 'numpy'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", program], cwd=REPOSITORY_ROOT).returncode == 0


NOTEBOOK_ARGV = ["-c", "import runpy, sys; sys.argv = ['main.py', 'predict', 'a b', '']; runpy.run_path('main.py')"]
SCRIPT_ARGV = ["-u", "main.py", "predict", "a b", ""]


@pytest.mark.skipif(not runtime.IS_GLIBC, reason="the huge pages tunable needs glibc")
@pytest.mark.parametrize(
    ("arguments", "variables", "expected_tunables"),
    [
        (SCRIPT_ARGV, {}, "glibc.malloc.hugetlb=1"),
        (SCRIPT_ARGV, {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=0"}, "glibc.malloc.hugetlb=1:glibc.malloc.hugetlb=0"),
        (SCRIPT_ARGV, {"COVID_JAX_RESTART": "no"}, None),
        (NOTEBOOK_ARGV, {}, None),
    ],
)
def test_only_a_standalone_process_restarts_with_huge_pages(arguments, variables, expected_tunables, tmp_path):
    (tmp_path / "main.py").write_text("""
import os, sys, covid_jax.cli as cli
cli.run_command = lambda command, arguments: print(os.environ.get("GLIBC_TUNABLES"), arguments, sys.prefix)
cli.main()
""")
    environment = {"PYTHONPATH": str(REPOSITORY_ROOT)} | variables
    output = subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, env=environment, text=True)
    assert output == f"{expected_tunables} ['a b', ''] {sys.prefix}\n"


def test_overrides_are_read_from_both_flag_forms_and_from_a_flagfile(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setitem(vars(covid_jax), "sweep", lambda **options: calls.append(options))
    (tmp_path / "flags").write_text("--config.data.source=my scans\n--seeds=3\n")
    flagfile = f"--flagfile={tmp_path / 'flags'}"
    cli.main(["sweep", "unet", "--config.seed", "4", "--out", "runs", "cgan", "--config.pretrained=None", flagfile])
    (options,) = calls
    assert options["overrides"] == {"seed": "4", "pretrained": "None", "data.source": "my scans"}
    assert options["configs"] == ["unet", "cgan"]
    assert options["out"] == "runs"
    assert options["seeds"] == 3


def test_command_line_shows_package_warnings_and_hides_dicom_warnings():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        runtime.configure_logging()
        for module in ("covid_jax.ct.geometry", "pydicom.valuerep"):
            warnings.warn_explicit(module, UserWarning, "file.py", 1, module=module)
    assert [str(warning.message) for warning in caught] == ["covid_jax.ct.geometry"]


def test_dir_lists_the_public_api():
    assert {*cli.COMMANDS, "load_model", "tune_process", "UserError"} <= set(dir(covid_jax))


def test_source_archive_builds_a_complete_wheel(tmp_path):
    ignored = shutil.ignore_patterns(".*", "tests", "out", "*-*", "build", "__pycache__")
    source = shutil.copytree(REPOSITORY_ROOT, tmp_path / "source", symlinks=True, ignore=ignored)
    assert not [path for path in source.rglob("*") if path.is_symlink()]  # a ZIP, and Windows, would lose them
    expected_files = {path.relative_to(source).as_posix() for path in source.glob("covid_jax/**/*.*")}
    expected_files |= {f"covid_jax/configs/{path.name}" for path in source.glob("configs/*.py")}
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "--no-build-isolation", "-w", tmp_path, source],
        check=True,
    )
    wheel = zipfile.ZipFile(next(tmp_path.glob("*.whl")))
    assert expected_files <= set(wheel.namelist())
    wheel.extractall(tmp_path / "installed")
    program = "from covid_jax import settings; settings.load_config('cgan'); print(settings.PACKAGED_CONFIG_DIRECTORY)"
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path / "installed", text=True)
    assert output.strip() == str(tmp_path / "installed/covid_jax/configs")


def test_library_calls_do_not_change_process_settings(chest_phantom, tmp_path):
    save_dicom_series(tmp_path / "series", chest_phantom.hu[2:4])
    program = """
import gc, logging, os, sys, warnings
import jax, pydicom.pixels.decoders as decoders

def get_process_state():
    dicom_filters = [rule for rule in warnings.filters if "dicom" in str(rule)]
    plugins = decoders.JPEGLosslessSV1Decoder.available_plugins
    is_log_disabled = logging.getLogger("pydicom").disabled
    return dicom_filters, plugins, jax.config.values, gc.get_threshold(), is_log_disabled, sys.stdout

before = repr(get_process_state())
import covid_jax
covid_jax.runtime._call_glibc = None
covid_jax.predict(sys.argv[1] + "/series", sys.argv[1] + "/out", dicom_seg=True)
assert repr(get_process_state()) == before
"""
    environment = {name: value for name, value in os.environ.items() if "CACHE_DIR" not in name}
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path], cwd=REPOSITORY_ROOT, env=environment)
    assert output == b""

"""Exceptions that the command line prints as a message instead of a traceback."""

import errno
import re
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

PROGRAMMING_ERRORS = (AssertionError, AttributeError, ImportError, LookupError, NameError, TypeError)
TRANSIENT_ERRNOS = {errno.EIO, errno.ESTALE, errno.ENOMEM, errno.EMFILE, errno.EHOSTUNREACH, errno.ENETUNREACH}
TRANSIENT_STATUS = re.compile("UNAVAILABLE|RESOURCE_EXHAUSTED|DEADLINE_EXCEEDED")  # from TensorStore and XLA


class UserError(Exception):
    """An error that the user can correct. The message names the cause and the remedy."""


class TransientError(UserError):
    """A memory, network or disk failure. The file may be intact, so a retry can succeed."""


class SignalInterrupt(KeyboardInterrupt):
    """The signal `signal_number` interrupted a command, which saved its progress first."""

    def __init__(self, signal_number: int, message: str) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def format_list(items: Iterable[object], max_items: int = 8) -> str:
    """Joins the first `max_items` of `items` with commas and counts the rest."""
    names = [str(item) for item in items]
    return ", ".join(names[:max_items]) + (f" and {len(names) - max_items} more" if len(names) > max_items else "")


def format_error(error: Exception) -> str:
    """Returns the message of `error` as one line of at most 200 characters, or its type's name if it has none."""
    return " ".join(str(error).split())[:200] or type(error).__name__


@contextmanager
def translate_read_errors(path: object, *content_errors: type[Exception]) -> Iterator[None]:
    """Converts what a reader raises into a `UserError` or `TransientError` that names `path`.

    Decoders raise every type on corrupt input (pydicom raises `AttributeError` for a missing tag), so the type alone
    does not identify a bug. One of `PROGRAMMING_ERRORS` propagates unchanged if this package's code raised it, unless
    `content_errors` lists it, as `KeyError` for a block that indexes stored JSON.
    """
    try:
        yield
    except UserError:
        raise
    except FileNotFoundError:
        raise UserError(f"{path} does not exist. Check the path.") from None
    except Exception as error:
        if _is_programming_error(error) and not isinstance(error, content_errors):
            raise
        reason = format_error(error)
        if _is_transient(error):
            raise TransientError(f"{path} could not be read just now ({reason}). Run the command again.") from error
        raise UserError(f"{path} cannot be read ({reason}). If it is damaged, copy it again.") from error


def _is_programming_error(error: Exception) -> bool:
    *_, (raising_frame, _) = traceback.walk_tb(error.__traceback__)
    module_name = raising_frame.f_globals.get("__name__", "")
    return isinstance(error, PROGRAMMING_ERRORS) and module_name.startswith("covid_jax.")


def _is_transient(error: Exception) -> bool:
    return (
        isinstance(error, MemoryError | ConnectionError | TimeoutError)
        or getattr(error, "errno", None) in TRANSIENT_ERRNOS
        or bool(TRANSIENT_STATUS.search(str(error)))
    )

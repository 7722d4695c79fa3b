"""torchface's exceptions and warnings, and functions that format their messages."""

from collections.abc import Collection, Sequence
from itertools import islice


class InputError(ValueError):
    """A config, data set or model file cannot be used. The message says why."""


class AcquisitionError(InputError):
    """A failure to acquire: an image shows no face, or several and no clear subject."""


class DataWarning(UserWarning):
    """Images were excluded, or were interpreted in a way that may affect the results."""


class NotFittedError(RuntimeError):
    """A module was used before `fit`."""


class ConvergenceWarning(UserWarning):
    """A solver stopped before it reached its tolerance."""


def raise_input_errors(source: object, errors: Sequence[str]) -> None:
    """Raise one `InputError` that lists all the `errors` of `source`, unless there are none."""
    if len(errors) == 1:
        raise InputError(f"{source}: {errors[0]}")
    if errors:
        raise InputError("\n  ".join([f"{source}: {len(errors)} errors", *errors]))


def format_list(items: Collection[str], separator: str = ", ", max_count: int = 5) -> str:
    """Join the first `max_count` items, and state how many are omitted."""
    shown = list(islice(items, max_count))
    if len(items) > max_count:
        shown.append(f"and {len(items) - max_count} more")
    return separator.join(shown)


def format_exception(error: BaseException) -> str:
    """Format an unexpected exception as one line of at most 500 characters, with its type."""
    return " ".join([f"{type(error).__name__}:", *str(error).split()]).removesuffix(":")[:500]

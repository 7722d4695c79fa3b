"""Progress reporting that is independent of the terminal. The commands set `display`."""

from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

display: ContextVar[Callable[[Iterable[Any], str, int], Iterator[Any]] | None] = ContextVar(
    "display", default=None
)


def track_progress[T](
    items: Iterable[T], description: str, total: int | None = None
) -> Iterable[T]:
    """Iterate over `items` through the current `display`, if one is set."""
    if (display_progress := display.get()) is None:
        return items
    if total is None:
        items = list(items)
        total = len(items)
    return display_progress(items, description, total)

"""Long work as a generator, so that a widget can pause it, or drop it, between two steps."""

from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, closing
from typing import Any, TypeVar

T = TypeVar("T")
Steps = Generator[float, None, T]  # yields the share that is done, and returns the result


def finished(steps: Steps[T]) -> T:
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]


def each_within(context: Callable[[], AbstractContextManager[Any]], steps: Steps[T]) -> Steps[T]:
    """Enter the context anew for each step. A `with` around a `yield` would outlast the step."""
    with closing(steps):
        while True:
            with context():
                try:
                    share = next(steps)
                except StopIteration as end:
                    return end.value  # type: ignore[no-any-return]
            yield share

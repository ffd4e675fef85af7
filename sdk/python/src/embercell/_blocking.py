"""Makes a plain method of an async one, with the same signature and documentation."""

import functools
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import Concatenate, Generic, ParamSpec, TypeVar, cast

Inner = TypeVar("Inner")
T = TypeVar("T")
Result = TypeVar("Result")
P = ParamSpec("P")


class Blocking(Generic[Inner]):
    """The sync face of an async object whose session has a `BlockingWire`."""

    def __init__(self, inner: Inner) -> None:
        self._inner = inner


def finish(work: Awaitable[T]) -> T:
    try:
        next(work.__await__())
    except StopIteration as end:
        return cast(T, end.value)
    raise RuntimeError("a call of the sync client waited for an event loop")


def iterate(items: AsyncGenerator[T, None]) -> Generator[T, None, None]:
    try:
        while True:
            yield finish(anext(items))
    except StopAsyncIteration:
        return
    finally:
        finish(items.aclose())


def blocking_as(
    method: Callable[Concatenate[Inner, P], T], convert: Callable[[T], Result]
) -> Callable[Concatenate[Blocking[Inner], P], Result]:
    @functools.wraps(method, assigned=("__name__", "__doc__"))
    def plain(self: Blocking[Inner], /, *arguments: P.args, **keywords: P.kwargs) -> Result:
        return convert(method(self._inner, *arguments, **keywords))

    return plain


def blocking(method: Callable[Concatenate[Inner, P], Awaitable[T]]) -> Callable[Concatenate[Blocking[Inner], P], T]:
    return blocking_as(method, finish)


def iterating(
    method: Callable[Concatenate[Inner, P], AsyncGenerator[T, None]],
) -> Callable[Concatenate[Blocking[Inner], P], Generator[T, None, None]]:
    return blocking_as(method, iterate)


@contextmanager
def iterate_within(
    block: AbstractAsyncContextManager[AsyncGenerator[T, None]],
) -> Generator[Generator[T, None, None], None, None]:
    items = finish(block.__aenter__())
    try:
        yield iterate(items)
    finally:
        finish(block.__aexit__(None, None, None))

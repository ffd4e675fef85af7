"""Waits for a task, a command or a sandbox. The server holds each request until there is news."""

import time
from collections.abc import Callable
from typing import TypeVar

from ._call import Call, Identified
from ._errors import WaitTimeoutError
from ._session import Session

Awaited = TypeVar("Awaited", bound=Identified)

DEFAULT_WAIT_SECONDS = 86_400.0
# Proxies tend to give up on a request that is silent for a minute.
_HELD_SECONDS = 30.0
# A server that is stopping answers at once, and must not be asked in a tight loop.
_LEAST_ROUND_SECONDS = 0.25


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds

    def next_wait_seconds(self) -> float:
        return round(max(0.0, min(self._end - time.monotonic(), _HELD_SECONDS)), 3)


async def wait_until(
    session: Session, path: str, record: Awaited, is_over: Callable[[Awaited], bool], deadline: Deadline
) -> Awaited:
    while not is_over(record):
        seconds, began = deadline.next_wait_seconds(), time.monotonic()
        if seconds == 0:
            error = WaitTimeoutError("wait_timed_out", f"gave up waiting for {record.id}")
            error.id = record.id
            raise error
        record = await session.record(type(record), Call("GET", path, {"wait": seconds}))
        early = min(seconds, _LEAST_ROUND_SECONDS) - (time.monotonic() - began)
        if early > 0 and not is_over(record):
            await session.wire.sleep(early)
    return record

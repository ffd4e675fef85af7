"""Server-sent events, and those of a task."""

import base64
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, NamedTuple

from ._call import Call
from ._errors import TransportError
from ._parsing import parse
from ._records import DoneEvent, OutputEvent, StateEvent, Task, TaskEvent
from ._session import Answer, check_size

# A finished task is the largest, with its command line and its artifacts' paths.
_MAX_EVENT_BYTES = 64 << 20


class Event(NamedTuple):
    name: str
    id: str
    data: Any


async def server_sent_events(answer: Answer) -> AsyncGenerator[Event, None]:
    """Each of these streams has a last event, at which its reader stops. So any other end is a break."""
    pending = b""
    async for chunk in answer:
        check_size(len(pending) + len(chunk), _MAX_EVENT_BYTES)
        # As bytes: text would also be split at the Unicode line ends in a guest's output.
        *blocks, pending = (pending + chunk).split(b"\n\n")
        for block in blocks:
            lines = (line.decode().partition(":") for line in block.split(b"\n"))
            fields = {name: value.removeprefix(" ") for name, _, value in lines}
            if "data" in fields:
                yield Event(fields.get("event", ""), fields.get("id", ""), json.loads(fields["data"]))
    raise TransportError("connection_lost", "the events ended before their last")


class EventPlace:
    def __init__(self, path: str) -> None:
        self._path = path
        self._last_id = ""
        self._state: StateEvent | None = None

    def call(self) -> Call:
        return Call("GET", self._path, headers={"Last-Event-ID": self._last_id} if self._last_id else {})

    async def read(self, answer: Answer) -> AsyncGenerator[TaskEvent, None]:
        async with aclosing(server_sent_events(answer)) as events:
            async for name, self._last_id, data in events:
                if name == "done":
                    yield DoneEvent(task=parse(Task, data))
                    return
                if name in ("stdout", "stderr"):
                    yield _output(name, data)
                # The server begins each connection with the state, changed or not.
                elif name == "state" and (state := parse(StateEvent, data)) != self._state:
                    self._state = state
                    yield state


def _output(name: str, data: Any) -> OutputEvent:
    exact = base64.b64decode(data["base64"]) if "base64" in data else data["text"].encode()
    return OutputEvent(
        channel="stdout" if name == "stdout" else "stderr", offset=data["offset"], data=exact, text=data["text"]
    )

"""The commands of one sandbox."""

from __future__ import annotations

import base64
import builtins
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import replace
from signal import Signals
from typing import TYPE_CHECKING, Any

from . import _stdin
from ._body import as_bytes
from ._call import SETTLING_SECONDS, Call, below, creation, json_body
from ._downloads import DEFAULT_READ_BYTES
from ._options import CommandLine, CommandOptions
from ._records import Channel, Command
from ._session import Session, gather
from ._streams import OutputPlace, follow
from ._waiting import DEFAULT_WAIT_SECONDS, Deadline, wait_until

if TYPE_CHECKING:
    from typing_extensions import Unpack


class AsyncCommands:
    """Each method takes a command, its id, or `"main"` for the one that the sandbox began with."""

    def __init__(self, session: Session, sandbox_path: str) -> None:
        self._session = session
        self._path = f"{sandbox_path}/commands"

    async def run(
        self, command: CommandLine, *, wait_seconds: float = DEFAULT_WAIT_SECONDS, **options: Unpack[CommandOptions]
    ) -> Command:
        """Returns the command once it is done, however it ended. Giving up the wait does not end it."""
        deadline = Deadline(wait_seconds)
        started = await self._create({"command": command, **options}, deadline.next_wait_seconds())
        return await self._until_done(started, deadline)

    async def start(
        self, command: CommandLine, *, background: bool = True, **options: Unpack[CommandOptions]
    ) -> Command:
        """Returns once it has begun. In the `background` it has no default timeout, and lets the sandbox go idle."""
        return await self._create({"command": command, "background": background, **options}, 0)

    async def get(self, command: Command | str) -> Command:
        """The command as it is now."""
        return await self._session.record(Command, Call("GET", below(self._path, command)))

    async def wait(self, command: Command | str, *, wait_seconds: float = DEFAULT_WAIT_SECONDS) -> Command:
        """Returns the command once it is done."""
        deadline = Deadline(wait_seconds)
        return await self._until_done(await self.get(command), deadline)

    async def list(self) -> builtins.list[Command]:
        """Newest first, and without previews of their output."""
        return await self._session.records(Command, Call("GET", self._path))

    def stream_output(
        self, command: Command | str, channel: Channel = "stdout", *, offset: int | None = None
    ) -> AsyncGenerator[bytes, None]:
        """The exact bytes as they come, from `offset` or else from the first that is kept, until it is done."""
        return follow(self._session, OutputPlace(below(below(self._path, command), channel), offset, follow=True))

    async def read_output(
        self, command: Command | str, channel: Channel = "stdout", *, max_bytes: int = DEFAULT_READ_BYTES
    ) -> bytes:
        """The exact bytes that are kept of what it has written so far."""
        place = OutputPlace(below(below(self._path, command), channel), None)
        async with aclosing(follow(self._session, place)) as chunks:
            return await gather(chunks, max_bytes)

    async def write_stdin(self, command: Command | str, data: str | bytes) -> None:
        """Appends to the input of a command with `stdin_open`. No other client may write to it meanwhile."""
        await _stdin.write(self._session, below(self._path, command), data)

    async def close_stdin(self, command: Command | str) -> None:
        """Ends its input, unless that has ended."""
        await _stdin.close(self._session, below(self._path, command))

    async def signal(self, command: Command | str, signal: str | Signals = "SIGTERM") -> None:
        """To its process group. SIGKILL goes to all that descends from it."""
        body = json_body({"signal": signal.name if isinstance(signal, Signals) else signal})
        path = f"{below(self._path, command)}/signal"
        await self._session.send(Call("POST", path, body=body, patience_seconds=SETTLING_SECONDS))

    async def _create(self, fields: Mapping[str, Any], wait_seconds: float) -> Command:
        request = dict(fields)
        key, stdin = request.pop("idempotency_key", None), request.pop("stdin", None)
        if stdin is not None:
            request["stdin_base64"] = base64.b64encode(as_bytes(stdin)).decode()
        call = creation(self._path, json_body(request), key, wait_seconds)
        return await self._session.record(Command, replace(call, patience_seconds=SETTLING_SECONDS))

    async def _until_done(self, command: Command, deadline: Deadline) -> Command:
        return await wait_until(self._session, below(self._path, command), command, lambda now: now.done, deadline)

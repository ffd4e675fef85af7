"""Lets one test run against both clients. `tests/blackbox/sdk.rs` starts the server."""

import asyncio
import inspect
import os
import tempfile
import unittest
import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any

from embercell import AsyncEmbercell, Embercell, EmbercellError
from relay import Relay

SERVER = os.environ["EMBERCELL_URL"]
assert "://127.0.0.1:" in SERVER


async def do(outcome: Any) -> Any:
    return await outcome if inspect.isawaitable(outcome) else outcome


async def step(items: Any) -> Any:
    return await anext(items) if isinstance(items, AsyncIterator) else next(items)


async def rest(items: Any) -> list[Any]:
    return [item async for item in items] if isinstance(items, AsyncIterator) else list(items)


@asynccontextmanager
async def within(block: Any) -> AsyncIterator[Any]:
    if hasattr(block, "__aenter__"):
        async with block as entered:
            yield entered
    else:
        with block as entered:
            yield entered


def numbered(length: int) -> bytes:
    """Bytes in which a lost, repeated or swapped piece shows."""
    return b"".join(number.to_bytes(64, "little") for number in range(length // 64 + 1))[:length]


class Flavour(unittest.IsolatedAsyncioTestCase):
    kind: type

    async def asyncSetUp(self) -> None:
        asyncio.get_running_loop().set_debug(False)
        self.client = self.connect()
        self.labels = {"test": uuid.uuid4().hex}
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def connect(self, url: str | None = None, **settings: Any) -> Any:
        client = self.kind(url, **settings)
        self.addAsyncCleanup(self.call, client.close)
        return client

    def relayed(self, **settings: Any) -> tuple[Relay, Any]:
        relay = Relay(SERVER)
        self.addCleanup(relay.close)
        return relay, self.connect(relay.url, **settings)

    async def call(self, method: Any, *arguments: Any) -> Any:
        """Unlike `do`, it lets calls of the sync client run side by side."""
        if inspect.iscoroutinefunction(method):
            return await method(*arguments)
        return await asyncio.to_thread(method, *arguments)

    async def sandbox(self, client: Any = None, **options: Any) -> Any:
        sandbox = await do((client or self.client).sandboxes.create(**options))
        self.addAsyncCleanup(self.remove, sandbox.id)
        return sandbox

    async def remove(self, sandbox_id: str) -> None:
        await do((await do(self.client.sandboxes.get(sandbox_id))).delete())

    async def sh(self, sandbox: Any, script: str) -> str:
        command = await do(sandbox.commands.run(script))
        self.assertEqual(command.state, "succeeded", command)
        return command.stdout.preview

    @contextmanager
    def raises(self, kind: type[EmbercellError], code: str) -> Iterator[Any]:
        with self.assertRaises(kind) as caught:
            yield caught
        self.assertEqual(caught.exception.code, code)


def in_both_flavours(tests: type) -> type:
    """Puts a test case for each client in the module of `tests`."""
    module = inspect.getmodule(tests)
    for prefix, kind in (("Sync", Embercell), ("Async", AsyncEmbercell)):
        name = prefix + tests.__name__
        setattr(module, name, type(name, (tests, Flavour), {"kind": kind, "__module__": tests.__module__}))
    return tests

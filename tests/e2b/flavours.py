"""Lets one test run against both the sync and the async SDK."""

import asyncio
import inspect
import os
import unittest
import urllib.error
import urllib.request
from importlib.metadata import version

import e2b

# Without these, an SDK calls E2B's own service.
assert all(os.environ[name].startswith("http://127.0.0.1:") for name in ("E2B_API_URL", "E2B_SANDBOX_URL"))

IS_CURRENT = version("e2b") == "2.68.0"
# Only a hang takes this long, even under emulation.
PATIENCE = 280


async def do(outcome):
    return await outcome if inspect.isawaitable(outcome) else outcome


async def eventually(look):
    for _ in range(PATIENCE * 10):
        if found := await do(look()):
            return found
        await asyncio.sleep(0.1)
    raise AssertionError("it never came true")


async def all_pages(paginator):
    items = []
    while paginator.has_next:
        items += await do(paginator.next_items())
    return items


def fetch(url, data=None, headers=None):
    """The status and the body of a plain request."""
    try:
        with urllib.request.urlopen(urllib.request.Request(url, data, headers or {}), timeout=PATIENCE) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()


class Flavour(unittest.IsolatedAsyncioTestCase):
    Sandbox = e2b.Sandbox
    is_async = False

    async def asyncSetUp(self):
        asyncio.get_running_loop().set_debug(False)

    async def create(self, **options):
        sandbox = await do(self.Sandbox.create(**{"timeout": 3000, "request_timeout": PATIENCE, **options}))
        self.addAsyncCleanup(self.kill, sandbox.sandbox_id)
        return sandbox

    async def kill(self, sandbox_id):
        return await do(self.Sandbox.kill(sandbox_id))

    async def sh(self, sandbox, script, **options):
        return (await do(sandbox.commands.run(script, timeout=PATIENCE, **options))).stdout


def in_both_flavours(tests):
    """Puts a sync and an async test case in the module of `tests`."""
    module = inspect.getmodule(tests)
    for name, sandbox in (("Sync", e2b.Sandbox), ("Async", e2b.AsyncSandbox)):
        fields = {"Sandbox": sandbox, "is_async": name == "Async", "__module__": module.__name__}
        setattr(module, name + tests.__name__, type(name + tests.__name__, (tests, Flavour), fields))
    return tests

"""Every method of the SDK's sandboxes, commands, terminals and files has a test that calls it."""

import inspect
import re
import unittest
from pathlib import Path

import e2b
from e2b.sandbox_async.commands import command as async_command
from e2b.sandbox_async.commands import pty as async_pty
from e2b.sandbox_async.filesystem import filesystem as async_filesystem
from e2b.sandbox_sync.commands import command, pty
from e2b.sandbox_sync.filesystem import filesystem

# It only formats the address of a gateway that Embercell refuses to start.
UNTESTED = {"get_mcp_url"}


class Coverage(unittest.TestCase):
    def test_no_method_is_left_out(self):
        tests = "".join(path.read_text() for path in Path(__file__).parent.glob("*.py"))
        for receiver, classes in [
            (r"\w+", [e2b.Sandbox, e2b.AsyncSandbox, e2b.CommandHandle, e2b.AsyncCommandHandle]),
            ("watch", [e2b.WatchHandle, e2b.AsyncWatchHandle]),
            ("commands", [command.Commands, async_command.Commands]),
            ("pty", [pty.Pty, async_pty.Pty]),
            ("files", [filesystem.Filesystem, async_filesystem.Filesystem]),
        ]:
            methods = {name for one in classes for name, _ in inspect.getmembers(one, callable) if name[0] != "_"}
            missing = {name for name in methods if not re.search(rf"\b{receiver}\.{name}\b", tests)}
            self.assertEqual(missing - UNTESTED, set())

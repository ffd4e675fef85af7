"""`embercell mcp`, as the protocol's own client sees it. The black-box suite runs this."""

import asyncio
import base64
import contextlib
import json
import os
import re
import subprocess
import unittest

from mcp import Client, ClientSession, MCPError, StdioServerParameters, stdio_client

PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(range(256))).decode()


def server(*flags):
    return StdioServerParameters(command="embercell", args=["mcp", *flags], env=dict(os.environ))


def cli(*words):
    return subprocess.run(["embercell", "sandboxes", *words], check=True, capture_output=True, text=True).stdout


def running():
    return [sandbox["id"] for sandbox in json.loads(cli("list", "--json"))]


class Tools(unittest.IsolatedAsyncioTestCase):
    @contextlib.asynccontextmanager
    async def connected(self, *flags):
        async with Client(server(*flags)) as self.client:
            yield

    async def works(self, tool, **arguments):
        result = await self.client.call_tool(tool, arguments)
        self.assertFalse(result.is_error, result.content)
        return result.content[0].text

    async def fails(self, tool, **arguments):
        result = await self.client.call_tool(tool, arguments)
        self.assertTrue(result.is_error, result.content)
        return result.content[0].text

    async def eventually(self, holds):
        for _ in range(300):
            if await holds():
                return
            await asyncio.sleep(0.2)
        self.fail("it never came to hold")

    async def test_a_client_that_begins_with_initialize_gets_the_tools_and_no_sandbox_yet(self):
        async with stdio_client(server()) as streams, ClientSession(*streams) as session:
            self.assertEqual((await session.initialize()).server_info.name, "embercell")
            tools = {tool.name: tool for tool in (await session.list_tools()).tools}
            self.assertEqual(running(), [])
        self.assertEqual(len(tools), 8)
        self.assertEqual(tools["run_code"].input_schema["required"], ["code"])
        self.assertNotIn("$ref", json.dumps([tool.input_schema for tool in tools.values()]))
        readers = [name for name, tool in tools.items() if tool.annotations.read_only_hint]
        self.assertEqual(readers, ["check_command", "read_file", "list_files"])

    async def test_code_and_commands_share_one_sandbox_that_ends_with_the_conversation(self):
        async with self.connected("--env", "GREETING=hello"):
            names = await asyncio.gather(*(self.works("run_command", command="hostname") for _ in range(3)))
            self.assertEqual((len(set(names)), len(running())), (1, 1))
            self.assertEqual(await self.works("run_code", code="print(6 * 7)"), "42\n[exit code 0]")
            said = await self.fails("run_code", language="bash", code="echo $GREETING; echo no >&2; exit 3")
            self.assertEqual(said, "hello\n[stderr]\nno\n[exit code 3]")
            self.assertIn("node", await self.fails("run_code", language="javascript", code="1"))
            said = await self.works(
                "run_command", command="pwd; cat; echo $A", stdin="in ", workdir="/tmp", env={"A": "b"}
            )
            self.assertEqual(said, "/tmp\nin b\n[exit code 0]")
            self.assertEqual(await self.works("run_command", command="echo {1..3}"), "1 2 3\n[exit code 0]")
            self.assertEqual(await self.fails("run_command", command="sleep 99", timeout_seconds=0.2), "[timed out]")
            for lines, is_whole in [(3000, True), (500_000, False)]:
                said = await self.works("run_command", command=f"seq {lines}")
                self.assertTrue(said.startswith("1\n2\n") and said.endswith(f"\n{lines}\n[exit code 0]"))
                self.assertEqual(("left out" not in said, len(said) < 17_000), (is_whole, True))
        self.assertEqual(running(), [])

    async def test_a_background_command_is_checked_and_stopped_and_a_cancelled_call_is_killed(self):
        async with self.connected():
            said = await self.works("run_command", command="echo up; sleep 3000", background=True)
            command = re.search(r"id (\S+)\]", said)[1]
            self.assertIn("up\n[running", await self.works("check_command", id=command, wait_seconds=2.5))
            self.assertEqual(await self.works("stop_command", id=command), "up\n[killed by signal 9]")

            async def sleepers():
                return (await self.works("run_command", command="pgrep -cx sleep; true")).split()[0]

            async def has(count):
                return await sleepers() == count

            call = asyncio.create_task(self.client.call_tool("run_command", {"command": "sleep 3000"}))
            await self.eventually(lambda: has("1"))
            call.cancel()
            await self.eventually(lambda: has("0"))

    async def test_files_are_written_read_and_listed(self):
        async with self.connected():
            wrote = await self.works("write_file", path="a b/é.txt", content="€" * 30_000)
            self.assertEqual(wrote, "Wrote 90000 bytes to /home/user/a b/é.txt")
            first = await self.works("read_file", path="a b/é.txt")
            self.assertEqual(first, "€" * 21_845 + "\n[the file goes on at offset 65535]")
            self.assertEqual(await self.works("read_file", path="a b/é.txt", offset=65535), "€" * 8155)
            await self.works("write_file", path="a b/plot.png", content=PNG, base64=True)
            image = (await self.client.call_tool("read_file", {"path": "a b/plot.png"})).content[0]
            self.assertEqual((image.mime_type, image.data), ("image/png", PNG))
            listed = await self.works("list_files", path="a b")
            self.assertEqual(listed, "/home/user/a b/plot.png (264 bytes)\n/home/user/a b/é.txt (90000 bytes)")
            self.assertIn("neither text", await self.fails("read_file", path="/usr/bin/bash"))
            self.assertIn("missing", await self.fails("read_file", path="missing"))
            self.assertIn("denied", await self.fails("write_file", path="/etc/passwd", content=""))
            self.assertIn("in full", await self.fails("write_file", path="~/note", content=""))

    async def test_a_model_can_loosen_nothing_and_learns_what_was_denied(self):
        async with self.connected("--allow", "ok.test"):
            self.assertIn("hello", await self.works("run_command", command="curl -s ok.test"))

            async def is_told():
                return "denied: bad.test" in await self.fails("run_command", command="curl -s bad.test")

            await self.eventually(is_told)
            for field in ["user", "egress"]:
                self.assertIn(field, await self.fails("run_command", command="id", **{field: "root"}))
            self.assertIn("code", await self.fails("run_code"))
            with self.assertRaises(MCPError):
                await self.client.call_tool("set_egress", {})

    async def test_a_sandbox_is_kept_alive_and_one_that_is_lost_or_reset_is_replaced(self):
        async with self.connected("--ttl-seconds", "4"):
            await self.works("run_command", command="touch kept; sleep 5")
            for ending in ["stop", "delete"]:
                cli(ending, *running())
                self.assertIn("the sandbox is gone", await self.fails("list_files"))
                self.assertNotIn("kept", await self.works("list_files"))
            before = running()
            await self.works("reset_sandbox")
            await self.works("list_files")
            self.assertTrue(len(running()) == 1 and running() != before)

    async def test_a_sandbox_that_was_named_is_left_running(self):
        sandbox = cli("create").strip()
        async with self.connected("--sandbox", sandbox):
            await self.works("write_file", path="note", content="left")
            self.assertIn("--sandbox", await self.fails("reset_sandbox"))
        self.assertEqual(cli("exec", "-n", sandbox, "cat", "note"), "left")
        cli("delete", sandbox)

    async def test_it_needs_no_server_on_the_host(self):
        async with self.connected("--local"):
            self.assertEqual(await self.works("run_code", code="print('here')"), "here\n[exit code 0]")
            self.assertEqual(running(), [])


if __name__ == "__main__":
    unittest.main()

import json
import os
import threading
import time
from collections.abc import Iterator
from unittest.mock import patch

import httpx
from embercell import Embercell, OutputEvent, ServerError, StateEvent, TooManyRequestsError, TransportError
from flavours import do, in_both_flavours, numbered, rest, step, within
from relay import PATIENCE_SECONDS, Fault, answered, cut_after, lost, passed, rewritten


def problem(code: str) -> bytes:
    return json.dumps({"code": code, "detail": "said the relay"}).encode()


def turned_away(retry_after: int = 0) -> Fault:
    return answered(f"503 Unavailable\r\nRetry-After: {retry_after}", problem("too_many_connections"))


INTERRUPTED = rewritten(lambda _: problem("shutting_down"), "503 Unavailable")


@in_both_flavours
class Retries:
    def setUp(self) -> None:
        hurry = patch("embercell._retries._FIRST_DELAY_SECONDS", 0.01)
        hurry.start()
        self.addCleanup(hurry.stop)

    async def test_a_creation_whose_answer_is_lost_makes_one_thing(self) -> None:
        relay, client = self.relayed()
        relay.spoil("POST /v1/tasks", lost, cut_after(300), INTERRUPTED, answered("502 Bad Gateway", b"<html>"))
        task = await do(client.tasks.run("true", labels=self.labels))
        self.assertEqual([one.id for one in await rest(client.tasks.list(labels=self.labels))], [task.id])
        self.assertEqual(len(relay.seen("POST /v1/tasks")), 5)

        for route in ("uploads", r"sandboxes\?", "commands"):
            relay.spoil(f"POST .*/{route}", lost)
        upload = await do(client.uploads.create(self.labels["test"]))
        self.assertEqual([one for one in await rest(client.uploads.list()) if one.sha256 == upload.sha256], [upload])
        sandbox = await self.sandbox(client, labels=self.labels)
        self.assertEqual(len(await rest(client.sandboxes.list(labels=self.labels))), 1)
        self.assertEqual(await self.sh(sandbox, "echo once >>log; cat log"), "once\n")

    async def test_a_deletion_whose_answer_is_lost_succeeds(self) -> None:
        relay, client = self.relayed()
        upload = await do(client.uploads.create("brief"))
        relay.spoil("DELETE", lost)
        await do(client.uploads.delete(upload))
        self.assertEqual(len(relay.seen("DELETE")), 2)
        self.assertNotIn(upload, await rest(client.uploads.list()))

    async def test_what_is_not_safe_to_repeat_is_sent_once_if_it_may_have_arrived(self) -> None:
        relay, client = self.relayed()
        sandbox = await self.sandbox(client, command="sleep 99", files={"a": "a"})
        for pattern, call in {
            "move": lambda: sandbox.files.move("a", "b"),
            "DELETE": lambda: sandbox.files.remove("b"),
            "signal": lambda: sandbox.commands.signal("main", "SIGCONT"),
            "ports": lambda: sandbox.ports.open(8000),
            "fork": sandbox.fork,
            "snapshots": sandbox.snapshot,
            "cancel": lambda: client.tasks.cancel_matching(labels=self.labels),
        }.items():
            relay.spoil(pattern, turned_away(), lost, INTERRUPTED)
            with self.subTest(pattern):
                with self.raises(TransportError, "connection_lost") as caught:
                    await do(call())
                self.assertEqual((caught.exception.may_have_arrived, len(relay.seen(pattern))), (True, 2))
                with self.raises(ServerError, "shutting_down"):
                    await do(call())

    async def test_it_comes_back_when_the_server_says(self) -> None:
        # This tenant may make one request a second.
        impatient, client = (self.connect(key=os.environ["THROTTLED_KEY"], max_retries=most) for most in (0, 1))
        with self.raises(TooManyRequestsError, "rate_limited") as caught:
            for _ in range(50):
                await rest(impatient.tasks.list())
        self.assertEqual(caught.exception.retry_after_seconds, 1)
        self.assertEqual(await rest(client.tasks.list()), [])

    async def test_retries_are_bounded_in_number_and_in_delay(self) -> None:
        relay, client = self.relayed(max_retries=3)
        relay.spoil("tasks", *[lost] * 5)
        with self.raises(TransportError, "connection_lost"):
            await rest(client.tasks.list())
        relay.spoil("uploads", turned_away(retry_after=31))
        with self.raises(ServerError, "too_many_connections"):
            await rest(client.uploads.list())
        relay.spoil("snapshots", answered("500 Internal", problem("internal")))
        with self.raises(ServerError, "internal"):
            await rest(client.snapshots.list())
        self.assertEqual([len(relay.seen(route)) for route in ("tasks", "uploads", "snapshots")], [4, 1, 1])

    async def test_a_server_that_is_away_is_waited_for_once_it_has_answered(self) -> None:
        relay, client = self.relayed(max_retries=12)
        relay.close()
        began = time.monotonic()
        with self.raises(TransportError, "unreachable") as caught:
            await rest(client.tasks.list())
        self.assertFalse(caught.exception.may_have_arrived)
        self.assertLess(time.monotonic() - began, 5)

        relay.listen()
        await rest(client.snapshots.list())
        relay.close()
        threading.Timer(0.1, relay.listen).start()
        self.assertEqual(await do(client.tasks.cancel_matching(labels=self.labels)), [])

    async def test_a_broken_stream_goes_on_where_it_was_for_as_long_as_it_gets_further(self) -> None:
        (relay, client), data = self.relayed(max_retries=2), numbered(400_000)
        task = await do(client.tasks.run("cat", stdin=data))
        relay.spoil("stdout", *[cut_after(50_000)] * 5)
        self.assertEqual(b"".join(await rest(client.tasks.stream_output(task))), data)
        relay.spoil("stdout", cut_after(50_000), *[lost] * 3)
        with self.raises(TransportError, "connection_lost"):
            await do(client.tasks.read_output(task))

    async def test_broken_events_come_once_each(self) -> None:
        def cut_after_output(answer: Iterator[bytes]) -> Iterator[bytes]:
            seen = b""
            for chunk in answer:
                yield chunk
                if b"event: stdout" in (seen := seen + chunk):
                    return

        relay, client = self.relayed()
        relay.spoil("events", *[cut_after_output] * 3)
        task = await do(client.tasks.submit("cat", stdin_open=True))
        events, seen = client.tasks.events(task), []
        for word in ("a", "b", "c"):
            await do(client.tasks.write_stdin(task, word))
            while not isinstance(event := await step(events), OutputEvent):
                seen.append(event)
            self.assertEqual(event.text, word)
        await do(client.tasks.close_stdin(task))
        self.assertEqual([event.task.state for event in await rest(events)], ["succeeded"])
        self.assertEqual(seen.count(StateEvent(state="running", attempt=1)), 1)
        self.assertEqual(len(relay.seen("events")), 4)

    async def test_a_stream_that_is_cut_for_being_quiet_uses_up_no_retries(self) -> None:
        def quiet(_: Iterator[bytes]) -> Iterator[bytes]:
            yield b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"

        relay, client = self.relayed(max_retries=0)
        task = await do(client.tasks.run("echo late"))
        relay.spoil("stdout", quiet, quiet)
        # Every connection then counts as one that has lasted.
        with patch("embercell._streams._SOUND_SECONDS", 0):
            self.assertEqual(await rest(client.tasks.stream_output(task)), [b"late\n"])

    async def test_a_server_that_stays_silent_is_given_up(self) -> None:
        def silent(_: Iterator[bytes]) -> Iterator[bytes]:
            given_up.wait(PATIENCE_SECONDS)
            return iter(())

        (relay, client), given_up = self.relayed(request_timeout_seconds=0.2, max_retries=0), threading.Event()
        relay.spoil("tasks", silent)
        with self.raises(TransportError, "connection_lost") as caught:
            await rest(client.tasks.list())
        given_up.set()
        self.assertIsInstance(caught.exception.__cause__, httpx.ReadTimeout)

    async def test_a_commands_output_is_resumed_from_where_what_is_kept_begins(self) -> None:
        relay, client = self.relayed()
        commands = (await self.sandbox(client)).commands
        command = await do(commands.run("seq 1500000"))
        self.assertGreater(command.stdout.first_offset, 0)
        relay.spoil("stdout", cut_after(50_000), cut_after(50_000))
        whole = ("\n".join(map(str, range(1, 1_500_001))) + "\n").encode()
        self.assertTrue(await do(commands.read_output(command)) == whole[command.stdout.first_offset :])

    async def test_input_whose_answer_is_lost_arrives_once(self) -> None:
        def lost_until_done(answer: Iterator[bytes]) -> Iterator[bytes]:
            next(answer)
            with Embercell() as direct:
                direct.tasks.wait(task)
            return iter(())

        relay, client = self.relayed()
        task = await do(client.tasks.submit("cat", stdin="a", stdin_open=True))
        relay.spoil("stdin", passed, lost, lost)
        for word in ("b", "c"):
            await do(client.tasks.write_stdin(task, word))
        relay.spoil("close=true", lost_until_done)
        await do(client.tasks.close_stdin(task))
        self.assertEqual((await do(client.tasks.wait(task))).stdout.preview, "abc")

    async def test_a_broken_transfer_of_a_file_begins_again_a_few_times(self) -> None:
        relay, client = self.relayed()
        files, data = (await self.sandbox(client)).files, numbered(400_000)
        relay.spoil("PUT", turned_away(), lost)
        await do(files.write("data", data))
        relay.spoil(r"GET .*/files\?", cut_after(100_000))
        await do(files.download("data", self.folder / "data"))
        self.assertTrue((self.folder / "data").read_bytes() == data)
        relay.spoil(r"GET .*/files\?", *[cut_after(100_000)] * 3)
        with self.raises(TransportError, "connection_lost"):
            await do(files.read("data"))

        relay.spoil("watch", answered("200 OK", b"event: ready\ndata: {}\n\n"))
        with self.raises(TransportError, "connection_lost"):
            async with within(files.watch()) as changes:
                await rest(changes)

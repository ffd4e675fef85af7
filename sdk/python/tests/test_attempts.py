"""A task whose sandbox is lost, and which the server runs again."""

from collections.abc import Iterator

from embercell import ConflictError, Embercell, OutputEvent, StateEvent
from flavours import do, in_both_flavours, rest, step


def lose_the_sandbox() -> None:
    """`tests/blackbox/sdk.rs` reads this line, and kills the one that runs."""
    print("lose the sandbox", flush=True)


@in_both_flavours
class Attempts:
    async def test_the_output_of_two_attempts_is_never_joined(self) -> None:
        tasks = self.client.tasks
        task = await do(tasks.submit("hostname; cat; echo end >&2", stdin_open=True, retries=1))
        relay, relayed = self.relayed()
        output, events = tasks.stream_output(task), tasks.events(task)
        first_name = await step(output)
        while not isinstance(await step(events), OutputEvent):
            pass

        def outlast_the_first_attempt(answer: Iterator[bytes]) -> Iterator[bytes]:
            yield next(answer)
            lose_the_sandbox()
            with Embercell() as direct:
                next(event for event in direct.tasks.events(task) if event == StateEvent(state="running", attempt=2))
                direct.tasks.close_stdin(task)
                direct.tasks.wait(task)

        # One that had read nothing goes on with the second attempt.
        relay.spoil("stderr", outlast_the_first_attempt)
        self.assertEqual(await rest(relayed.tasks.stream_output(task, "stderr")), [b"end\n"])
        with self.raises(ConflictError, "task_retried"):
            await rest(output)
        with self.raises(ConflictError, "task_retried"):
            await rest(tasks.stream_output(task, attempt=1))

        *later, done = await rest(events)
        names = [event for event in later if isinstance(event, OutputEvent) and event.channel == "stdout"]
        self.assertEqual([(name.offset, name.text) for name in names], [(0, done.task.stdout.preview)])
        self.assertNotEqual(names[0].data, first_name)
        self.assertEqual(done.task.attempt, 2)

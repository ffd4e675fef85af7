#!/usr/bin/env python3
"""Judges 100 candidate programs, each in a sandbox of its own. The server's queue decides how many run at once."""

import asyncio
from collections import Counter

from embercell import AsyncEmbercell

QUESTION, ANSWER = "17 25\n", "42\n"
# In place of a model's attempts to add two numbers: seven in ten are right, two are wrong, and one does not run.
ATTEMPTS = ["read a b; echo $((a + b))"] * 7 + ["read a b; echo $((a * b))"] * 2 + ["read a b; echo $((a +))"]
CANDIDATES = ATTEMPTS * 10


async def judge(client: AsyncEmbercell, program: str) -> str:
    # The answer stays out here, where no candidate can read it. `retries` is for a sandbox's failure, not a program's.
    task = await client.tasks.run(
        ["sh", "candidate.sh"], files={"candidate.sh": program}, stdin=QUESTION, timeout_seconds=30, retries=1
    )
    await client.tasks.delete(task)
    if task.state != "succeeded":
        return task.state
    return "right" if task.stdout.preview == ANSWER else "wrong"


async def main() -> None:
    async with AsyncEmbercell() as client:
        verdicts = await asyncio.gather(*(judge(client, program) for program in CANDIDATES))
    for verdict, count in Counter(verdicts).most_common():
        print(count, verdict)


if __name__ == "__main__":
    asyncio.run(main())

"""Fetches a file or an archive. After a break it begins again, because the source may have changed meanwhile."""

import functools
from typing import IO

from ._call import Call
from ._session import Answer, Session, check_size, gather

DEFAULT_READ_BYTES = 256 << 20
DEFAULT_DOWNLOAD_BYTES = 4 << 30


async def read(session: Session, call: Call, max_bytes: int) -> bytes:
    return await session.consume(call, lambda answer: gather(answer, max_bytes))


async def download(session: Session, call: Call, file: IO[bytes], max_bytes: int) -> None:
    async def copy(answer: Answer) -> None:
        file.seek(0)
        file.truncate()
        async for chunk in answer:
            check_size(file.tell() + len(chunk), max_bytes)
            await session.wire.on_disk(functools.partial(file.write, chunk))

    await session.consume(call, copy)

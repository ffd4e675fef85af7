"""Feeds a task or a command. Each piece names its offset, so one that is sent twice arrives once."""

from ._body import Body, as_bytes
from ._call import Call
from ._errors import ConflictError
from ._session import Session

_PIECE_BYTES = 1 << 20
# The server holds a piece for as long as the command does not read.
_PATIENCE_SECONDS = 600


async def write(session: Session, process_path: str, data: str | bytes) -> None:
    data = as_bytes(data)
    # Two writers with the same offset would be taken for one and its repeat.
    async with session.lock(process_path):
        size_bytes = await _send(session, process_path, b"", offset=0)
        for start in range(0, len(data), _PIECE_BYTES):
            await _send(session, process_path, data[start : start + _PIECE_BYTES], offset=size_bytes + start)


async def close(session: Session, process_path: str) -> None:
    async with session.lock(process_path):
        try:
            await _send(session, process_path, b"", offset=0, close=True)
        except ConflictError as error:
            if error.code != "stdin_closed":
                raise


async def _send(session: Session, process_path: str, piece: bytes, **query: int) -> int:
    """Returns the size of the whole input."""
    body = Body.of_bytes(piece)
    call = Call("POST", f"{process_path}/stdin", query, body, repeatable=True, patience_seconds=_PATIENCE_SECONDS)
    return int((await session.send(call))["size_bytes"])

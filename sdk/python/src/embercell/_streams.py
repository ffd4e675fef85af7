"""Follows a stream, and after a break goes on where it was."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Protocol, TypeVar

from ._call import Call
from ._errors import TransportError
from ._session import Answer, Session

Item = TypeVar("Item", covariant=True)

# A connection that lasted this long was sound, and its command merely quiet.
_SOUND_SECONDS = 10.0


class Place(Protocol[Item]):
    """How far a reader has come."""

    def call(self) -> Call:
        """Asks for all that comes after it."""

    def read(self, answer: Answer) -> AsyncGenerator[Item, None]:
        """Moves it past each item, and gives none twice."""


async def follow(session: Session, place: Place[Item]) -> AsyncGenerator[Item, None]:
    retries = session.retries(place.call())
    while True:
        answer = await session.open(place.call(), retries)
        began = time.monotonic()
        try:
            async with aclosing(answer), aclosing(place.read(answer)) as items:
                async for item in items:
                    retries.renew()
                    yield item
            return
        except TransportError as error:
            if time.monotonic() - began >= min(_SOUND_SECONDS, session.timeout_seconds):
                retries.renew()
            else:
                await session.back_off(retries, error)


class OutputPlace:
    """In standard output or error. With no `offset`, the server says where what it has kept begins."""

    def __init__(self, path: str, offset: int | None, **query: Any) -> None:
        self._path = path
        self._query = query
        self.offset = offset

    def call(self) -> Call:
        return Call("GET", self._path, {**self._query, "offset": self.offset})

    async def read(self, answer: Answer) -> AsyncGenerator[bytes, None]:
        offset = int(answer.headers.get("embercell-offset", self.offset or 0))
        async for chunk in answer:
            self.offset = offset = offset + len(chunk)
            yield chunk

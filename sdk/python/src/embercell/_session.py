"""Sends calls to one server with one key, and tries them again where that is safe."""

import io
import json
import os
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import aclosing, contextmanager
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import httpx

from ._call import Call
from ._errors import (
    UNEXPECTED_RESPONSE,
    APIError,
    EmbercellError,
    NotFoundError,
    TransportError,
    UnsafeContentError,
    refusal,
)
from ._parsing import Record, parse
from ._retries import Retries
from ._wire import Lock, Reply, Wire

T = TypeVar("T")

_DEFAULT_URL = "http://127.0.0.1:7070"
_MAX_JSON_BYTES = 256 << 20
_PAGE_ITEMS = 100
# A body that keeps breaking off may always do so, as an archive does at a file that its user cannot read.
_MAX_BREAKS = 3
# Threads may share a sync client, and a weak dictionary is not atomic.
_LOCKS_GUARD = threading.Lock()
# These come before the first byte of a request is sent.
_NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout, httpx.ProxyError)


@contextmanager
def _as_transport_error() -> Iterator[None]:
    try:
        yield
    except (httpx.TransportError, httpx.DecodingError) as cause:
        was_sent = not isinstance(cause, _NEVER_SENT)
        code, what = ("connection_lost", "lost") if was_sent else ("unreachable", "cannot make")
        error = TransportError(code, f"{what} the connection to the server: {str(cause) or type(cause).__name__}")
        error.may_have_arrived = was_sent
        raise error from cause


class Answer:
    """An answer's head, and the chunks of its body as they come."""

    def __init__(self, reply: Reply) -> None:
        self._reply = reply
        self.headers = reply.head.headers

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        with _as_transport_error():
            chunk = await self._reply.read()
        if chunk is None:
            raise StopAsyncIteration
        return chunk

    async def aclose(self) -> None:
        await self._reply.close()

    async def json(self) -> Any:
        body = await gather(self, _MAX_JSON_BYTES)
        try:
            return json.loads(body) if body else None
        except ValueError as cause:
            raise EmbercellError(UNEXPECTED_RESPONSE, "the answer is not JSON; is the URL Embercell's?") from cause


def check_size(size_bytes: int, max_bytes: int) -> None:
    if size_bytes > max_bytes:
        raise UnsafeContentError("too_large", f"there are more than max_bytes, {max_bytes}")


async def gather(chunks: AsyncIterator[bytes], max_bytes: int) -> bytes:
    whole = io.BytesIO()
    async for chunk in chunks:
        check_size(whole.tell() + len(chunk), max_bytes)
        whole.write(chunk)
    return whole.getvalue()


class Session:
    def __init__(
        self,
        make_wire: Callable[[bool], Wire],
        url: str | None,
        key: str | None,
        timeout_seconds: float,
        max_retries: int,
    ) -> None:
        self._url = (url or os.environ.get("EMBERCELL_URL") or _DEFAULT_URL).rstrip("/")
        self._key = (os.environ.get("EMBERCELL_KEY", "") if key is None else key).strip()
        if not self._url.startswith(("http://", "https://")):
            raise ValueError("the URL must begin with http:// or https://")
        # The HTTP library would quote a malformed key in its error.
        if not (self._key and self._key.isascii() and self._key.isprintable()):
            raise ValueError("set EMBERCELL_KEY, or pass `key`; `embercell keys create` makes one")
        self.timeout_seconds = timeout_seconds
        self._max_retries = max_retries
        self._has_answered = False
        self._locks: WeakValueDictionary[str, Lock] = WeakValueDictionary()
        self.wire = make_wire(self._url.startswith("https://"))

    def lock(self, name: str) -> Lock:
        with _LOCKS_GUARD:
            return self._locks.setdefault(name, self.wire.new_lock())

    async def attempt(self, call: Call) -> Answer:
        """Sends it once. The caller closes the answer."""
        query = {name: value for name, value in call.query.items() if value is not None}
        headers = {"Authorization": f"Bearer {self._key}", **call.headers}
        if call.body:
            headers["Content-Length"] = str(call.body.size_bytes)
        patience = self.timeout_seconds + call.patience_seconds + query.get("wait", 0)
        timeout = httpx.Timeout(patience, connect=self.timeout_seconds)
        with _as_transport_error():
            reply = await self.wire.send(
                call.method, self._url + call.path, call.body, params=query, headers=headers, timeout=timeout
            )
        self._has_answered = True
        if reply.head.is_success:
            return Answer(reply)
        async with aclosing(Answer(reply)) as answer:
            raise refusal(reply.head, await gather(answer, _MAX_JSON_BYTES))

    def retries(self, call: Call) -> Retries:
        return Retries(call, self._max_retries)

    async def back_off(self, retries: Retries, error: APIError | TransportError) -> None:
        """Raises `error` if the call is not to be tried again."""
        delay = retries.delay_after(error, self._has_answered)
        if delay is None:
            raise error
        await self.wire.sleep(delay)

    async def open(self, call: Call, retries: Retries) -> Answer:
        """Tries until an answer begins. The caller closes it."""
        while True:
            try:
                return await self.attempt(call)
            except (APIError, TransportError) as error:
                await self.back_off(retries, error)

    async def consume(self, call: Call, read: Callable[[Answer], Awaitable[T]], retries: Retries | None = None) -> T:
        """Tries until `read` has had a whole answer."""
        retries, breaks = retries or self.retries(call), 0
        while True:
            answer = await self.open(call, retries)
            try:
                async with aclosing(answer):
                    return await read(answer)
            except TransportError as error:
                if (breaks := breaks + 1) == _MAX_BREAKS:
                    raise
                await self.back_off(retries, error)

    async def send(self, call: Call) -> Any:
        return await self.consume(call, Answer.json)

    async def record(self, kind: type[Record], call: Call) -> Record:
        return parse(kind, await self.send(call))

    async def records(self, kind: type[Record], call: Call) -> list[Record]:
        """For a list that has no pages."""
        return [parse(kind, item) for item in (await self.send(call))["items"]]

    async def pages(self, kind: type[Record], path: str, query: Mapping[str, Any]) -> AsyncGenerator[Record, None]:
        cursor = None
        while True:
            page = await self.send(Call("GET", path, {**query, "limit": _PAGE_ITEMS, "cursor": cursor}))
            for item in page["items"]:
                yield parse(kind, item)
            if (cursor := page["next_cursor"]) is None:
                return

    async def delete(self, path: str) -> None:
        """For what has an id that is never used again."""
        call = Call("DELETE", path, repeatable=True)
        retries = self.retries(call)
        try:
            await self.consume(call, Answer.json, retries)
        except NotFoundError:
            # An attempt whose answer was lost has deleted it.
            if not retries.may_have_arrived:
                raise

"""All that differs between the sync and the async client: how each sends, waits and touches the disk.

The rest is written once, as coroutines. On a `BlockingWire` they never suspend, so they need no event loop.
"""

import asyncio
import ssl
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import httpx

from ._body import Body

T = TypeVar("T")


@dataclass(frozen=True)
class Reply:
    """`read` gives None at the body's end."""

    head: httpx.Response
    read: Callable[[], Awaitable[bytes | None]]
    close: Callable[[], Awaitable[None]]


class Lock(Protocol):
    async def __aenter__(self) -> None: ...
    async def __aexit__(self, kind: Any, error: Any, trace: Any, /) -> None: ...


class Wire(Protocol):
    async def send(self, method: str, url: str, body: Body | None, **details: Any) -> Reply: ...
    async def sleep(self, seconds: float) -> None: ...
    async def on_disk(self, work: Callable[[], T]) -> T: ...
    def new_lock(self) -> Lock: ...
    async def close(self) -> None: ...


def _client_settings(uses_tls: bool) -> dict[str, Any]:
    return {
        # The system's roots or SSL_CERT_FILE, as for the command line. They are slow to load, so plain HTTP has none.
        "verify": ssl.create_default_context() if uses_tls else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
        # Without TLS, a proxy would see the key.
        "trust_env": uses_tls,
        # With a cap, calls that wait for tasks would hold up the call that cancels them.
        "limits": httpx.Limits(max_connections=None, max_keepalive_connections=20),
    }


class AsyncWire:
    def __init__(self, uses_tls: bool) -> None:
        self._http = httpx.AsyncClient(**_client_settings(uses_tls))

    async def send(self, method: str, url: str, body: Body | None, **details: Any) -> Reply:
        request = self._http.build_request(method, url, content=self._content(body) if body else None, **details)
        response = await self._http.send(request, stream=True)
        chunks = response.aiter_bytes()
        return Reply(response, lambda: anext(chunks, None), response.aclose)

    async def _content(self, body: Body) -> AsyncIterator[bytes]:
        chunks = body.chunks()
        while chunk := next(chunks, b"") if body.is_in_memory else await self.on_disk(lambda: next(chunks, b"")):
            yield chunk

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def on_disk(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work)

    def new_lock(self) -> Lock:
        return asyncio.Lock()

    async def close(self) -> None:
        await self._http.aclose()


class BlockingWire:
    def __init__(self, uses_tls: bool) -> None:
        self._http = httpx.Client(**_client_settings(uses_tls))

    async def send(self, method: str, url: str, body: Body | None, **details: Any) -> Reply:
        request = self._http.build_request(method, url, content=body.chunks() if body else None, **details)
        response = self._http.send(request, stream=True)
        chunks = response.iter_bytes()

        async def read() -> bytes | None:
            return next(chunks, None)

        async def close() -> None:
            response.close()

        return Reply(response, read, close)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def on_disk(self, work: Callable[[], T]) -> T:
        return work()

    def new_lock(self) -> Lock:
        return _ThreadLock()

    async def close(self) -> None:
        self._http.close()


class _ThreadLock:
    def __init__(self) -> None:
        self._lock = threading.Lock()

    async def __aenter__(self) -> None:
        self._lock.acquire()

    async def __aexit__(self, *_: object) -> None:
        self._lock.release()

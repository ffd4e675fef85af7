"""A relay on loopback that stands before the real server, and spoils the requests that a test names."""

import re
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from urllib.parse import urlsplit

PATIENCE_SECONDS = 120

# Takes the server's answer, which is asked for only once it is read, and gives what the client gets.
Fault = Callable[[Iterator[bytes]], Iterator[bytes]]


def response(status: str, body: bytes) -> bytes:
    return f"HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body


def passed(answer: Iterator[bytes]) -> Iterator[bytes]:
    return answer


def lost(answer: Iterator[bytes]) -> Iterator[bytes]:
    """The server does what it was asked, and the client never hears."""
    next(answer)
    return iter(())


def cut_after(size_bytes: int) -> Fault:
    def fault(answer: Iterator[bytes]) -> Iterator[bytes]:
        left = size_bytes
        for chunk in answer:
            yield chunk[:left]
            if (left := left - len(chunk)) <= 0:
                return

    return fault


def answered(status: str, body: bytes) -> Fault:
    """The server never hears of the request."""
    return lambda _: iter([response(status, body)])


def rewritten(rewrite: Callable[[bytes], bytes], status: str = "200 OK") -> Fault:
    return lambda answer: iter([response(status, rewrite(b"".join(answer).partition(b"\r\n\r\n")[2]))])


class Relay:
    def __init__(self, server_url: str) -> None:
        self._server = ("127.0.0.1", urlsplit(server_url).port)
        self._faults: list[tuple[str, Fault]] = []
        self._requests: list[str] = []
        self._port = 0
        self.listen()
        self.url = f"http://127.0.0.1:{self._port}"

    def listen(self) -> None:
        self._listener = socket.create_server(("127.0.0.1", self._port))
        self._port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, args=[self._listener], daemon=True).start()

    def close(self) -> None:
        with self._listener, suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def spoil(self, pattern: str, *faults: Fault) -> None:
        """Each fault befalls one of the next requests whose first line matches."""
        self._faults += [(pattern, fault) for fault in faults]

    def seen(self, pattern: str) -> list[str]:
        return [line for line in self._requests if re.search(pattern, line)]

    def _accept(self, listener: socket.socket) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=[listener.accept()[0]], daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        client.settimeout(PATIENCE_SECONDS)
        with client, client.makefile("rb") as reader, suppress(OSError):
            head = list(iter(lambda: reader.readline().decode().strip(), ""))
            headers = {name.lower(): value for name, _, value in (line.partition(": ") for line in head[1:])}
            body = reader.read(int(headers.get("content-length", 0)))
            self._requests.append(head[0])
            for chunk in self._fault_for(head[0])(self._ask(head, body)):
                client.sendall(chunk)

    def _fault_for(self, line: str) -> Fault:
        due = (index for index, (pattern, _) in enumerate(self._faults) if re.search(pattern, line))
        index = next(due, None)
        return passed if index is None else self._faults.pop(index)[1]

    def _ask(self, head: list[str], body: bytes) -> Iterator[bytes]:
        lines = [line for line in head if not line.lower().startswith("connection:")]
        with socket.create_connection(self._server, PATIENCE_SECONDS) as server:
            server.sendall("\r\n".join([*lines, "Connection: close", "", ""]).encode() + body)
            yield from iter(lambda: server.recv(1 << 16), b"")

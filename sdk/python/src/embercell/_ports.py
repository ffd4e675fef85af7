"""Tokens for the ports of one sandbox."""

import builtins

from ._call import Call, below, json_body
from ._records import NewPortGrant, PortGrant
from ._session import Session


class AsyncPorts:
    """The only way in to a server in the sandbox."""

    def __init__(self, session: Session, sandbox_path: str) -> None:
        self._session = session
        self._path = f"{sandbox_path}/ports"

    async def open(self, port: int, *, ttl_seconds: int | None = None) -> NewPortGrant:
        """Makes a token that reaches one port over HTTP."""
        body = json_body({"port": port, "ttl_seconds": ttl_seconds})
        return await self._session.record(NewPortGrant, Call("POST", self._path, body=body))

    async def list(self) -> builtins.list[PortGrant]:
        """Without their tokens."""
        return await self._session.records(PortGrant, Call("GET", self._path))

    async def close(self, grant: PortGrant | str) -> None:
        """Withdraws a token, and cuts its connections."""
        await self._session.delete(below(self._path, grant))

"""A tenant's snapshots."""

from collections.abc import AsyncGenerator

from ._call import Call, below
from ._records import Snapshot
from ._session import Session

_SNAPSHOTS = "/v1/snapshots"


class AsyncSnapshots:
    """`sandbox.snapshot` makes one, and `sandboxes.create(snapshot=...)` starts from it."""

    def __init__(self, session: Session) -> None:
        self._session = session

    async def get(self, snapshot: Snapshot | str) -> Snapshot:
        """By its name or its id."""
        return await self._session.record(Snapshot, Call("GET", below(_SNAPSHOTS, snapshot)))

    def list(self) -> AsyncGenerator[Snapshot, None]:
        """Newest first."""
        return self._session.pages(Snapshot, _SNAPSHOTS, {})

    async def delete(self, snapshot: Snapshot | str) -> None:
        """The sandboxes that began with it go on."""
        # By its id, because by the time of a retry its name may be another's.
        await self._session.delete(below(_SNAPSHOTS, await self.get(snapshot)))

"""Big inputs, sent ahead of the tasks and sandboxes that name them."""

from collections.abc import AsyncGenerator
from contextlib import closing

from ._body import Body
from ._call import below, creation
from ._options import Content
from ._records import Upload
from ._session import Session

_UPLOADS = "/v1/uploads"


async def upload(session: Session, body: Body, key: str | None) -> Upload:
    return await session.record(Upload, creation(_UPLOADS, body, key))


class AsyncUploads:
    """For an input that many tasks share. One that is merely big is uploaded without being asked."""

    def __init__(self, session: Session) -> None:
        self._session = session

    async def create(self, content: Content, *, idempotency_key: str | None = None) -> Upload:
        """Stores it for 24 hours. The result can be one of `files`, or a task's `stdin`."""
        with closing(Body.of(content)) as body:
            return await upload(self._session, body, idempotency_key)

    def list(self) -> AsyncGenerator[Upload, None]:
        """Newest first."""
        return self._session.pages(Upload, _UPLOADS, {})

    async def delete(self, upload: Upload | str) -> None:
        """Tasks that name it keep it."""
        await self._session.delete(below(_UPLOADS, upload))

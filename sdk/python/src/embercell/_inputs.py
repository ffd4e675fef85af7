"""Spells a request's files and standard input: the small ones in the request, and the rest as uploads."""

import base64
import hashlib
import os
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import Any

from ._body import Body
from ._call import creation, json_body
from ._errors import APIError, EmbercellError
from ._options import Content, File
from ._parsing import Record
from ._records import Upload
from ._session import Session
from ._uploads import AsyncUploads, upload

# Of all of a request's inputs together. In base64, that leaves most of the server's 16 MiB to the rest.
_INLINE_BYTES = 4 << 20


def octal(mode: int | None) -> str | None:
    return None if mode is None else f"{mode:04o}"


async def create_with_inputs(
    session: Session, kind: type[Record], path: str, fields: Mapping[str, Any], wait_seconds: float
) -> Record:
    request = dict(fields)
    key, files, stdin = (request.pop(name, None) for name in ("idempotency_key", "files", "stdin"))
    inputs = _Inputs(session, key)
    try:
        if files:
            request["files"] = [await inputs.file(name, file) for name, file in files.items()]
        if stdin is not None:
            request.update(await inputs.stdin(stdin))
        record = await session.record(kind, creation(path, json_body(request), key, wait_seconds))
    except (APIError, OSError, ValueError):
        await inputs.discard_uploads()
        raise
    await inputs.discard_uploads()
    return record


class _Inputs:
    def __init__(self, session: Session, callers_key: str | None) -> None:
        self._session = session
        self._callers_key = callers_key
        self._inline_bytes = 0
        self._uploads: list[Upload] = []

    async def file(self, path: str, given: Content | Upload | File) -> dict[str, Any]:
        file = given if isinstance(given, File) else File(given)
        content, fields = file.content, {"path": path, "mode": octal(file.mode), "unpack": file.unpack}
        if isinstance(content, Upload):
            return {**fields, "upload": content.id}
        if isinstance(content, os.PathLike) and os.path.isdir(content):
            body, fields["unpack"] = await self._session.wire.on_disk(lambda: Body.of_folder(content)), "tar"
        else:
            body = Body.of(content)
        if not fields["unpack"]:
            fields["mode"] = fields["mode"] or octal(body.mode)
        return {**fields, **await self._spell(body, "content_base64", "upload")}

    async def stdin(self, content: Content | Upload) -> dict[str, str]:
        if isinstance(content, Upload):
            return {"stdin_upload": content.id}
        return await self._spell(Body.of(content), "stdin_base64", "stdin_upload")

    async def _spell(self, body: Body, inline_field: str, upload_field: str) -> dict[str, str]:
        with closing(body):
            if self._inline_bytes + body.size_bytes <= _INLINE_BYTES:
                self._inline_bytes += body.size_bytes
                return {inline_field: base64.b64encode(b"".join(body.chunks())).decode()}
            self._uploads.append(await upload(self._session, body, self._next_key()))
            return {upload_field: self._uploads[-1].id}

    def _next_key(self) -> str | None:
        """A caller who repeats a request with a key must get the same uploads, or it would be another request."""
        if self._callers_key is None:
            return None
        return hashlib.sha256(f"{len(self._uploads)} {self._callers_key}".encode()).hexdigest()

    async def discard_uploads(self) -> None:
        """They count against the tenant's storage. One that is left expires."""
        if self._callers_key is None:
            with suppress(EmbercellError):
                for stored in self._uploads:
                    await AsyncUploads(self._session).delete(stored)

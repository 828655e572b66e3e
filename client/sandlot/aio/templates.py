"""A tenant's templates."""

import builtins
import inspect
import os
import re
import tempfile
from contextlib import ExitStack, aclosing, suppress
from functools import partial
from typing import IO, TYPE_CHECKING, Unpack

from sandlot import _archives
from sandlot._dockerignore import ignored_in
from sandlot._http.call import SANDBOXES, Call, check_options, path_of, post, with_json
from sandlot._local_files import LocalPath, read_typed_text
from sandlot.aio.commands import OnText
from sandlot.aio.files import send_stream
from sandlot.errors import ConflictError, OperationFailedError, SandlotError
from sandlot.options import BuildOptions, OnProgress
from sandlot_shared.wire import Operation, Page, TemplateInfo

if TYPE_CHECKING:
    from sandlot.aio.client import AsyncClient

_TEMPLATES = "/v1/templates"
_ENDS = ("operation.succeeded", "operation.failed", "operation.canceled")
_COPIES = re.compile(r"(^|\r)\s*(copy|add)\b", re.IGNORECASE | re.MULTILINE)


class AsyncTemplates:
    def __init__(self, client: "AsyncClient") -> None:
        self._client = client
        self._session = client._session

    async def build(
        self,
        name: str,
        context: LocalPath | None = None,
        *,
        archive: LocalPath | None = None,
        on_log: OnText | None = None,
        on_progress: OnProgress | None = None,
        **options: Unpack[BuildOptions],
    ) -> str:
        """From a folder with a Dockerfile, an `image`, a `docker save` archive or a `sandbox_id`.

        Returns `name:version`. A build that fails changes nothing, and one that is interrupted is
        canceled.
        """
        check_options(options, BuildOptions.__optional_keys__)
        fields: dict[str, object] = dict(options)
        with ExitStack() as files:
            upload: IO[bytes] | None = None
            if archive is not None:
                upload, fields["upload"] = files.enter_context(open(archive, "rb")), "image"
            if context is not None:
                text = options.get("dockerfile") or read_typed_text(
                    os.path.join(context, "Dockerfile")
                )
                fields["dockerfile"] = text
                if _COPIES.search(text) and upload is None:
                    upload, fields["upload"] = (
                        files.enter_context(tempfile.TemporaryFile()),
                        "context",
                    )
                    pack = partial(_archives.pack, context, upload, ignored_in(context))
                    await self._session.transport.offload(pack)
                    upload.seek(0)
            call = post(f"{path_of(_TEMPLATES, name)}/builds", fields)
            operation = await self._session.fetch(call, Operation)
            try:
                result = await self._see_through(operation, upload, on_log, on_progress)
            except BaseException as error:
                if not (options.get("sandbox_id") or isinstance(error, OperationFailedError)):
                    await self._session.transport.shield(self._cancel(operation))
                raise
        return f"{name}:{(result.result or {})['version']}"

    async def list(self) -> builtins.list[TemplateInfo]:
        return await self._client._first(None, Call("GET", _TEMPLATES), Page[TemplateInfo])

    async def get(self, name: str) -> TemplateInfo:
        return await self._session.fetch(Call("GET", path_of(_TEMPLATES, name)), TemplateInfo)

    async def tag(self, reference: str, tag: str) -> TemplateInfo:
        """Moves the tag to the version that `name`, `name:tag` or `name:version` means."""
        call = with_json("PATCH", _path(reference), {"tag": tag})
        return await self._session.fetch(call, TemplateInfo)

    async def set_pool(self, name: str, size: int) -> TemplateInfo:
        """How many clones of the latest version each worker keeps ready."""
        call = with_json("PATCH", _path(name), {"pool_size": size})
        return await self._session.fetch(call, TemplateInfo)

    async def delete(self, reference: str) -> None:
        """With `name` every version, and with `name:tag` one. Their sandboxes carry on."""
        name, colon, tag = reference.partition(":")
        # By id, since the tag goes to an earlier version, which a retry would delete too.
        for version in (await self.get(name)).versions if colon else ():
            if tag in version.tags:
                reference = f"{name}:{version.id}"
        await self._session.send(Call("DELETE", _path(reference)))

    async def _see_through(
        self,
        operation: Operation,
        upload: IO[bytes] | None,
        on_log: OnText | None,
        on_progress: OnProgress | None,
    ) -> Operation:
        if upload:
            call = Call("PUT", f"/v1/operations/{operation.id}/upload", may_wake=True)
            # Then the build has ended, and its operation says why.
            with suppress(ConflictError):
                await send_stream(self._session, call, upload, on_progress)
        if on_log:
            events = self._client.events(follow=True, sandbox_id=operation.sandbox_id)
            async with aclosing(events):
                async for event in events:
                    if event.type in _ENDS and event.operationid == operation.id:
                        break
                    if event.type == "activity.dropped":
                        event.data["text"] = "\n[output came too fast, and some is left out]\n"
                    if "text" in event.data and inspect.isawaitable(
                        told := on_log(event.data["text"])
                    ):
                        await told
        return await self._client.wait(operation)

    async def _cancel(self, operation: Operation) -> None:
        with suppress(SandlotError):
            await self._session.send(
                Call("DELETE", f"{SANDBOXES}/{operation.sandbox_id}"), brief=True
            )


def _path(reference: str) -> str:
    name, colon, tag = reference.partition(":")
    return path_of(_TEMPLATES, name) + (path_of("", tag).replace("/", ":") if colon else "")

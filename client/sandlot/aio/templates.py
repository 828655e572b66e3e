"""A tenant's templates."""

import builtins
import inspect
import re
import tempfile
from collections.abc import Callable
from contextlib import aclosing, suppress
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Unpack

from sandlot import _archives, _compose, _context
from sandlot._http import paging
from sandlot._http.call import OPERATIONS, Call, check_options, path_of, post, with_json
from sandlot._local_files import LocalPath
from sandlot.aio.cleanup import needs_cleanup
from sandlot.aio.commands import OnText
from sandlot.aio.files import send_stream
from sandlot.errors import ConflictError, OperationFailedError, SandlotError, invalid_request
from sandlot.options import BuildOptions, OnProgress
from sandlot_shared.protocol.wire import (
    NEEDS_CONTEXT,
    BuiltInTemplateInfo,
    Operation,
    Page,
    TemplateInfo,
)

if TYPE_CHECKING:
    from sandlot.aio.client import AsyncClient

_TEMPLATES = "/v1/templates"
_ENDS = ("operation.succeeded", "operation.failed", "operation.canceled")
_USES_CONTEXT = re.compile(r"(^|\r)\s*(copy|add)\b|--mount", re.IGNORECASE | re.MULTILINE)


class AsyncTemplates:
    def __init__(self, client: "AsyncClient") -> None:
        self._client = client
        self._session = client._session

    async def build(
        self,
        name: str,
        context: LocalPath | None = None,
        *,
        file: LocalPath | None = None,
        compose: LocalPath | None = None,
        archive: LocalPath | None = None,
        on_log: OnText | None = None,
        on_progress: OnProgress | None = None,
        **options: Unpack[BuildOptions],
    ) -> str:
        """From a folder with a Dockerfile, an `image`, a `docker save` archive or a `sandbox_id`.

        `file` is the path of another Dockerfile. With `compose`, the folder is a Compose project,
        which is saved running: give the path of its file, or of the folder that has one.

        Returns `name:version`. A build that fails changes nothing, and one that is interrupted is
        canceled. Builds of one template run one at a time, and `on_log` is told of a wait.
        """
        check_options(options, BuildOptions.__optional_keys__)
        fields: dict[str, object] = dict(options)
        path = f"{path_of(_TEMPLATES, name)}/builds"

        async def run(upload: IO[bytes] | None = None, kind: str | None = None) -> Operation:
            call = post(path, fields | {"upload": kind})
            return await self._run_build(call, upload, on_log, on_progress)

        async def run_with_context(folder: LocalPath, dockerfile: LocalPath) -> Operation:
            if not _USES_CONTEXT.search(str(fields["dockerfile"])):
                try:
                    return await run()
                except OperationFailedError as error:
                    # An image's ONBUILD can copy from the context too.
                    if NEEDS_CONTEXT not in error.message:
                        raise
            return await run_packed(partial(_context.pack, folder, dockerfile))

        async def run_packed(pack: Callable[[IO[bytes]], None]) -> Operation:
            with tempfile.TemporaryFile() as upload:
                await self._session.transport.offload(partial(pack, upload))
                upload.seek(0)
                return await run(upload, "context")

        has_source = compose or file or options.get("dockerfile")
        if not has_source and context is not None and _compose.is_project(context):
            compose = "."
        if compose is not None:
            if file is not None or archive is not None:
                raise invalid_request("compose goes with neither file nor archive")
            folder, fields["compose"] = _compose.locate(context, compose)
            # Nothing is left out, since a bind mount may need a file that an ignore file names.
            return _version(name, await run_packed(partial(_archives.pack, folder)))
        if file is not None and context is None:
            context = Path(file).parent
        if context is not None:
            file = file or _context.dockerfile_in(context)
            if not options.get("dockerfile"):
                fields["dockerfile"] = _context.read_dockerfile(file)
        if archive is not None:
            with open(archive, "rb") as upload:
                result = await run(upload, "image")
        else:
            result = await (
                run() if context is None or file is None else run_with_context(context, file)
            )
        return _version(name, result)

    async def list(self) -> builtins.list[TemplateInfo]:
        call = Call("GET", _TEMPLATES)
        return await paging.first(self._client._session, None, call, Page[TemplateInfo])

    async def built_in(self) -> builtins.list[BuiltInTemplateInfo]:
        call = Call("GET", "/v1/built-in-templates")
        return (await self._session.fetch(call, Page[BuiltInTemplateInfo])).items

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
        """Deletes all versions (`name`) or one (`name:tag`). Their sandboxes keep running."""
        name, colon, tag = reference.partition(":")
        # Delete by id. The tag falls back to an earlier version, which a retry would delete too.
        versions = (await self.get(name)).versions if colon else []
        is_id = any(each.id == tag for each in versions)  # As in the api, an id wins over a tag.
        for version in versions:
            if tag in version.tags and not is_id:
                reference = f"{name}:{version.id}"
        await self._session.send(Call("DELETE", _path(reference)))

    async def _run_build(
        self,
        call: Call,
        upload: IO[bytes] | None,
        on_log: OnText | None,
        on_progress: OnProgress | None,
    ) -> Operation:
        build = None
        try:
            build = await self._session.fetch(call, Operation)
            if upload or on_log:
                await self._wait_for_turn(build, on_log)
            if upload:
                put = Call("PUT", f"{OPERATIONS}/{build.id}/upload", may_wake=True)
                # A conflict means that the build has already ended, and its operation says why.
                with suppress(ConflictError):
                    await send_stream(self._session, put, upload, on_progress)
            if on_log:
                await self._follow_log(build, on_log)
            return await self._client.wait(build)
        except OperationFailedError:
            raise
        except BaseException as error:
            if needs_cleanup(error, build):
                await self._session.transport.shield(self._cancel(call, build))
            raise

    async def _wait_for_turn(self, build: Operation, on_log: OnText | None) -> None:
        """Waits out the template's earlier builds, which can take longer than an upload may."""
        pending = await self._client.operations(
            target_id=build.target_id, state=("queued", "running")
        )
        ids = [each.id for each in pending]
        # The list is newest first.
        if not (earlier := ids[ids.index(build.id) + 1 :] if build.id in ids else []):
            return
        if on_log:
            which = "an earlier build" if len(earlier) == 1 else f"{len(earlier)} earlier builds"
            await _log(on_log, f"Waiting for {which} of this template: {', '.join(earlier)}\n")
        types = ("operation.started", *_ENDS)
        events = self._client.events(follow=True, operation_id=build.id, type=types)
        async with aclosing(events):
            await anext(events)

    async def _follow_log(self, build: Operation, on_log: OnText) -> None:
        async with aclosing(self._client.events(follow=True, operation_id=build.id)) as events:
            async for event in events:
                if event.type in _ENDS:
                    return
                if event.type == "activity.dropped":
                    await _log(on_log, "\n[output came too fast, and some is left out]\n")
                elif event.type == "build.output":
                    await _log(on_log, event.data["text"])

    async def _cancel(self, call: Call, build: Operation | None) -> None:
        # Ignore errors here, because the caller is about to get the original one.
        with suppress(SandlotError):
            # If the answer was lost, repeat the call with its idempotency key to learn the id.
            build = build or await self._session.fetch(call, Operation, brief=True)
            await self._client._cancel(build, brief=True)


def _version(name: str, build: Operation) -> str:
    return f"{name}:{(build.result or {})['version']}"


async def _log(on_log: OnText, text: str) -> None:
    if inspect.isawaitable(pending := on_log(text)):
        await pending


def _path(reference: str) -> str:
    name, colon, tag = reference.partition(":")
    return path_of(_TEMPLATES, name) + (path_of("", tag).replace("/", ":") if colon else "")

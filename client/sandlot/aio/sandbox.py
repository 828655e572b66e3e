"""A sandbox: its lifecycle, its commands and its files."""

import builtins
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Self, Unpack

import msgspec

from sandlot._http import paging
from sandlot._http.call import (
    SANDBOXES,
    Call,
    check_options,
    path_of,
    post,
    with_json,
    with_null_timers,
)
from sandlot.aio.awaitable_context import AwaitableContext
from sandlot.aio.cleanup import clean_up_create, needs_cleanup
from sandlot.aio.client import AsyncClient, reference_of
from sandlot.aio.commands import AsyncCommand, AsyncOutputStream, OnText, start_call
from sandlot.aio.create_log import follow_create
from sandlot.aio.files import AsyncFiles
from sandlot.aio.fork import run_fork
from sandlot.aio.interpreter import AsyncCellStream, AsyncContexts
from sandlot.aio.record import RecordReader
from sandlot.aio.sessions import AsyncSession
from sandlot.errors import BatchFailedError, ForkFailedError, PermissionDeniedError, ProtocolError
from sandlot.options import (
    CodeOptions,
    CommandOptions,
    CreateOptions,
    ForkOptions,
    Network,
    OnProgress,
    SandboxEventFilter,
    SandboxFilter,
    TimerOptions,
)
from sandlot.results import CodeResult, CommandResult
from sandlot_shared.protocol import wire
from sandlot_shared.protocol.wire import (
    DEFAULT_TEMPLATE,
    CloudEvent,
    Operation,
    SandboxInfo,
    SnapshotInfo,
)

if TYPE_CHECKING:
    from sandlot.forwarding import Forwarding


class AsyncSandbox:
    """Get one from `create` or `get`. Leaving its `async with` block deletes it."""

    def __init__(
        self, sandbox_id: str, client: AsyncClient, creation: Operation | None = None
    ) -> None:
        self.id = sandbox_id
        self.client = client
        self.creation = creation
        self._session = client._session
        self._path = path_of(SANDBOXES, sandbox_id)
        self.files = AsyncFiles(self._session, self._path)
        self.contexts = AsyncContexts(self._session, self._path)

    @classmethod
    def create(
        cls,
        template: str = DEFAULT_TEMPLATE,
        *,
        wait: bool = True,
        on_progress: OnProgress | None = None,
        on_log: OnText | None = None,
        client: AsyncClient | None = None,
        **options: Unpack[CreateOptions],
    ) -> AwaitableContext[Self]:
        """Returns once the sandbox runs. If it fails or is canceled, no sandbox stays behind.

        With `wait=False` it returns at once, and `creation` is the operation to wait for.
        `on_log` hears what a worker must first build, if that keeps the create waiting.
        """
        check_options(options, CreateOptions.__optional_keys__)
        call = _create_call(SANDBOXES, {"template": template, **options})
        return AwaitableContext(
            cls._create(client or AsyncClient.default(), call, wait, on_progress, on_log)
        )

    @classmethod
    async def _create(
        cls,
        client: AsyncClient,
        call: Call,
        wait: bool,
        on_progress: OnProgress | None,
        on_log: OnText | None,
    ) -> Self:
        session, operation = client._session, None
        try:
            operation = await client._submit(call, wait, bool(on_progress or on_log))
            if wait and on_log:
                operation = await follow_create(client, operation, on_log, on_progress)
            if wait:
                operation = await client.wait(operation, on_progress=on_progress)
            return cls(operation.target_id, client, operation)
        except BaseException as error:
            if needs_cleanup(error, operation):
                await session.transport.shield(clean_up_create(session, call, operation))
            raise

    @classmethod
    async def create_batch(
        cls,
        count: int,
        template: str = DEFAULT_TEMPLATE,
        *,
        client: AsyncClient | None = None,
        **options: Unpack[CreateOptions],
    ) -> builtins.list[Self]:
        """Up to 1000 running sandboxes that are alike, with one operation.

        If some fail, `BatchFailedError` has the rest. An interrupted batch leaves no sandbox.
        """
        client = client or AsyncClient.default()
        made = await run_fork(client, _batch_call(count, template, options), None)
        running = [cls(sandbox_id, client) for sandbox_id in made.sandbox_ids]
        if made.errors:
            raise BatchFailedError(running, made.errors)
        return running

    @staticmethod
    async def request_batch(
        count: int,
        template: str = DEFAULT_TEMPLATE,
        *,
        client: AsyncClient | None = None,
        **options: Unpack[CreateOptions],
    ) -> Operation:
        """Like `create_batch`, but returns the operation at once."""
        call = _batch_call(count, template, options)
        return await (client or AsyncClient.default())._operate(call, False)

    @classmethod
    async def get(cls, reference: str, *, client: AsyncClient | None = None) -> Self:
        """By id, by the name of a live sandbox, or by a unique prefix of an id."""
        client = client or AsyncClient.default()
        call = Call("GET", path_of(SANDBOXES, reference))
        return cls((await client._session.fetch(call, SandboxInfo)).id, client)

    @staticmethod
    async def list(
        *,
        limit: int | None = None,
        client: AsyncClient | None = None,
        **filters: Unpack[SandboxFilter],
    ) -> builtins.list[SandboxInfo]:
        """Every match, or the first `limit`, newest first."""
        return await (client or AsyncClient.default()).sandboxes(limit=limit, **filters)

    @property
    def source(self) -> wire.Source | None:
        """Where the VM came from. Known only to the object that waited for the create."""
        result = self.creation.result if self.creation else None
        return result.get("source") if result else None

    async def info(self, *, as_of: str | None = None) -> SandboxInfo:
        """With `as_of`, as it was after the event of this id or cursor."""
        return await self._session.fetch(Call("GET", self._path, {"as_of": as_of}), SandboxInfo)

    async def update(
        self,
        *,
        metadata: Mapping[str, str] | None = None,
        public_ports: Sequence[int] | None = None,
        **timers: Unpack[TimerOptions],
    ) -> SandboxInfo:
        """Changes only what is named. `metadata` replaces all, and `timeout_s` counts from now."""
        check_options(timers, TimerOptions.__optional_keys__)
        fields = {"metadata": None if metadata is None else dict(metadata), **timers}
        fields["public_ports"] = public_ports
        call = with_json("PATCH", self._path, with_null_timers(fields))
        return await self._session.fetch(call, SandboxInfo)

    async def set_network(self, policy: Network, *, wait: bool = True) -> Operation:
        """Replaces the whole policy, and closes the connections that the new one denies."""
        call = post(f"{self._path}/network", msgspec.to_builtins(policy))
        return await self.client._operate(replace(call, method="PUT"), wait)

    async def pause(self, *, wait: bool = True) -> Operation:
        return await self.client._operate(post(f"{self._path}/pause"), wait)

    async def suspend(
        self, *, memory: bool = True, wait: bool = True, on_progress: OnProgress | None = None
    ) -> Operation:
        """Stores memory and disk, and frees the VM. With `memory=False`, `wake` will boot it."""
        call = post(f"{self._path}/suspend", {"memory": memory})
        return await self.client._operate(call, wait, on_progress)

    async def wake(
        self, *, memory: bool = True, wait: bool = True, on_progress: OnProgress | None = None
    ) -> Operation:
        """With `memory=False` it boots from its disk alone, which also revives a failed sandbox."""
        call = post(f"{self._path}/wake", {"memory": memory})
        return await self.client._operate(call, wait, on_progress)

    async def move(
        self, region: str, *, wait: bool = True, on_progress: OnProgress | None = None
    ) -> Operation:
        """Takes it to another region, with its id and its memory. If the move fails, it stays.

        If only its wake there fails, that is raised, and it is suspended in the new region.
        """
        call = post(f"{self._path}/move", {"region": region})
        operation = await self.client._operate(call, wait, on_progress)
        if wait and (wake_id := (operation.result or {}).get("wake_id")):
            # A region that the tenant may no longer use lets it move out, but passes no call on.
            with suppress(PermissionDeniedError):
                await self.info()  # The wake exists once the sandbox has arrived.
                await self.client.wait(wake_id, on_progress=on_progress)
        return operation

    async def snapshot(
        self,
        name: str | None = None,
        *,
        ttl_s: float | None = None,
        memory: bool = True,
        on_progress: OnProgress | None = None,
    ) -> SnapshotInfo:
        """Stores the disk, and by default the memory. The sandbox stays in the state it is in."""
        call = post(f"{self._path}/snapshots", {"name": name, "ttl_s": ttl_s, "memory": memory})
        operation = await self.client._operate(call, True, on_progress)
        if not (snapshot_id := (operation.result or {}).get("snapshot_id")):
            raise ProtocolError(f"the result of {operation.id} names no snapshot")
        return await self.client.snapshot(snapshot_id)

    async def snapshots(self, *, limit: int | None = None) -> builtins.list[SnapshotInfo]:
        """This sandbox's snapshots, including checkpoints, newest first."""
        return await self.client.snapshots(sandbox_id=self.id, limit=limit)

    async def rollback(
        self,
        snapshot: SnapshotInfo | str,
        *,
        memory: bool = True,
        keep_volumes: bool = False,
        wait: bool = True,
        on_progress: OnProgress | None = None,
    ) -> Operation:
        """Discards its present state, and leaves it running as it was in the snapshot.

        Its volumes go back too, and the result's `kept_volumes` hold the versions that this
        replaces. With `keep_volumes` they are committed, and stay as they are.
        """
        fields = {"snapshot_id": reference_of(snapshot), "memory": memory}
        fields |= {"keep_volumes": keep_volumes or None}
        return await self.client._operate(post(f"{self._path}/rollback", fields), wait, on_progress)

    async def resize(
        self,
        *,
        cpus: int | None = None,
        memory_mib: int | None = None,
        disk_mib: int | None = None,
        restart: bool = False,
        wait: bool = True,
        on_progress: OnProgress | None = None,
    ) -> Operation:
        """Leaves it running at the new size, with its id, files and variables.

        The disk grows while it runs. `cpus` and `memory_mib` need `restart`, which ends its
        processes and boots the same disk.
        """
        fields = {"cpus": cpus, "memory_mib": memory_mib, "disk_mib": disk_mib, "restart": restart}
        return await self.client._operate(post(f"{self._path}/resize", fields), wait, on_progress)

    async def fork(
        self,
        count: int = 1,
        *,
        on_progress: OnProgress | None = None,
        **options: Unpack[ForkOptions],
    ) -> builtins.list[Self]:
        """Running copies, with this sandbox's memory and processes.

        If some fail, `ForkFailedError` has the rest. An interrupted fork deletes its children.
        """
        check_options(options, ForkOptions.__optional_keys__)
        call = post(f"{self._path}/fork", with_null_timers({"count": count, **options}))
        children = await run_fork(self.client, call, on_progress)
        running = [type(self)(child_id, self.client) for child_id in children.sandbox_ids]
        if children.errors:
            raise ForkFailedError(running, children.errors)
        return running

    async def delete(self, *, commit: bool = True, wait: bool = True) -> Operation:
        """First commits its volumes, or fails. Without `commit`, drops their newer writes."""
        call = Call("DELETE", self._path, {"commit": None if commit else "false"})
        return await self.client._operate(call, wait)

    async def run(
        self,
        command: str | Sequence[str],
        *,
        on_stdout: OnText | None = None,
        on_stderr: OnText | None = None,
        check: bool = False,
        **options: Unpack[CommandOptions],
    ) -> CommandResult:
        """Runs a string in a shell, or a list as it is, and waits for its end.

        If the wait is canceled or a callback raises, the command is killed.
        """
        return await self.stream(command, **options)._run(on_stdout, on_stderr, check)

    def stream(
        self, command: str | Sequence[str] | None = None, **options: Unpack[CommandOptions]
    ) -> AsyncOutputStream:
        """Like `run`, but gives the output piece by piece and keeps none of it."""
        call = start_call(self._path, command, options)
        return AsyncOutputStream(self._session, self._path, call)

    async def start(
        self, command: str | Sequence[str] | None = None, **options: Unpack[CommandOptions]
    ) -> AsyncCommand:
        """Starts a command in the background. With `pty` and no command, the login shell."""
        call = start_call(self._path, command, options)
        return self.command((await self._session.fetch(call, wire.Command)).id)

    def command(self, command_id: str) -> AsyncCommand:
        """A command that was started earlier, perhaps by another program."""
        return AsyncCommand(self._session, self._path, command_id)

    async def commands(
        self, *, source: wire.CommandSource | None = None
    ) -> builtins.list[wire.CommandInfo]:
        """Oldest first: its record, or without one those that the guest remembers.

        `source="guest"` asks the guest in any case, which wakes a suspended sandbox.
        """
        call = Call("GET", f"{self._path}/commands", {"source": source}, may_wake=True)
        return await paging.first(self._session, None, call, wire.CommandPage)

    def logs(
        self, *, follow: bool = False, last: int | None = None, output: wire.OutputFormat = "text"
    ) -> AsyncGenerator[wire.CommandInfo, None]:
        """The entries of its record, oldest first, or the `last` so many. It wakes nothing.

        With `follow`, an entry comes again whenever it has changed, until the sandbox is deleted.
        """
        return RecordReader(self._session, self._path, output).read(follow, last)

    def session(
        self,
        name: str | None = None,
        *,
        cwd: str | None = None,
        user: str | None = None,
        env: Mapping[str, str] | None = None,
    ) -> AwaitableContext[AsyncSession]:
        """Starts a shell that keeps its folder, variables and functions between commands."""
        fields = {"name": name, "cwd": cwd, "user": user, "env": dict(env or {})}
        return AwaitableContext(self._session_from(post(f"{self._path}/sessions", fields)))

    async def get_session(self, reference: str) -> AsyncSession:
        """By id or name. A fork has its parent's sessions, under the same ones."""
        return await self._session_from(Call("GET", path_of(f"{self._path}/sessions", reference)))

    async def _session_from(self, call: Call) -> AsyncSession:
        info = await self._session.fetch(replace(call, may_wake=True), wire.SessionInfo)
        return AsyncSession(self, info.id)

    async def sessions(self) -> builtins.list[wire.SessionInfo]:
        """The open sessions and the recently ended ones, oldest first."""
        call = Call("GET", f"{self._path}/sessions", may_wake=True)
        return (await self._session.fetch(call, wire.Page[wire.SessionInfo])).items

    async def run_code(
        self,
        code: str,
        *,
        on_stdout: OnText | None = None,
        on_stderr: OnText | None = None,
        check: bool = False,
        **options: Unpack[CodeOptions],
    ) -> CodeResult:
        """Runs Python as a notebook's cell, in a `science` sandbox. Its variables stay.

        If the wait is canceled or a callback raises, the cell is interrupted.
        """
        result = await self.stream_code(code, **options)._run(on_stdout, on_stderr, check)
        assert isinstance(result, CodeResult)
        return result

    def stream_code(self, code: str, **options: Unpack[CodeOptions]) -> AsyncCellStream:
        """Like `run_code`, but gives the output piece by piece and keeps none of it."""
        check_options(options, CodeOptions.__optional_keys__)
        call = replace(post(f"{self._path}/cells", {"code": code, **options}), may_wake=True)
        return AsyncCellStream(self._session, self._path, call)

    async def metrics(self) -> wire.Metrics:
        return await self._session.fetch(Call("GET", f"{self._path}/metrics"), wire.Metrics)

    async def port(self, port: int) -> wire.PortInfo:
        """The port's URL, and whether it is public."""
        return await self._session.fetch(Call("GET", f"{self._path}/ports/{port:d}"), wire.PortInfo)

    async def link(self, port: int, *, ttl_s: float | None = None) -> wire.PortLink:
        """A URL through which anyone reaches a private port, for an hour by default."""
        call = post(f"{self._path}/ports/{port:d}/links", {"ttl_s": ttl_s})
        return await self._session.fetch(call, wire.PortLink)

    async def links(self) -> builtins.list[wire.LinkInfo]:
        """The links that work, newest first and without their URLs."""
        call = Call("GET", f"{self._path}/links")
        return await paging.first(self._session, None, call, wire.Page[wire.LinkInfo])

    async def revoke_link(self, link_id: str) -> None:
        """Refuses the link from now on, and ends its open connections."""
        await self._session.send(Call("DELETE", path_of(f"{self._path}/links", link_id)))

    def forward(
        self,
        port: int,
        local_port: int = 0,
        *,
        address: str = "127.0.0.1",
        on_error: Callable[[str], object] | None = None,
    ) -> "Forwarding":
        """Forwards a local TCP port to a port of the sandbox, until the result is closed."""
        # Imported here, because the WebSocket library would slow the start of every program.
        from sandlot.forwarding import Forwarding

        path = f"{self._path}/ports/{port:d}/tcp"
        return Forwarding(self._session, path, (address, local_port), on_error)

    def events(
        self, *, follow: bool = False, **filters: Unpack[SandboxEventFilter]
    ) -> AsyncGenerator[CloudEvent, None]:
        return self.client.events(follow=follow, sandbox_id=self.id, **filters)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.transport.shield(self.delete())

    def __repr__(self) -> str:
        return f"<AsyncSandbox {self.id}>"


def _batch_call(count: int, template: str, options: CreateOptions) -> Call:
    check_options(options, CreateOptions.__optional_keys__)
    return _create_call(f"{SANDBOXES}/batch", {"count": count, "template": template, **options})


def _create_call(path: str, fields: Mapping[str, object]) -> Call:
    # The first create from another region's template is silent while its bytes are copied.
    may_be_silent = fields["template"] != DEFAULT_TEMPLATE
    return replace(post(path, with_null_timers(fields)), may_wake=may_be_silent)

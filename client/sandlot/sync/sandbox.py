"""A sandbox: its lifecycle, its commands and its files."""

import builtins
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import TYPE_CHECKING, Self, Unpack

from sandlot.aio.commands import OnText
from sandlot.aio.sandbox import AsyncSandbox
from sandlot.errors import BatchFailedError, ForkFailedError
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
from sandlot.sync.client import Client
from sandlot.sync.commands import Command, OutputStream
from sandlot.sync.files import Files
from sandlot.sync.interpreter import CellStream, Contexts
from sandlot.sync.run_sync import iterate_sync, run_sync
from sandlot.sync.sessions import Session
from sandlot_shared.protocol.wire import (
    DEFAULT_TEMPLATE,
    CloudEvent,
    CommandInfo,
    CommandSource,
    LinkInfo,
    Metrics,
    Operation,
    OutputFormat,
    PortInfo,
    PortLink,
    SandboxInfo,
    SessionInfo,
    SnapshotInfo,
    Source,
)

if TYPE_CHECKING:
    from sandlot.forwarding import Forwarding


class Sandbox:
    """Get one from `create` or `get`. Leaving its `with` block deletes it."""

    def __init__(self, sandbox_id: str, client: Client, creation: Operation | None = None) -> None:
        self.id = sandbox_id
        self.client = client
        self.creation = creation
        self._aio = AsyncSandbox(sandbox_id, client._aio, creation)
        self.files = Files(self._aio.files)
        self.contexts = Contexts(self._aio.contexts)

    @classmethod
    def create(
        cls,
        template: str = DEFAULT_TEMPLATE,
        *,
        wait: bool = True,
        on_progress: OnProgress | None = None,
        on_log: OnText | None = None,
        client: Client | None = None,
        **options: Unpack[CreateOptions],
    ) -> Self:
        """Returns once the sandbox runs. If it fails or is interrupted, no sandbox stays behind.

        With `wait=False` it returns at once, and `creation` is the operation to wait for.
        `on_log` hears what a worker must first build, if that keeps the create waiting.
        """
        client = client or Client.default()
        made = run_sync(
            AsyncSandbox.create(
                template,
                wait=wait,
                on_progress=on_progress,
                on_log=on_log,
                client=client._aio,
                **options,
            )
        )
        return cls(made.id, client, made.creation)

    @classmethod
    def create_batch(
        cls,
        count: int,
        template: str = DEFAULT_TEMPLATE,
        *,
        client: Client | None = None,
        **options: Unpack[CreateOptions],
    ) -> builtins.list[Self]:
        """Up to 1000 running sandboxes that are alike, with one operation.

        If some fail, `BatchFailedError` has the rest. An interrupted batch leaves no sandbox.
        """
        client = client or Client.default()
        try:
            made = run_sync(
                AsyncSandbox.create_batch(count, template, client=client._aio, **options)
            )
        except BatchFailedError as error:
            error.sandboxes = [cls(each, client) for each in error.sandbox_ids]
            raise
        return [cls(each.id, client) for each in made]

    @staticmethod
    def request_batch(
        count: int,
        template: str = DEFAULT_TEMPLATE,
        *,
        client: Client | None = None,
        **options: Unpack[CreateOptions],
    ) -> Operation:
        """Like `create_batch`, but returns the operation at once."""
        aio = (client or Client.default())._aio
        return run_sync(AsyncSandbox.request_batch(count, template, client=aio, **options))

    @classmethod
    def get(cls, reference: str, *, client: Client | None = None) -> Self:
        """By id, by the name of a live sandbox, or by a unique prefix of an id."""
        client = client or Client.default()
        return cls(run_sync(AsyncSandbox.get(reference, client=client._aio)).id, client)

    @staticmethod
    def list(
        *,
        limit: int | None = None,
        client: Client | None = None,
        **filters: Unpack[SandboxFilter],
    ) -> builtins.list[SandboxInfo]:
        """Every match, or the first `limit`, newest first."""
        return (client or Client.default()).sandboxes(limit=limit, **filters)

    @property
    def source(self) -> Source | None:
        """Where the VM came from. Known only to the object that waited for the create."""
        return self._aio.source

    def info(self, *, as_of: str | None = None) -> SandboxInfo:
        """With `as_of`, as it was after the event of this id or cursor."""
        return run_sync(self._aio.info(as_of=as_of))

    def update(
        self,
        *,
        metadata: Mapping[str, str] | None = None,
        public_ports: Sequence[int] | None = None,
        **timers: Unpack[TimerOptions],
    ) -> SandboxInfo:
        """Changes only what is named. `metadata` replaces all, and `timeout_s` counts from now."""
        return run_sync(self._aio.update(metadata=metadata, public_ports=public_ports, **timers))

    def set_network(self, policy: Network, *, wait: bool = True) -> Operation:
        """Replaces the whole policy, and closes the connections that the new one denies."""
        return run_sync(self._aio.set_network(policy, wait=wait))

    def pause(self, *, wait: bool = True) -> Operation:
        return run_sync(self._aio.pause(wait=wait))

    def suspend(
        self, *, memory: bool = True, wait: bool = True, on_progress: OnProgress | None = None
    ) -> Operation:
        """Stores memory and disk, and frees the VM. With `memory=False`, `wake` will boot it."""
        return run_sync(self._aio.suspend(memory=memory, wait=wait, on_progress=on_progress))

    def wake(
        self, *, memory: bool = True, wait: bool = True, on_progress: OnProgress | None = None
    ) -> Operation:
        """With `memory=False` it boots from its disk alone, which also revives a failed sandbox."""
        return run_sync(self._aio.wake(memory=memory, wait=wait, on_progress=on_progress))

    def move(
        self, region: str, *, wait: bool = True, on_progress: OnProgress | None = None
    ) -> Operation:
        """Takes it to another region, with its id and its memory. If the move fails, it stays.

        If only its wake there fails, that is raised, and it is suspended in the new region.
        """
        return run_sync(self._aio.move(region, wait=wait, on_progress=on_progress))

    def snapshot(
        self,
        name: str | None = None,
        *,
        ttl_s: float | None = None,
        memory: bool = True,
        on_progress: OnProgress | None = None,
    ) -> SnapshotInfo:
        """Stores the disk, and by default the memory. The sandbox stays in the state it is in."""
        return run_sync(
            self._aio.snapshot(name, ttl_s=ttl_s, memory=memory, on_progress=on_progress)
        )

    def snapshots(self, *, limit: int | None = None) -> builtins.list[SnapshotInfo]:
        """This sandbox's snapshots, including checkpoints, newest first."""
        return run_sync(self._aio.snapshots(limit=limit))

    def rollback(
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
        return run_sync(
            self._aio.rollback(
                snapshot,
                memory=memory,
                keep_volumes=keep_volumes,
                wait=wait,
                on_progress=on_progress,
            )
        )

    def resize(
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
        return run_sync(
            self._aio.resize(
                cpus=cpus,
                memory_mib=memory_mib,
                disk_mib=disk_mib,
                restart=restart,
                wait=wait,
                on_progress=on_progress,
            )
        )

    def fork(
        self,
        count: int = 1,
        *,
        on_progress: OnProgress | None = None,
        **options: Unpack[ForkOptions],
    ) -> builtins.list[Self]:
        """Running copies, with this sandbox's memory and processes.

        If some fail, `ForkFailedError` has the rest. An interrupted fork deletes its children.
        """
        try:
            children = run_sync(self._aio.fork(count, on_progress=on_progress, **options))
        except ForkFailedError as error:
            error.sandboxes = [type(self)(each, self.client) for each in error.sandbox_ids]
            raise
        return [type(self)(child.id, self.client) for child in children]

    def delete(self, *, commit: bool = True, wait: bool = True) -> Operation:
        """First commits its volumes, or fails. Without `commit`, drops their newer writes."""
        return run_sync(self._aio.delete(commit=commit, wait=wait))

    def run(
        self,
        command: str | Sequence[str],
        *,
        on_stdout: OnText | None = None,
        on_stderr: OnText | None = None,
        check: bool = False,
        **options: Unpack[CommandOptions],
    ) -> CommandResult:
        """Runs a string in a shell, or a list as it is, and waits for its end.

        If the wait is interrupted or a callback raises, the command is killed.
        """
        return run_sync(
            self._aio.run(command, on_stdout=on_stdout, on_stderr=on_stderr, check=check, **options)
        )

    def stream(
        self, command: str | Sequence[str] | None = None, **options: Unpack[CommandOptions]
    ) -> OutputStream:
        """Like `run`, but gives the output piece by piece and keeps none of it."""
        return OutputStream(self._aio.stream(command, **options))

    def start(
        self, command: str | Sequence[str] | None = None, **options: Unpack[CommandOptions]
    ) -> Command:
        """Starts a command in the background. With `pty` and no command, the login shell."""
        return Command(run_sync(self._aio.start(command, **options)))

    def command(self, command_id: str) -> Command:
        """A command that was started earlier, perhaps by another program."""
        return Command(self._aio.command(command_id))

    def commands(self, *, source: CommandSource | None = None) -> builtins.list[CommandInfo]:
        """Oldest first: its record, or without one those that the guest remembers.

        `source="guest"` asks the guest in any case, which wakes a suspended sandbox.
        """
        return run_sync(self._aio.commands(source=source))

    def logs(
        self, *, follow: bool = False, last: int | None = None, output: OutputFormat = "text"
    ) -> Generator[CommandInfo, None, None]:
        """The entries of its record, oldest first, or the `last` so many. It wakes nothing.

        With `follow`, an entry comes again whenever it has changed, until the sandbox is deleted.
        """
        return iterate_sync(self._aio.logs(follow=follow, last=last, output=output))

    def session(
        self,
        name: str | None = None,
        *,
        cwd: str | None = None,
        user: str | None = None,
        env: Mapping[str, str] | None = None,
    ) -> Session:
        """Starts a shell that keeps its folder, variables and functions between commands."""
        return Session(run_sync(self._aio.session(name, cwd=cwd, user=user, env=env)))

    def get_session(self, reference: str) -> Session:
        """By id or name. A fork has its parent's sessions, under the same ones."""
        return Session(run_sync(self._aio.get_session(reference)))

    def sessions(self) -> builtins.list[SessionInfo]:
        """The open sessions and the recently ended ones, oldest first."""
        return run_sync(self._aio.sessions())

    def run_code(
        self,
        code: str,
        *,
        on_stdout: OnText | None = None,
        on_stderr: OnText | None = None,
        check: bool = False,
        **options: Unpack[CodeOptions],
    ) -> CodeResult:
        """Runs Python as a notebook's cell, in a `science` sandbox. Its variables stay.

        If the wait is interrupted or a callback raises, the cell is interrupted.
        """
        return run_sync(
            self._aio.run_code(
                code, on_stdout=on_stdout, on_stderr=on_stderr, check=check, **options
            )
        )

    def stream_code(self, code: str, **options: Unpack[CodeOptions]) -> CellStream:
        """Like `run_code`, but gives the output piece by piece and keeps none of it."""
        return CellStream(self._aio.stream_code(code, **options))

    def metrics(self) -> Metrics:
        return run_sync(self._aio.metrics())

    def port(self, port: int) -> PortInfo:
        """The port's URL, and whether it is public."""
        return run_sync(self._aio.port(port))

    def link(self, port: int, *, ttl_s: float | None = None) -> PortLink:
        """A URL through which anyone reaches a private port, for an hour by default."""
        return run_sync(self._aio.link(port, ttl_s=ttl_s))

    def links(self) -> builtins.list[LinkInfo]:
        """The links that work, newest first and without their URLs."""
        return run_sync(self._aio.links())

    def revoke_link(self, link_id: str) -> None:
        """Refuses the link from now on, and ends its open connections."""
        run_sync(self._aio.revoke_link(link_id))

    def forward(
        self,
        port: int,
        local_port: int = 0,
        *,
        address: str = "127.0.0.1",
        on_error: Callable[[str], object] | None = None,
    ) -> "Forwarding":
        """Forwards a local TCP port to a port of the sandbox, until the result is closed."""
        return self._aio.forward(port, local_port, address=address, on_error=on_error)

    def events(
        self, *, follow: bool = False, **filters: Unpack[SandboxEventFilter]
    ) -> Generator[CloudEvent, None, None]:
        return iterate_sync(self._aio.events(follow=follow, **filters))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.delete()

    def __repr__(self) -> str:
        return f"<Sandbox {self.id}>"

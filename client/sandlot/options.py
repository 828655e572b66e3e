"""Keyword arguments that the blocking and the asyncio classes have in common."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

from sandlot_shared.protocol.wire import (
    LossAction,
    MountVolume,
    NetworkPolicy,
    OperationKind,
    OperationState,
    SandboxState,
    TerminalSize,
    TimerAction,
    TransferProgress,
)

OnProgress = Callable[[TransferProgress], object]
# A mapping has the same fields, as in {"allow": ["example.com"]}.
Network = NetworkPolicy | Mapping[str, Any]


class TimerOptions(TypedDict, total=False):
    """None turns off each of the three timers, whose names end in `_s`, and the replica."""

    idle_timeout_s: float | None
    on_idle: TimerAction | None
    timeout_s: float | None
    on_timeout: TimerAction | None
    timeout_keeps_memory: bool | None
    auto_wake: bool | None
    checkpoint_every_s: float | None
    checkpoints_kept: int | None
    replica_region: str | None


class ForkOptions(TimerOptions, total=False):
    """Options default to the parent's. `env` adds to the parent's, and `metadata` replaces it."""

    env: dict[str, str] | None
    metadata: dict[str, str] | None
    queue_timeout_s: float | None
    network: Network | None
    public_ports: Sequence[int] | None


class CreateOptions(TimerOptions, total=False):
    """None or a missing option means the server's default, except that None turns a timer off."""

    image: str | None
    registry_user: str | None
    registry_secret: str | None
    entrypoint: bool | None
    snapshot_id: str | None
    memory: bool | None
    name: str | None
    cpus: int | None
    memory_mib: int | None
    disk_mib: int | None
    env: dict[str, str] | None
    metadata: dict[str, str] | None
    queue_timeout_s: float | None
    network: Network | None
    public_ports: Sequence[int] | None
    region: str | None
    volumes: Sequence[MountVolume | Mapping[str, Any]] | None
    regions: Sequence[str] | None
    on_worker_lost: LossAction | None
    record: bool | None
    port_host: str | None


class BuildOptions(TypedDict, total=False):
    """`dockerfile` is its text. `registry_secret` names a stored secret with the password."""

    dockerfile: str | None
    target: str | None
    secrets: dict[str, str] | None
    image: str | None
    sandbox_id: str | None
    args: dict[str, str] | None
    entrypoint: bool | None
    start: str | None
    ready: str | None
    ready_timeout_s: float | None
    registry: str | None
    registry_user: str | None
    registry_secret: str | None
    use_cache: bool | None
    timeout_s: float | None
    network: Network | None
    tags: Sequence[str] | None
    pool_size: int | None
    cpus: int | None
    memory_mib: int | None
    disk_mib: int | None


class SessionCommandOptions(TypedDict, total=False):
    """`stdin` is the command's whole input, which must be UTF-8, or True to keep it open."""

    timeout_s: float | None
    stdin: str | bytes | bool | None
    keep_awake: bool | None


class CodeOptions(TypedDict, total=False):
    """`context` is a context's id or name. `env` holds for this cell alone."""

    context: str | None
    env: dict[str, str] | None
    timeout_s: float | None


class CommandOptions(SessionCommandOptions, total=False):
    cwd: str | None
    env: dict[str, str] | None
    user: str | None
    pty: TerminalSize | bool | None
    session: str | None
    service: str | None


class SandboxFilter(TypedDict, total=False):
    state: SandboxState | Sequence[SandboxState] | None
    name: str | None
    metadata: dict[str, str] | None
    search: str | Sequence[str] | None
    """Part of a name, template, cause or metadata, or the start of an id. All must match."""
    include_deleted: bool
    regions: str | None


class OperationFilter(TypedDict, total=False):
    """`target_id` is the id of a sandbox, snapshot, template or volume. `template` is a name."""

    kind: OperationKind | Sequence[OperationKind] | None
    state: OperationState | Sequence[OperationState] | None
    target_id: str | None
    template: str | None


class SandboxEventFilter(TypedDict, total=False):
    """`cursor` is that of the last event already seen. `actor` is the id of a key."""

    operation_id: str | None
    actor: str | None
    type: str | Sequence[str] | None
    cursor: str | None


class EventFilter(SandboxEventFilter, total=False):
    target_id: str | None
    sandbox_id: str | None
    metadata: dict[str, str] | None
    regions: str | None


class WebhookOptions(TypedDict, total=False):
    """The first four filter events. Without `secret`, the old one is kept or a new one is made."""

    actor: str | None
    types: Sequence[str] | None
    sandbox_id: str | None
    metadata: dict[str, str] | None
    secret: str | None

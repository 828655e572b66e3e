"""snapshot, with its ls, copy and rm; rollback and fork."""

from typing import Annotated

from cyclopts import App, Parameter, validators

from sandlot import Client, ForkFailedError, Sandbox, SnapshotInfo
from sandlot_cli.commands.batch import for_each_reference, print_children, print_operations
from sandlot_cli.commands.options import (
    DiskOnly,
    Env,
    Json,
    Limit,
    NoMemory,
    QueueTimeout,
    Quiet,
    Reference,
    Wait,
    flag,
    parse_env,
    parse_metadata,
    repeated,
)
from sandlot_cli.commands.policy import NO_POLICY, Policy
from sandlot_cli.commands.timers import NO_TIMERS, Timers, parse_time
from sandlot_cli.errors import CliError
from sandlot_cli.interrupts import interrupt, on_interrupt
from sandlot_cli.output import age, print_json, print_listing, size, time_left, warn
from sandlot_cli.progress_bar import progress_bar
from sandlot_shared.protocol.wire import MAX_FORKS

Snapshot = Annotated[str, Parameter(help="A snapshot's id, name or unique id prefix.")]

_COLUMNS = ("ID", "NAME", "KIND", "SANDBOX", "STORED", "CREATED", "EXPIRES")

app = App(name="snapshot", help="Take a snapshot of a sandbox and print its id.")


@app.default
def take(
    sandbox: Reference,
    /,
    *,
    name: Annotated[str | None, Parameter(help="A name, unique among snapshots.")] = None,
    ttl: Annotated[
        str | None, Parameter(help="Delete it after 90s, 15m, 6h or the like.", metavar="TIME")
    ] = None,
    no_memory: DiskOnly = False,
    json: Json = False,
) -> None:
    ttl_s = None if ttl is None else parse_time("--ttl", ttl)
    with progress_bar() as on_progress:
        snapshot = Sandbox.get(sandbox).snapshot(
            name, ttl_s=ttl_s, memory=not no_memory, on_progress=on_progress
        )
    if json:
        print_json(snapshot)
    else:
        print(snapshot.id)


@app.command
def ls(
    sandbox: Annotated[str | None, Parameter(help="Only this sandbox's snapshots.")] = None,
    /,
    *,
    name: Annotated[str | None, Parameter(help="Only this name.")] = None,
    quiet: Quiet = False,
    limit: Limit = None,
    json: Json = False,
) -> None:
    """List snapshots, newest first."""
    sandbox_id = None if sandbox is None else Sandbox.get(sandbox).id
    found = Client.default().snapshots(sandbox_id=sandbox_id, name=name, limit=limit)
    print_listing(found, _COLUMNS, _row, quiet=quiet, json=json)


@app.command
def copy(
    snapshot: Snapshot,
    region: str,
    /,
    *,
    name: Annotated[str | None, Parameter(help="The copy's name there.")] = None,
    json: Json = False,
) -> None:
    """Copy a snapshot to another region, and print the copy's id."""
    copied = Client.default().copy_snapshot(snapshot, region, name=name)
    if json:
        print_json(copied)
    else:
        print(copied.id)


@app.command
def rm(*snapshot: Snapshot, wait: Wait = True, json: Json = False) -> int:
    """Delete snapshots."""
    if not snapshot:
        raise CliError("name at least one snapshot")
    client = Client.default()
    deleted = for_each_reference(snapshot, lambda each: client.delete_snapshot(each, wait=wait))
    return int(print_operations(deleted, wait, json) < len(snapshot))


def rollback(
    sandbox: Reference,
    snapshot: Snapshot,
    /,
    *,
    no_memory: NoMemory = False,
    keep_volumes: Annotated[bool, flag("Commit its volumes and leave them so.")] = False,
    wait: Wait = True,
    json: Json = False,
) -> None:
    box = Sandbox.get(sandbox)
    with progress_bar() as on_progress:
        operation = box.rollback(
            snapshot,
            memory=not no_memory,
            keep_volumes=keep_volumes,
            wait=wait,
            on_progress=on_progress,
        )
    for name in (operation.result or {}).get("kept_volumes", ()):
        warn(f"a volume had newer commits, which are kept as the volume {name}")
    if json:
        print_json(operation)
    else:
        print(sandbox if wait else operation.id)


def fork(
    sandbox: Reference,
    /,
    *,
    count: Annotated[
        int,
        Parameter(
            alias="-n", help="How many copies.", validator=validators.Number(gte=1, lte=MAX_FORKS)
        ),
    ] = 1,
    env: Env = (),
    metadata: Annotated[
        tuple[str, ...], repeated("Label them, in place of the parent's.", "KEY=VALUE", short="-m")
    ] = (),
    queue_timeout: QueueTimeout = None,
    policy: Policy = NO_POLICY,
    timers: Timers = NO_TIMERS,
    json: Json = False,
) -> int:
    parent = Sandbox.get(sandbox)
    on_interrupt(interrupt)
    try:
        with progress_bar() as on_progress:
            children = parent.fork(
                count,
                env=parse_env(env),
                metadata=parse_metadata(metadata) or None,
                queue_timeout_s=queue_timeout,
                network=policy.body(),
                on_progress=on_progress,
                **timers.options(),
            )
    except ForkFailedError as error:
        return print_children(error.sandboxes, error.errors, json)
    return print_children(children, (), json)


def _row(info: SnapshotInfo) -> tuple[str, ...]:
    return (
        info.id,
        info.name or "-",
        info.kind,
        info.sandbox_id or "-",
        size(info.stored_bytes),
        age(info.created_at),
        time_left(info.expires_at) if info.expires_at else "-",
    )

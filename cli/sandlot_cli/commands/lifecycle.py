"""create, pause, suspend, wake, move, update and rm."""

from collections.abc import Callable, Sequence
from typing import Annotated

from cyclopts import Parameter, validators

from sandlot import BatchFailedError, Client, Operation, Sandbox, SandboxInfo
from sandlot.options import CreateOptions
from sandlot_cli.commands.batch import for_each, print_children, print_operations
from sandlot_cli.commands.options import (
    DiskOnly,
    Json,
    MetadataFilter,
    NewSandbox,
    NoMemory,
    Reference,
    Wait,
    flag,
    parse_metadata,
    repeated,
)
from sandlot_cli.commands.policy import NO_POLICY, Policy
from sandlot_cli.commands.timers import NO_TIMERS, Timers
from sandlot_cli.errors import CliError
from sandlot_cli.interrupts import interrupt, on_interrupt
from sandlot_cli.output import print_json, print_table
from sandlot_cli.progress_bar import progress_bar
from sandlot_shared.protocol.wire import MAX_BATCH

_DEFAULTS = NewSandbox()


def create(
    *,
    count: Annotated[
        int | None,
        Parameter(
            help="Create so many as one batch, and print the id of each.",
            validator=validators.Number(gte=1, lte=MAX_BATCH),
        ),
    ] = None,
    new: NewSandbox = _DEFAULTS,
    policy: Policy = NO_POLICY,
    timers: Timers = NO_TIMERS,
    wait: Wait = True,
    json: Json = False,
) -> int:
    on_interrupt(interrupt)
    if count is not None:
        return _create_batch(count, new.template, new.options(timers, policy.body()), wait, json)
    box = new.create(timers, policy.body(), wait=wait)
    assert box.creation is not None
    if json:
        print_json(box.info() if wait else box.creation)
    else:
        print(box.id if wait else box.creation.id)
    return 0


def _create_batch(count: int, template: str, options: CreateOptions, wait: bool, json: bool) -> int:
    if not wait:
        operation = Sandbox.request_batch(count, template, **options)
        if json:
            print_json(operation)
        else:
            print(operation.id)
        return 0
    try:
        return print_children(Sandbox.create_batch(count, template, **options), (), json)
    except BatchFailedError as error:
        return print_children(error.sandboxes, error.errors, json)


def pause(*sandbox: Reference, wait: Wait = True, json: Json = False) -> int:
    return _operate(sandbox, lambda box: box.pause(wait=wait), wait, json)


def suspend(
    *sandbox: Reference, no_memory: DiskOnly = False, wait: Wait = True, json: Json = False
) -> int:
    def act(box: Sandbox) -> Operation:
        with progress_bar() as on_progress:
            return box.suspend(memory=not no_memory, wait=wait, on_progress=on_progress)

    return _operate(sandbox, act, wait, json)


def wake(
    *sandbox: Reference, no_memory: NoMemory = False, wait: Wait = True, json: Json = False
) -> int:
    def act(box: Sandbox) -> Operation:
        with progress_bar() as on_progress:
            return box.wake(memory=not no_memory, wait=wait, on_progress=on_progress)

    return _operate(sandbox, act, wait, json)


def move(sandbox: Reference, region: str, /, *, wait: Wait = True, json: Json = False) -> int:
    def act(box: Sandbox) -> Operation:
        with progress_bar() as on_progress:
            return box.move(region, wait=wait, on_progress=on_progress)

    return _operate([sandbox], act, wait, json)


def update(
    *sandbox: Reference,
    metadata: Annotated[
        tuple[str, ...], repeated("Set a label; the others stay.", "KEY=VALUE", short="-m")
    ] = (),
    remove_metadata: Annotated[tuple[str, ...], repeated("Remove a label.", "KEY")] = (),
    timers: Timers = NO_TIMERS,
    json: Json = False,
) -> int:
    added, options = parse_metadata(metadata), timers.options()
    if not (added or remove_metadata or options):
        raise CliError("name something to change; see `sandlot update --help`")

    def act(box: Sandbox) -> SandboxInfo:
        if not (added or remove_metadata):
            return box.update(**options)
        present = box.info().metadata
        kept = {key: value for key, value in present.items() if key not in remove_metadata}
        return box.update(metadata=kept | added, **options)

    updated = list(for_each(sandbox, act))
    if json:
        print_json([info for _, info in updated])
    else:
        print_table([reference] for reference, _ in updated)
    return int(len(updated) < len(sandbox))


def rm(
    *sandbox: Reference,
    metadata: MetadataFilter = (),
    no_commit: Annotated[bool, flag("Drop what they have not committed to volumes.")] = False,
    wait: Wait = True,
    json: Json = False,
) -> int:
    if not metadata:
        return _operate(
            sandbox, lambda box: box.delete(commit=not no_commit, wait=wait), wait, json
        )
    if sandbox:
        raise CliError("give sandboxes or --metadata, not both")
    if no_commit:
        raise CliError("--no-commit needs the sandboxes' ids or names")
    wanted = parse_metadata(metadata)
    operations = Client.default().delete_sandboxes(metadata=wanted, wait=wait)
    if json:
        print_json(operations)
    else:
        for operation in operations:
            print(operation.target_id if wait else operation.id)
    return 0


def _operate(
    references: Sequence[str], act: Callable[[Sandbox], Operation], wait: bool, json: bool
) -> int:
    return int(print_operations(for_each(references, act), wait, json) < len(references))

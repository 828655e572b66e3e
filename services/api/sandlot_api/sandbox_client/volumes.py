"""Finds the VM that serves a call on a volume's files, and commits what the call has changed.

That is the volume's writer if it has one, and otherwise a file server, which is started on demand.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from sandlot_api.http.caller import Caller
from sandlot_api.sandbox_client import client, waking
from sandlot_api.sandbox_client.file_system import FileSystem
from sandlot_api.usecases import operations, volume_requests
from sandlot_api.usecases.operations import Intent
from sandlot_shared.domain.errors import LACK_OF_ROOM, Cause, Code, NoRoomYet, RequestError
from sandlot_shared.domain.events import Volume
from sandlot_shared.domain.id_kinds import is_file_server
from sandlot_shared.domain.sandbox import Sandbox, commands, file_server
from sandlot_shared.domain.volume.commands import Commit
from sandlot_shared.protocol import calls, wire
from sandlot_shared.runtime import telemetry
from sandlot_shared.runtime.ids import Kind, new_id
from sandlot_shared.store.projections import sandboxes, volumes

# Each turn waits for one VM to start or to end, or loses a race with another call.
_TURNS = 8
_LOST_RACE = (Code.WRONG_STATE, Code.NAME_TAKEN, Code.UNAVAILABLE)


class _ServerCaller(Caller):
    """The only kind of caller that can reach a file server."""

    async def sandbox(self, reference: str) -> Sandbox:
        return await sandboxes.load(self.store, reference)


@asynccontextmanager
async def open_volume(
    caller: Caller, reference: str, *, changes: bool, as_root: bool = False
) -> AsyncIterator[FileSystem]:
    """With `changes`, the block ends only once they are in a committed version."""
    volume = (await volumes.resolve(caller.store, caller.tenant_id, reference)).volume
    vm = await _running_vm(caller, volume.id, changes)
    drive = [each.volume_id for each in vm.spec.volumes].index(volume.id)
    options = calls.FileOptions(drive=drive, as_root=as_root)
    try:
        yield FileSystem(_caller_for(caller, vm), vm.id, options)
    except RequestError as error:
        if error.code == Code.WRONG_STATE:
            raise client.VmStopped from None
        raise
    if changes:
        await _commit(caller, volume, vm)


async def _running_vm(caller: Caller, volume_id: str, changes: bool) -> Sandbox:
    store = caller.store
    for _ in range(_TURNS):
        state = await volumes.resolve(store, caller.tenant_id, volume_id)
        vm = await sandboxes.load(store, state.writer.id) if state.writer else None
        if not changes and not (vm and _is_ready(vm)):
            name = file_server.reader_name(state.volume)
            vm = await sandboxes.find_by_name(store, caller.tenant_id, name)
        if vm is None:
            await _start_server(caller, state.volume, read_only=not changes)
        elif vm.state == "creating" or vm.ending:
            await _until_settled(caller, vm)
        elif not is_file_server(vm.id):
            return await waking.until_running(caller, await caller.sandbox(vm.id), wake=True)
        elif await _keep_alive(caller, vm):
            return vm
    raise RequestError(Code.UNAVAILABLE, "the volume's writer keeps changing; try again")


def _is_ready(vm: Sandbox) -> bool:
    return vm.state == "running" and not vm.ending


async def _start_server(caller: Caller, volume: Volume, read_only: bool) -> None:
    spec = file_server.spec_for(volume, read_only)
    await volume_requests.require_fit(caller, spec)
    server_id = new_id(Kind.FILE_SERVER, caller.store.region)
    operation_id, trace = operations.new_operation_id(caller), telemetry.traceparent()
    create = commands.Create(server_id, caller.tenant_id, spec, operation_id, trace)
    intent = Intent(server_id, create, is_new=True, guards=volumes.borrow(volume))
    try:
        start = await operations.submit(caller, intent, wire.MAX_WAIT_S)
    except RequestError as error:
        if error.code not in _LOST_RACE:
            raise
    else:
        _check_start(start)


async def _until_settled(caller: Caller, vm: Sandbox) -> None:
    """Waits for the end of its create or of its delete."""
    for pending in vm.operations:
        if pending.kind in ("create", "delete"):
            operation = await operations.get(caller, pending.id, wire.MAX_WAIT_S)
            if pending.kind == "create" and is_file_server(vm.id):
                _check_start(operation)
            elif operation.finished_at is None:
                why = f"the volume's writer, {vm.id}, has not finished its {pending.kind}"
                raise RequestError(Code.UNAVAILABLE, why)


def _check_start(start: wire.Operation) -> None:
    if start.state == "succeeded":
        return
    why = f"{start.error.message} ({start.error.code})" if start.error else "it is still starting"
    message = f"the volume's files are served by a VM, which has not started: {why}"
    if start.error and start.error.code in LACK_OF_ROOM:
        raise NoRoomYet(Code.TOO_MANY, message)
    is_lasting = start.error and start.error.code in (Cause.MOUNT_FAILED, Cause.SNAPSHOT_DAMAGED)
    raise RequestError(Code.WRONG_STATE if is_lasting else Code.UNAVAILABLE, message)


async def _keep_alive(caller: Caller, server: Sandbox) -> bool:
    """Restarts its idle timer, which could otherwise end it under a body that can be read once."""
    try:
        await client.send(_caller_for(caller, server), server.id, calls.StatFile(b"/"))
    except RequestError as error:
        if error.code != Code.WRONG_STATE:
            raise
        return False
    return True


async def _commit(caller: Caller, volume: Volume, vm: Sandbox) -> None:
    """Only a commit of the very VM that took the change has that change."""
    store = caller.store
    # An idle timer may have asked for a delete just before the call. The worker refuses that.
    await _until_settled(caller, await sandboxes.load(store, vm.id))
    state = await volumes.resolve(store, caller.tenant_id, volume.id)
    queued = [each for each in state.operations if not each.started_at]
    if queued and state.writer and state.writer.id == vm.id:
        # Its capture is yet to come, so concurrent changes share it.
        commit = await operations.get(caller, queued[0].id, wire.MAX_WAIT_S)
    else:
        command = Commit(operations.new_operation_id(caller), telemetry.traceparent(), vm.id)
        commit = await operations.submit(caller, Intent(volume.id, command), wire.MAX_WAIT_S)
    while commit.finished_at is None:
        commit = await operations.get(caller, commit.id, wire.MAX_WAIT_S)
    if commit.error:
        why = f"{commit.error.message} ({commit.error.code})"
        raise RequestError(Code.UNAVAILABLE, f"the change was not committed: {why}")
    if (await sandboxes.load(store, vm.id)).instance != vm.instance:
        raise client.VmStopped  # A rollback may have come between the change and the commit.


def _caller_for(caller: Caller, vm: Sandbox) -> Caller:
    if not is_file_server(vm.id):
        return caller
    return _ServerCaller(caller.backend, caller.tenant_id, caller.request, caller.key_id)

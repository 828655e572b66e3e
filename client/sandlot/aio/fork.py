"""Runs a fork or a batch so that the caller learns of every child, or no child stays."""

from contextlib import suppress

import msgspec

from sandlot._http.call import SANDBOXES, Call, path_of
from sandlot.aio.cleanup import CLEANUP_WAIT_S, needs_cleanup
from sandlot.aio.client import AsyncClient
from sandlot.errors import ConflictError, OperationFailedError, ProtocolError, SandlotError
from sandlot.options import OnProgress
from sandlot.results import ChildFailure
from sandlot_shared.protocol.wire import Operation

# How long an interrupted caller waits for the fork to end, since only then are its children known.
_END_WAIT_S = 60.0


class Children(msgspec.Struct):
    sandbox_ids: list[str] = []
    errors: list[ChildFailure] = []


async def run_fork(client: AsyncClient, call: Call, on_progress: OnProgress | None) -> Children:
    operation = None
    try:
        operation = await client._submit(call, True, on_progress is not None)
        return _children(await client.wait(operation, on_progress=on_progress))
    except OperationFailedError:
        raise
    except BaseException as error:
        if needs_cleanup(error, operation):
            await client._session.transport.shield(_delete_children(client, call, operation, error))
        raise


async def _delete_children(
    client: AsyncClient, call: Call, operation: Operation | None, error: BaseException
) -> None:
    session, cleaned_up = client._session, False
    try:
        # Ignore errors here, because the caller is about to get the original one.
        with suppress(SandlotError):
            # If the answer was lost, repeat the call with its idempotency key to get it.
            operation = operation or await session.fetch(call, Operation, brief=True)
            if operation.kind == "batch":
                # The server deletes the sandboxes of a batch that has not ended yet.
                with suppress(ConflictError):
                    await client._cancel(operation, brief=True)
            operation = await client.operation(operation.id, wait_s=_END_WAIT_S)
            children = _children(operation)
            ids = [*children.sandbox_ids, *(each.sandbox_id for each in children.errors)]
            # Request every delete before waiting for any, so that they run concurrently.
            for wait_s in (0, CLEANUP_WAIT_S):
                for child_id in ids:
                    delete = Call("DELETE", path_of(SANDBOXES, child_id), wait_s=wait_s)
                    await session.send(delete, brief=True)
            cleaned_up = operation.finished_at is not None
    finally:
        if not cleaned_up:
            where = (
                f"operation {operation.id} names them"
                if operation
                else "`sandlot operation ls` shows it"
            )
            error.add_note(f"it may have left children; {where}")


def _children(operation: Operation) -> Children:
    try:
        return msgspec.convert(operation.result or {}, Children)
    except msgspec.ValidationError as error:
        raise ProtocolError(f"the result of {operation.id} cannot be read: {error}") from error

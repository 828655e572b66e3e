"""Forks a sandbox so that the caller learns of every child, or no child stays."""

from contextlib import suppress

import msgspec

from sandlot._http.call import SANDBOXES, Call, path_of
from sandlot.aio.client import AsyncClient
from sandlot.aio.undoing import UNDO_WAIT_S, needs_undoing
from sandlot.errors import OperationFailedError, ProtocolError, SandlotError
from sandlot.options import OnProgress
from sandlot.results import ChildFailure
from sandlot_shared.wire import Operation

# Only a fork that has ended names its children. Someone who pressed Ctrl-C waits this long for it.
_END_WAIT_S = 60.0


class Children(msgspec.Struct):
    sandbox_ids: list[str] = []
    errors: list[ChildFailure] = []


async def fork(client: AsyncClient, call: Call, on_progress: OnProgress | None) -> Children:
    operation = None
    try:
        operation = await client._begin(call, True, on_progress)
        return _children(await client.wait(operation, on_progress=on_progress))
    except OperationFailedError:
        raise
    except BaseException as error:
        if needs_undoing(error, operation):
            await client._session.transport.shield(_undo(client, call, operation, error))
        raise


async def _undo(
    client: AsyncClient, call: Call, operation: Operation | None, error: BaseException
) -> None:
    session, undone = client._session, False
    try:
        # The caller is about to get the error that led here, which matters more than one from here.
        with suppress(SandlotError):
            # With the answer lost, the same idempotency key is the only way to learn the operation.
            operation = operation or await session.fetch(call, Operation, brief=True)
            operation = await client.operation(operation.id, wait_s=_END_WAIT_S)
            children = _children(operation)
            ids = [*children.sandbox_ids, *(each.sandbox_id for each in children.errors)]
            # All are asked for before one is waited for, so that they go side by side.
            for wait_s in (0, UNDO_WAIT_S):
                for child_id in ids:
                    delete = Call("DELETE", path_of(SANDBOXES, child_id), wait_s=wait_s)
                    await session.send(delete, brief=True)
            undone = operation.finished_at is not None
    finally:
        if not undone:
            where = f"operation {operation.id} names them" if operation else "see their parent_id"
            error.add_note(f"the fork may have left children; {where}")


def _children(operation: Operation) -> Children:
    try:
        return msgspec.convert(operation.result or {}, Children)
    except msgspec.ValidationError as error:
        raise ProtocolError(f"the result of {operation.id} cannot be read: {error}") from error

"""Cleans up after a call that started an operation and then failed or was interrupted."""

from contextlib import suppress

from sandlot._http.call import SANDBOXES, Call, path_of
from sandlot._http.session import Session
from sandlot.errors import ApiError, ConnectionFailedError, SandlotError
from sandlot_shared.protocol.wire import Operation

# Usually long enough to free the name for a retry. The delete continues after it.
CLEANUP_WAIT_S = 10.0


def needs_cleanup(error: BaseException, operation: Operation | None) -> bool:
    # A coroutine that is being garbage-collected cannot await anything.
    if isinstance(error, GeneratorExit):
        return False
    # A refused call created nothing, and an unreachable API cannot be asked to delete.
    refused = isinstance(error, ApiError) and error.code != "internal"
    return operation is not None or not (refused or isinstance(error, ConnectionFailedError))


async def clean_up_create(session: Session, create: Call, operation: Operation | None) -> None:
    # Ignore errors here, because the caller is about to get the original one.
    with suppress(SandlotError):
        # If the answer was lost, repeat the call with its idempotency key to learn the id.
        operation = operation or await session.fetch(create, Operation, brief=True)
        path = path_of(SANDBOXES, operation.target_id)
        await session.send(Call("DELETE", path, wait_s=CLEANUP_WAIT_S), brief=True)

"""Takes back a call that was making sandboxes when it failed or was interrupted."""

from contextlib import suppress

from sandlot._http.call import SANDBOXES, Call, path_of
from sandlot._http.session import Session
from sandlot.errors import ApiError, ConnectionFailedError, SandlotError
from sandlot_shared.wire import Operation

# Long enough that the name is free for the next try, as a rule. The delete goes on regardless.
UNDO_WAIT_S = 10.0


def needs_undoing(error: BaseException, operation: Operation | None) -> bool:
    # A coroutine that is being collected may await nothing more.
    if isinstance(error, GeneratorExit):
        return False
    # A refusal made nothing, and an API that is out of reach cannot be asked to undo.
    refused = isinstance(error, ApiError) and error.code != "internal"
    return operation is not None or not (refused or isinstance(error, ConnectionFailedError))


async def undo_create(session: Session, create: Call, operation: Operation | None) -> None:
    # The caller is about to get the error that led here, which matters more than one from here.
    with suppress(SandlotError):
        # With the answer lost, the same idempotency key is the only way to learn the id.
        operation = operation or await session.fetch(create, Operation, brief=True)
        path = path_of(SANDBOXES, operation.sandbox_id)
        await session.send(Call("DELETE", path, wait_s=UNDO_WAIT_S), brief=True)

"""E2B's calls answer once they are done, so each waits for its operation."""

from collections.abc import Awaitable, Callable
from functools import partial

from sandlot_api import operations, plans
from sandlot_api.caller import Caller
from sandlot_api.e2b.errors import E2bError
from sandlot_api.operations import Intent
from sandlot_shared import wire
from sandlot_shared.errors import Cause
from sandlot_shared.events import Options

_STATUSES: dict[str, int] = {
    Cause.NO_CAPACITY: 429,
    Cause.CANCELED: 404,
    Cause.TIMED_OUT: 504,
    Cause.STORE_UNREACHABLE: 503,
}
_PLAIN = Options()


def error_of(code: str, message: str) -> E2bError:
    return E2bError(_STATUSES.get(code, 500), f"{message} ({code})")


def succeeded(operation: wire.Operation) -> wire.Operation:
    if operation.error:
        raise error_of(operation.error.code, operation.error.message)
    if operation.finished_at is None:
        raise E2bError(504, f"the operation {operation.id} has not ended yet")
    return operation


async def carry_out(caller: Caller, plan: Callable[[], Awaitable[Intent]]) -> wire.Operation:
    return succeeded(await operations.submit(caller, await plan(), wire.MAX_WAIT_S))


async def request(
    caller: Caller, sandbox_id: str, kind: wire.OperationKind, options: Options = _PLAIN
) -> wire.Operation:
    return await carry_out(caller, partial(plans.request, caller, sandbox_id, kind, options))

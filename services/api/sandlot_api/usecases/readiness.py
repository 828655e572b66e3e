"""Asks whether this region's scheduler can work."""

import nats.errors

from sandlot_api.http.caller import Backend
from sandlot_shared.domain.errors import Code, RequestError

_TIMEOUT_S = 2


async def require_scheduler(backend: Backend) -> None:
    try:
        answer = await backend.bus.client.request(backend.bus.subjects.ping, timeout=_TIMEOUT_S)
    except nats.errors.Error:
        raise RequestError(Code.UNAVAILABLE, "no scheduler is answering on the bus") from None
    if answer.data:
        raise RequestError(Code.UNAVAILABLE, f"the scheduler cannot work: {answer.data.decode()}")

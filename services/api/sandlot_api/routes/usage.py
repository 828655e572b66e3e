"""What the tenant has used, in all and in parts."""

from datetime import UTC, datetime
from typing import Annotated

from litestar import get
from litestar.params import Parameter

from sandlot_api.http import cursors, inputs
from sandlot_api.http.caller import HttpRequest, caller_of
from sandlot_api.http.inputs import Limit
from sandlot_api.http.scopes import READ
from sandlot_api.routes.events import Moment
from sandlot_shared.protocol import wire
from sandlot_shared.store.log.usage import parts_of, period_of, usage_of

By = Annotated[str | None, Parameter(description="`sandbox`, or `metadata.` and a key.")]

_MAX_KEY_LENGTH = 128


@get("/usage", opt=READ)
async def get_usage(
    request: HttpRequest,
    since: Moment = None,
    until: Moment = None,
    by: By = None,
    cursor: str | None = None,
    limit: Limit = 100,
) -> wire.Usage:
    """The tenant's, in this region. By default from the start of the month, in UTC, until now.

    With `by`, it also has a page of `parts`. Their cursor keeps the first page's period.
    """
    caller, after = caller_of(request), ""
    store, metadata_key = caller.store, _metadata_key(by)
    if cursor:
        if by is None:
            raise inputs.invalid("cursor", "goes only with by")
        since, until, after = cursors.usage_place(store.region, cursor)
    period = period_of(since, until, datetime.now(UTC))
    # A report can hold a database connection for long, so only a few run at once.
    async with caller.backend.usage_turns[caller.tenant_id], caller.backend.usage_reports:
        total = await usage_of(store, caller.tenant_id, *period)
        if by is None:
            return total
        parts = await parts_of(
            store, caller.tenant_id, total, metadata_key, after=after, limit=limit + 1
        )
    page = cursors.page(
        store.region, parts, limit, lambda last: (*period, last.place), lambda each: each.usage
    )
    total.parts, total.next_cursor = page.items, page.next_cursor
    return total


def _metadata_key(by: str | None) -> str | None:
    if by is None or by == "sandbox":
        return None
    kind, _, key = by.partition(".")
    if kind != "metadata" or not 0 < len(key) <= _MAX_KEY_LENGTH:
        why = f"write sandbox, or metadata.KEY with a key of up to {_MAX_KEY_LENGTH} characters"
        raise inputs.invalid("by", why)
    return key


ROUTES = [get_usage]

"""What the tenant has used, in all and in parts."""

from datetime import UTC, datetime
from typing import Annotated

from litestar import get
from litestar.params import Parameter

from sandlot_api.http import cursors, inputs
from sandlot_api.http.caller import HttpRequest, caller_of
from sandlot_api.http.inputs import Limit
from sandlot_api.http.scopes import READ
from sandlot_api.regions import usage
from sandlot_api.routes.events import Moment
from sandlot_shared.protocol import wire
from sandlot_shared.store.log.usage import period_of

By = Annotated[str | None, Parameter(description="`sandbox`, or `metadata.` and a key.")]
Regions = Annotated[
    str, Parameter(max_length=1024, description="`all`, or names with commas between.")
]

_MAX_KEY_LENGTH = 128


@get("/usage", opt=READ)
async def get_usage(
    request: HttpRequest,
    since: Moment = None,
    until: Moment = None,
    by: By = None,
    regions: Regions = "all",
    cursor: str | None = None,
    limit: Limit = 100,
) -> wire.Usage:
    """The tenant's, in all its regions. By default from the month's start, in UTC, until now.

    With `by`, it also has a page of `parts`. Their cursor keeps the first page's period.
    """
    caller, after = caller_of(request), ""
    store, metadata_key = caller.store, _metadata_key(by)
    if cursor:
        if by is None:
            raise inputs.invalid("cursor", "goes only with by")
        since, until, after = cursors.usage_place(store.region, cursor)
    period = period_of(since, until, datetime.now(UTC))
    query = usage.Query(caller.tenant_id, *period, limit + 1 if by else 0, metadata_key, after)
    counted = await usage.regions_for(caller.backend, caller.tenant_id, regions)
    total, parts = await usage.add_up(caller.backend, query, counted)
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

"""Which region owns an id now, as far as this region knows."""

from sandlot_api.http.caller import Backend
from sandlot_shared.runtime.ids import Kind, region_of


async def owner_of(backend: Backend, an_id: str) -> str | None:
    """The region to ask, which may send the call on. None if the text is not a resource's id."""
    return region_of(an_id, Kind.SANDBOX, Kind.OPERATION, Kind.SNAPSHOT, Kind.TEMPLATE)

"""API keys."""

from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta, Struct

from sandlot_shared.protocol.wire.base import Request

# From the weakest to the strongest. Each includes those before it.
KeyScope = Literal["read", "use", "manage"]
MAX_KEY_SECONDS = 10 * 365 * 24 * 3600


class CreateKey(Request, kw_only=True):
    label: Annotated[str, Meta(max_length=128)] = ""
    scopes: Annotated[tuple[KeyScope, ...], Meta(min_length=1, max_length=3)] = ("use",)
    expires_in_s: Annotated[
        Annotated[float, Meta(gt=0, le=MAX_KEY_SECONDS)] | None,
        Meta(description="Left out, it expires when the calling key does, if ever."),
    ] = None


class KeyInfo(Struct, kw_only=True):
    id: str
    label: str
    scopes: list[str]
    state: Annotated[str, Meta(description="`active`, `expired` or `revoked`.")]
    created_at: datetime
    created_by: Annotated[str | None, Meta(description="A key's id, or null for an operator.")]
    expires_at: datetime | None
    last_used_at: Annotated[datetime | None, Meta(description="To within about a minute.")]
    revoked_at: datetime | None


class Identity(Struct, kw_only=True):
    """Whose the calling key is, and what it may do."""

    tenant: Annotated[str, Meta(description="The tenant's name.")]
    region: Annotated[str, Meta(description="The region that has answered.")]
    key_id: str
    label: str
    scopes: list[str]


class NewKey(KeyInfo, kw_only=True):
    key: Annotated[str, Meta(description="It cannot be shown again.")]

    def __repr__(self) -> str:
        return f"NewKey(id={self.id!r}, label={self.label!r}, scopes={self.scopes!r})"

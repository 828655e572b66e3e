"""Events, webhooks and usage."""

from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from sandlot_shared.protocol.wire.base import Metadata, Name, Request


class CloudEvent(Struct, kw_only=True):
    specversion: Literal["1.0"] = "1.0"
    id: str
    source: str
    type: str
    subject: str
    time: datetime
    datacontenttype: str = "application/json"
    dataschema: str
    data: dict[str, Any]
    cursor: str
    operationid: str | None = None
    targetid: Annotated[
        str, Meta(description="The sandbox, snapshot or template whose history holds it.")
    ] = ""
    actor: Annotated[str | None, Meta(description="The key whose call caused it, by id.")] = None


class Cursor(Struct):
    cursor: str


class PutWebhook(Request, kw_only=True):
    url: Annotated[str, Meta(max_length=2048)]
    types: Annotated[
        list[str], Meta(max_length=64, description="`command.*` means all of them.")
    ] = []
    sandbox_id: Name | None = None
    actor: Annotated[str, Meta(min_length=1, max_length=64, description="A key's id.")] | None = (
        None
    )
    metadata: Metadata = {}
    secret: Annotated[
        str | None, Meta(description="`whsec_` and base64. Left out, it stays or is made.")
    ] = None


class ReplayWebhook(Request):
    cursor: Annotated[str | None, Meta(description="Left out, from the first event.")] = None


class WebhookInfo(Struct, kw_only=True):
    name: str
    url: str
    types: list[str]
    sandbox_id: str | None
    actor: str | None = None
    metadata: dict[str, str]
    state: Annotated[str, Meta(description="`active`, `failing` or `disabled`.")]
    cursor: Annotated[str, Meta(description="All up to here is delivered.")]
    created_at: datetime
    key_id: Annotated[str | None, Meta(description="It set the webhook, which ends with it.")] = (
        None
    )
    secret: Annotated[str | None, Meta(description="Only in the answer to a PUT.")] = None


class Delivery(Struct, kw_only=True):
    """One attempt. Without `event_id`, it tells of events that expired undelivered."""

    event_id: str | None
    type: str | None
    at: datetime
    attempt: int
    status: int | None
    error: str | None
    duration_ms: float


class UsageFigures(Struct, kw_only=True):
    sandboxes: Annotated[int, Meta(description="How many held a worker or storage.")] = 0
    cpu_seconds: Annotated[float, Meta(description="Used, as the hosts measured it.")] = 0
    vcpu_seconds: Annotated[float, Meta(description="CPUs, times the time not paused.")] = 0
    memory_gib_seconds: float = 0
    storage_gib_seconds: float = 0


class UsagePart(UsageFigures, kw_only=True):
    key: Annotated[
        str | None,
        Meta(description="An id, or the metadata's value. Null for all that lacks that key."),
    ]


class Usage(UsageFigures, kw_only=True):
    since: datetime
    until: datetime
    cpu_seconds_are_whole: Annotated[
        bool, Meta(description="False if samples may have expired before they were added up.")
    ] = True
    parts: Annotated[list[UsagePart], Meta(description="One page of them, with `by`.")] = []
    next_cursor: str | None = None
    unreachable_regions: Annotated[
        list[str], Meta(description="They did not answer, so the figures lack theirs.")
    ] = []

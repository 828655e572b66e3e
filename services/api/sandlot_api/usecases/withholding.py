"""Takes command lines and output out of what a key with only the scope `read` is shown.

A recipe holds a build's commands. A failure's message can quote a step, the end of a build's log or
the guest's console.
"""

from typing import Any

from msgspec.structs import replace

from sandlot_shared.domain.errors import Cause
from sandlot_shared.protocol import wire

WITHHELD = "(needs a key with the scope use)"

# The scheduler writes the messages of these causes, from nothing that is inside a VM.
_PLAIN_CAUSES = frozenset(
    (
        Cause.NO_CAPACITY,
        Cause.QUOTA_EXCEEDED,
        Cause.CANCELED,
        Cause.NOT_IDLE,
        Cause.WORKER_LOST,
        Cause.REGION_LOST,
        Cause.REGION_UNREACHABLE,
    )
)
_COMMAND_FIELDS = ("recipe", "start", "ready")


def message(cause: str | None, text: str) -> str:
    return text if cause in _PLAIN_CAUSES else WITHHELD


def event(whole: wire.CloudEvent) -> wire.CloudEvent:
    is_output = whole.type == "build.output"
    return replace(whole, data={"text": f"{WITHHELD}\n"} if is_output else _data(whole.data))


def operation(whole: wire.Operation) -> wire.Operation:
    if error := whole.error:
        error = replace(error, message=message(error.code, error.message))
    return replace(whole, error=error, result=_data(whole.result))


def sandbox(whole: wire.SandboxInfo) -> wire.SandboxInfo:
    return replace(whole, message=whole.message and message(whole.cause, whole.message))


def _data(value: Any) -> Any:
    """Goes by the names of fields, at any depth, because older events nest them differently."""
    if isinstance(value, list):
        return [_data(each) for each in value]
    if not isinstance(value, dict):
        return value
    shown: dict[str, Any] = {}
    for name, each in value.items():
        if name in _COMMAND_FIELDS:
            shown[name] = None
        elif name == "message":
            shown[name] = message(value.get("cause") or value.get("code"), each)
        else:
            # The names in these are the tenant's own, and not fields.
            shown[name] = each if name in ("metadata", "tagged_at") else _data(each)
    return shown

"""operation, with its ls, get, wait and cancel."""

import re
from contextlib import suppress
from typing import Annotated

from cyclopts import App, Parameter

from sandlot import (
    Client,
    InvalidRequestError,
    NotFoundError,
    Operation,
    OperationFailedError,
    Sandbox,
)
from sandlot_cli.commands.batch import for_each_reference, print_operations
from sandlot_cli.commands.options import Json, Limit, Quiet, flag, repeated
from sandlot_cli.errors import CliError
from sandlot_cli.output import age, print_fields, print_json, print_listing
from sandlot_shared.protocol.wire import OperationKind, OperationState

OperationId = Annotated[str, Parameter(help="An operation's id.")]
Target = Annotated[
    str | None, Parameter(help="Only those of this sandbox, snapshot, template or volume.")
]
_COLUMNS = ("ID", "KIND", "STATE", "TARGET", "CREATED")
_TARGET_ID = re.compile(r"(sb|sn|tp|vl)[a-z2-7]{16}[a-z0-9]+")

app = App(name="operation", help="List, show, wait for or cancel operations.")


@app.command
def ls(
    *,
    kind: Annotated[tuple[OperationKind, ...], repeated("Only this kind.", "KIND")] = (),
    state: Annotated[tuple[OperationState, ...], repeated("Only this state.", "STATE")] = (),
    target: Target = None,
    quiet: Quiet = False,
    limit: Limit = 100,
    json: Json = False,
) -> None:
    """List operations, newest first."""
    target_id = None if target is None else find_target(target)
    found = Client.default().operations(kind=kind, state=state, target_id=target_id, limit=limit)
    print_listing(found, _COLUMNS, _row, quiet=quiet, json=json)


@app.default
@app.command
def get(
    id: OperationId,
    /,
    *,
    wait: Annotated[bool, flag("Wait for its end, and fail unless it succeeded.")] = False,
    json: Json = False,
) -> None:
    """Show an operation."""
    found = Client.default().operation(id, wait_s=float("inf") if wait else 0)
    (print_json if json else print_fields)(found)
    if wait and found.state != "succeeded":
        raise OperationFailedError(found)


@app.command
def wait(id: OperationId, /, *, json: Json = False) -> None:
    """Wait for an operation to end and show it. Fails unless it succeeded."""
    get(id, wait=True, json=json)


@app.command
def cancel(*id: OperationId, json: Json = False) -> int:
    """Cancel queued operations or running builds. Canceling a create deletes its sandbox."""
    if not id:
        raise CliError("name at least one operation")
    canceled = for_each_reference(id, Client.default().cancel)
    return int(print_operations(canceled, wait=True, json=json) < len(id))


def find_target(reference: str) -> str:
    """The id of the one sandbox, snapshot, template or volume that has this id or name."""
    if _TARGET_ID.fullmatch(reference):
        return reference
    client, found = Client.default(), {}
    with suppress(NotFoundError):
        found["sandbox"] = Sandbox.get(reference).id
    with suppress(NotFoundError):
        found["snapshot"] = client.snapshot(reference).id
    with suppress(NotFoundError):
        found["volume"] = client.volumes.get(reference).id
    try:
        found["template"] = client.templates.get(reference).id
    except InvalidRequestError:
        pass  # Not every name of a sandbox is valid for a template.
    except NotFoundError:
        # A template is not listed until a build has succeeded, but its builds are.
        for build in client.operations(template=reference, limit=1):
            found["template"] = build.target_id
    if not found:
        raise CliError(f"there is no sandbox, snapshot, template or volume {reference}")
    if len(found) > 1:
        matches = " and ".join(f"the {kind} {each}" for kind, each in found.items())
        raise CliError(f"{reference} is the name of {matches}; give the id")
    return found.popitem()[1]


def _row(operation: Operation) -> tuple[str, ...]:
    state: str = operation.state
    if state == "failed" and operation.error:
        state += f" ({operation.error.code})"
    return operation.id, operation.kind, state, operation.target_id, age(operation.created_at)

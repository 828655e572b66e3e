"""ls, inspect and usage."""

from typing import Annotated

from cyclopts import Parameter

from sandlot import Client, Sandbox, SandboxInfo
from sandlot_cli.commands.batch import for_each
from sandlot_cli.commands.options import (
    Json,
    Limit,
    MetadataFilter,
    Quiet,
    Reference,
    Regions,
    Since,
    Until,
    flag,
    parse_metadata,
    repeated,
)
from sandlot_cli.output import age, describe, print_fields, print_json, print_listing, print_table
from sandlot_shared.protocol.wire import SandboxState

USAGE_FIGURES = ("cpu_seconds", "vcpu_seconds", "memory_gib_seconds", "storage_gib_seconds")
UsageRegions = Annotated[str, Parameter(help="Those to add up: all, or as in eu,us.")]
_COLUMNS = ("ID", "NAME", "STATE", "TEMPLATE", "CPUS", "MEMORY", "CREATED", "METADATA")


def ls(
    *,
    all: Annotated[bool, flag("Include deleted sandboxes.", short="-a")] = False,
    quiet: Quiet = False,
    state: Annotated[tuple[SandboxState, ...], repeated("Only this state.", "STATE")] = (),
    name: Annotated[str | None, Parameter(help="Only this name.")] = None,
    search: Annotated[
        tuple[str, ...], repeated("Only with this in its name, template or metadata.", "TEXT")
    ] = (),
    metadata: MetadataFilter = (),
    regions: Regions = None,
    limit: Limit = None,
    json: Json = False,
) -> None:
    found = Sandbox.list(
        state=state,
        name=name,
        search=search,
        metadata=parse_metadata(metadata),
        include_deleted=all or "deleted" in state,
        regions=regions,
        limit=limit,
    )
    if regions or len({each.region for each in found}) > 1:
        # The end of an id says only where its sandbox was made.
        heading = (*_COLUMNS[:-1], "REGION", _COLUMNS[-1])
        print_listing(found, heading, lambda each: _row(each, each.region), quiet=quiet, json=json)
    else:
        print_listing(found, _COLUMNS, _row, quiet=quiet, json=json)


def inspect(
    *sandbox: Reference,
    as_of: Annotated[
        str | None, Parameter(help="As it was after the event of this id or cursor.")
    ] = None,
    json: Json = False,
) -> int:
    found = [info for _, info in for_each(sandbox, lambda box: box.info(as_of=as_of))]
    if not json:
        for index, info in enumerate(found):
            if index:
                print()
            print_fields(info)
    elif len(sandbox) > 1:
        print_json(found)
    elif found:
        print_json(found[0])
    return int(len(found) < len(sandbox))


def usage(
    *,
    since: Since = None,
    until: Until = None,
    by: Annotated[str | None, Parameter(help="Split it: sandbox, or metadata.KEY.")] = None,
    regions: UsageRegions = "all",
    json: Json = False,
) -> None:
    used = Client.default().usage(since, until, by=by, regions=regions)
    if json or by is None:
        (print_json if json else print_fields)(used)
        return
    named = [("(none)" if each.key is None else each.key, each) for each in used.parts]
    rows = [
        (name, str(each.sandboxes), *(f"{getattr(each, field):.1f}" for field in USAGE_FIGURES))
        for name, each in (*named, ("(total)", used))
    ]
    print_table([(by.upper(), "SANDBOXES", *map(str.upper, USAGE_FIGURES)), *rows])


def _row(info: SandboxInfo, *more: str) -> tuple[str, ...]:
    return (
        info.id,
        info.name or "-",
        f"{info.state} ({info.cause})" if info.cause else info.state,
        info.template,
        str(info.cpus),
        f"{info.memory_mib} MiB",
        age(info.created_at),
        *more,
        describe(info.metadata),
    )

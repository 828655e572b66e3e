"""The commands that concern tenants' histories."""

import os
from pathlib import Path
from typing import Annotated

from sandlot_cli.admin.access import DataDir, Json, control_settings, with_store
from sandlot_cli.admin.client import AdminClient, segment, with_api
from sandlot_cli.commands.events import EventPrinter
from sandlot_cli.commands.options import (
    Actor,
    EventTypes,
    MetadataFilter,
    Since,
    Until,
    flag,
    parse_metadata,
)
from sandlot_cli.commands.show import USAGE_FIGURES, UsageRegions
from sandlot_cli.errors import CliError
from sandlot_cli.output import show, warn
from sandlot_cli.stack.state.data_folder import DataFolder
from sandlot_cli.stack.state.discovery import data_dir_in_use
from sandlot_shared.bus import accounts, subjects
from sandlot_shared.protocol import wire
from sandlot_shared.protocol.subscriptions import Filter
from sandlot_shared.store import Store
from sandlot_shared.store.config import revocations, tenants
from sandlot_shared.store.projections import writes


def usage(
    *,
    since: Since = None,
    until: Until = None,
    regions: UsageRegions = "all",
    data_dir: DataDir = None,
    json: Json = False,
) -> None:
    """Show what each tenant has used, from the events alone."""

    async def add_up(api: AdminClient) -> dict[str, wire.Usage]:
        found, period = {}, {"since": since, "until": until}
        for name in sorted(each.name for each in await api.all("/tenants", wire.TenantInfo)):
            path = f"/tenants/{segment(name)}/usage"
            found[name] = used = await api.call("GET", path, wire.Usage, regions=regions, **period)
            # Every tenant's figures are for the period that the first answer names.
            period = {"since": used.since.isoformat(), "until": used.until.isoformat()}
        return found

    found = with_api(data_dir, add_up)
    rows = [
        (name, str(used.sandboxes), *(f"{getattr(used, field):.1f}" for field in USAGE_FIGURES))
        for name, used in found.items()
    ]
    if cut := [name for name, used in found.items() if not used.cpu_seconds_are_whole]:
        warn(f"CPU samples of this period may have expired for {', '.join(cut)}")
    if silent := {region for used in found.values() for region in used.unreachable_regions}:
        warn(f"the figures lack those of {', '.join(sorted(silent))}, which did not answer")
    show(found, json, ("TENANT", "SANDBOXES", *map(str.upper, USAGE_FIGURES)), rows)


def events(
    *,
    follow: Annotated[bool, flag("Go on with live events.", short="-f")] = False,
    type: EventTypes = (),
    actor: str | None = None,
    cursor: str | None = None,
    data_dir: DataDir = None,
    json: Json = False,
) -> None:
    """Show the history of tenants, quotas, keys, workers and host lists, oldest first.

    Parameters
    ----------
    actor
        Only what the operator's key of this id did.
    cursor
        Start after the event with this cursor.
    """

    async def show_all(api: AdminClient) -> None:
        printer = EventPrinter(json)
        read = api.follow if follow else api.pages
        async for event in read("/events", wire.CloudEvent, type=type, actor=actor, cursor=cursor):
            printer.print(event)

    with_api(data_dir, show_all)


def stream(
    name: str,
    /,
    *,
    type: EventTypes = (),
    actor: Actor = None,
    metadata: MetadataFilter = (),
    days: int = 365,
    off: bool = False,
    data_dir: DataDir = None,
) -> None:
    """Give a tenant a JetStream stream of its events, and print NATS credentials that read it.

    Parameters
    ----------
    days
        How long the credentials last.
    off
        Delete the stream.
    """
    if days < 1:
        raise CliError("--days must be 1 or more")
    settings, labels = control_settings(data_dir), parse_metadata(metadata)
    seed = None if off else _tenants_seed(data_dir)

    async def change(store: Store) -> tuple[str, str]:
        tenant_id = await tenants.find_tenant(store, name)
        wanted = None if off else Filter(types=type, actor=actor, metadata=labels).checked()
        token = await tenants.set_stream(store, tenant_id, wanted)
        return await revocations.reader_of(store, tenant_id), token

    (reader, token), names = with_store(data_dir, change), subjects.Subjects(settings.region)
    if seed:
        allowed = subjects.tenant_permissions(settings.region, reader)
        print(
            accounts.issue_credentials(seed, reader, allowed, days * 24 * 3600, settings.region),
            end="",
        )
        warn(
            f"server {settings.nats_url}, stream {names.tenant_stream(reader)}, "
            f"subjects {names.tenant_events(token)}, inbox prefix {names.inbox(reader)}"
        )


def revoke_stream(name: str, /, *, data_dir: DataDir = None) -> None:
    """Revoke all NATS credentials of a tenant. `tenant stream` then prints new ones."""
    with_api(data_dir, lambda api: api.send("POST", f"/tenants/{segment(name)}/stream/revoke"))


def rebuild_projections(*, data_dir: DataDir = None) -> None:
    """Rebuild every table that derives from the events. Changes wait meanwhile."""
    print(f"Rebuilt {with_store(data_dir, writes.rebuild)} sandboxes, snapshots and templates.")


def _tenants_seed(data_dir: Path | None) -> str:
    variable = "SANDLOT_NATS_ACCOUNT_SEED_FILE"
    path = os.environ.get(variable) or DataFolder(data_dir_in_use(data_dir)).account_seed
    try:
        return accounts.tenants_seed(Path(path).read_text(errors="replace"))
    except (OSError, accounts.InvalidSeedError) as error:
        raise CliError(f"set {variable} to the seed of NATS's account ({error})") from None

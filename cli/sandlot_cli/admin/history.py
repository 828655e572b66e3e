"""The commands that concern tenants' histories."""

import os
from datetime import UTC, datetime
from pathlib import Path

from sandlot_cli.admin.access import DataDir, Json, with_store
from sandlot_cli.commands.options import EventTypes, MetadataFilter, Since, Until, parse_metadata
from sandlot_cli.errors import CliError
from sandlot_cli.output import show, warn
from sandlot_cli.stack.control import control_settings
from sandlot_cli.stack.data_folder import DataFolder
from sandlot_cli.stack.discovery import data_dir_in_use
from sandlot_shared import wire
from sandlot_shared.bus import accounts, subjects
from sandlot_shared.store import Store, projections, replay, tenants
from sandlot_shared.subscriptions import Filter

_FIGURES = ("cpu_seconds", "vcpu_seconds", "memory_gib_seconds", "storage_gib_seconds")


def usage(
    *, since: Since = None, until: Until = None, data_dir: DataDir = None, json: Json = False
) -> None:
    """Show what each tenant has used in this region, from the events alone."""

    async def add_up(store: Store) -> dict[str, wire.Usage]:
        period = replay.period(since, until, datetime.now(UTC))
        return {
            e.name: await replay.usage(store, e.id, *period)
            for e in await tenants.list_tenants(store)
        }

    found = with_store(data_dir, add_up)
    rows = [
        (name, str(used.sandboxes), *(f"{getattr(used, field):.1f}" for field in _FIGURES))
        for name, used in found.items()
    ]
    if cut := [name for name, used in found.items() if not used.cpu_seconds_are_whole]:
        warn(f"CPU samples of this period may have expired for {', '.join(cut)}")
    show(found, json, ("TENANT", "SANDBOXES", *map(str.upper, _FIGURES)), rows)


def stream(
    name: str,
    /,
    *,
    type: EventTypes = (),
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
        wanted = None if off else Filter(types=type, metadata=labels).checked()
        return tenant_id, await tenants.set_stream(store, tenant_id, wanted)

    (tenant_id, token), names = with_store(data_dir, change), subjects.Subjects(settings.region)
    if seed:
        allowed = subjects.tenant_permissions(settings.region, tenant_id)
        print(accounts.issue_credentials(seed, name, allowed, days * 24 * 3600), end="")
        warn(
            f"server {settings.nats_url}, stream {names.tenant_stream(tenant_id)}, "
            f"subjects {names.tenant_events(token)}, inbox prefix {names.inbox(tenant_id)}"
        )


def rebuild_projections(*, data_dir: DataDir = None) -> None:
    """Rebuild sandboxes, operations and capacity from the events. Changes wait meanwhile."""
    print(f"Rebuilt {with_store(data_dir, projections.rebuild)} sandboxes from their events.")


def _tenants_seed(data_dir: Path | None) -> str:
    variable = "SANDLOT_NATS_ACCOUNT_SEED_FILE"
    path = os.environ.get(variable) or DataFolder(data_dir_in_use(data_dir)).account_seed
    try:
        return accounts.tenants_seed(Path(path).read_text(errors="replace"))
    except (OSError, accounts.InvalidSeedError) as error:
        raise CliError(f"set {variable} to the seed of NATS's account ({error})") from None

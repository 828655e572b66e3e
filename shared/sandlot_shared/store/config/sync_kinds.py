"""How each kind of entry in the sync log reads and writes its value, which is a row as JSON.

Each statement sees the relation `entry`, with `tenant_id` and `name`. A write's also has `value`.
"""

from collections.abc import Callable
from typing import NamedTuple

from sandlot_shared.store.config import secrets, webhooks
from sandlot_shared.store.config.sync_log import EntryKind


class Rows(NamedTuple):
    read: str
    write: str
    delete: str | None = None
    sealing_context: Callable[[str, str], str] | None = None
    """For a row with the column `sealed`, which each region encrypts under its own key."""


def _table(table: str, columns: str, *, tenant: str = "tenant_id", name: str = "name") -> Rows:
    """For whole rows. `tenant` and `name` are the columns that the entry names, if any."""
    key = {column: of for column, of in ((tenant, "tenant_id"), (name, "name")) if column}
    is_named = " AND ".join(f"{table}.{column} = entry.{of}" for column, of in key.items())
    columns = ", ".join([*key, columns])
    given = f"SELECT given.{columns.replace(', ', ', given.')} FROM entry, "
    given += f"jsonb_populate_record(NULL::{table}, value) AS given"
    return Rows(
        read=f"SELECT {columns} FROM {table} WHERE {is_named}",
        write=f"""
            INSERT INTO {table} ({columns}) {given}
            ON CONFLICT ({", ".join(key)}) DO UPDATE SET ({columns}) = ({given})
        """,
        delete=f"DELETE FROM {table} USING entry WHERE {is_named}",
    )


def _of_tenant(column: str) -> Rows:
    return Rows(
        read=f"SELECT {column} FROM tenants WHERE id = entry.tenant_id",
        write=f"""
            UPDATE tenants SET {column} = (jsonb_populate_record(NULL::tenants, value)).{column}
            FROM entry WHERE id = tenant_id
        """,
    )


_KEY_COLUMNS = "tenant_id, hash, label, scopes, created_at, created_by, expires_at"

ROWS: dict[EntryKind, Rows] = {
    "confinement": _of_tenant("regions"),
    "ceiling": _of_tenant("ceiling"),
    "defaults": _of_tenant("defaults"),
    "key": _table("api_keys", _KEY_COLUMNS, tenant="", name="id"),
    "revocation": _table("key_revocations", "revoked_at, spared", name="key_id"),
    "key_use": Rows(
        read="SELECT last_used_at FROM api_keys WHERE id = entry.name",
        write="""
            UPDATE api_keys
            SET last_used_at = greatest(last_used_at, (value->>'last_used_at')::timestamptz)
            FROM entry WHERE id = name
        """,
    ),
    "secret": _table("secrets", "sealed, version, metadata, created_at, updated_at")._replace(
        sealing_context=secrets.sealing_context
    ),
    "webhook": _table("webhooks", webhooks.SHARED_COLUMNS)._replace(
        write=webhooks.WRITE_SHARED, sealing_context=webhooks.sealing_context
    ),
    "host_list": _table("host_lists", "entries", tenant=""),
    "version": _table("foreign_versions", "template, id, description")._replace(
        read="""
            SELECT tenant_id, entry.name, template, id, description FROM template_versions
            WHERE tenant_id = entry.tenant_id AND template = split_part(entry.name, ':', 1)
                AND id = split_part(entry.name, ':', 2)
        """
    ),
    "tag": _table("shared_tags", "template, version_id, tag, rank"),
}

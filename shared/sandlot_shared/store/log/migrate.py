"""Applies the numbered SQL files, each once."""

import hashlib
from importlib import resources
from typing import TYPE_CHECKING

from sandlot_shared.runtime.settings import SettingsError

if TYPE_CHECKING:
    from sandlot_shared.store.pool import Connection


# These change how the log folds, and leave the projections to a rebuild.
_NEED_REBUILD = {"0018_resource_streams.sql", "0020_actors.sql"}
# A migration of a long history outlasts the timeout of an ordinary query.
_TIMEOUT_S = 24 * 3600


async def migrate(connection: "Connection") -> bool:
    """Returns whether the projections must be rebuilt before the caller's transaction commits."""
    folder = resources.files("sandlot_shared.store.log") / "migrations"
    scripts = {
        file.name: file.read_text() for file in folder.iterdir() if file.name.endswith(".sql")
    }
    # Every service migrates as it starts, and they start together.
    lock = "SELECT pg_advisory_xact_lock(hashtext('sandlot.migrate'))"
    await connection.execute(lock, timeout=_TIMEOUT_S)
    await connection.execute(
        "CREATE TABLE IF NOT EXISTS migrations (name text PRIMARY KEY, sha256 text NOT NULL)"
    )
    rows = await connection.fetch("SELECT name, sha256 FROM migrations")
    applied = {row["name"]: row["sha256"] for row in rows}
    if unknown := sorted(applied.keys() - scripts.keys()):
        raise SettingsError(f"a newer Sandlot has migrated this database ({unknown[-1]})")
    for name, script in sorted(scripts.items()):
        checksum = hashlib.sha256(script.encode()).hexdigest()
        if name not in applied:
            await connection.execute(script, timeout=_TIMEOUT_S)
            await connection.execute("INSERT INTO migrations VALUES ($1, $2)", name, checksum)
        elif applied[name] != checksum:
            raise SettingsError(f"the migration {name} differs from the one that was applied")
    return bool(_NEED_REBUILD - applied.keys())

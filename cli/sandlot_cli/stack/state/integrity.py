"""Refuses a data folder that has lost a part, which a start would otherwise recreate empty."""

import shlex

from sandlot_cli.errors import CliError
from sandlot_cli.stack.configuration import Configuration
from sandlot_cli.stack.state.data_folder import DataFolder


def require_intact(folder: DataFolder, configuration: Configuration) -> None:
    """Looks only for missing parts. The services refuse a part that is from another stack."""
    external = configuration.external
    # Both files are written only after a database has answered, so without them the stack is new.
    if not (folder.api_key.exists() or folder.worker_identity.exists()):
        return
    if not (external.database_url or (folder.postgres / "PG_VERSION").exists()):
        raise CliError(
            f"{folder.postgres} is missing or empty, and it was this stack's database. Put it "
            "back, or set SANDLOT_DATABASE_URL if the stack ran with that. To start afresh "
            "instead, run `sandlot down --purge`"
        )
    has_key = external.encryption_key_file or folder.encryption_key.exists()
    if not (has_key or configuration.discards_secrets):
        raise CliError(
            f"{folder.encryption_key} is missing, and the database is encrypted with it. Put it "
            "back, or name it in SANDLOT_ENCRYPTION_KEY_FILE. If it is lost for good, `sandlot up "
            "--discard-secrets` goes on without sandboxes' variables, secrets and webhooks, and "
            "without stored snapshots, templates and suspended sandboxes"
        )
    marker = folder.marker()
    # An empty store may be a mount point whose disk is not mounted.
    is_emptied = marker and marker.has_stored and not folder.holds_snapshots()
    is_lost = is_emptied or not folder.snapshots.exists()
    if is_lost and "SANDLOT_STORE_URL" not in configuration.environ:
        raise CliError(
            f"{folder.snapshots} is missing or empty, so it is not the store with this stack's "
            "snapshots and suspended sandboxes. Put that back, or name it in SANDLOT_STORE_URL. "
            f"To go on without it, run `mkdir -p {shlex.quote(str(folder.snapshots / 'new'))}`"
        )

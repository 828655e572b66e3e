"""A region's keys and credentials, as a mapping from file name to content."""

import re
from collections.abc import Mapping

import msgspec

from sandlot_cli.errors import CliError
from sandlot_shared.bus import accounts, subjects
from sandlot_shared.runtime import keys
from sandlot_shared.runtime.settings import WorkerId

KEY, SEED = "encryption.key", "account.seed"
NATS_FILES = ("trust.conf", "account.pub")


def region_files(region: str, existing: Mapping[str, str]) -> dict[str, str]:
    """Keeps an existing key and seed, and trust.conf unless the seed is new."""
    seed = existing.get(SEED) or accounts.new_account_seed()
    scheduler = subjects.scheduler_permissions(region)
    key = _checked_key(existing.get(KEY) or keys.new_key().hex())
    try:
        # Credentials are issued anew each time, since a release may change their permissions.
        return {
            KEY: key,
            "operator.key": keys.first_operator_key(bytes.fromhex(key), region),
            SEED: seed,
            "trust.conf": (SEED in existing and existing.get("trust.conf"))
            or accounts.server_trust(seed),
            "account.pub": accounts.account_key(seed),
            "api.creds": accounts.issue_credentials(seed, "api", subjects.api_permissions(region)),
            "scheduler.creds": accounts.issue_credentials(seed, "scheduler", scheduler),
            "tenants.creds": tenants_credentials(region, seed),
            "leaf.creds": accounts.issue_credentials(seed, "leaf", subjects.leaf_permissions()),
        }
    except accounts.InvalidSeedError as error:
        raise CliError(f"{SEED}: {error}") from None


def worker_files(region: str, worker_id: str, key: bytes, seed: str) -> dict[str, str]:
    """One worker's key and credentials, which give no access to any other worker's messages."""
    try:
        msgspec.convert(worker_id, WorkerId)
    except msgspec.ValidationError:
        raise CliError("a worker's id is 1 to 63 lower-case letters, digits and dashes") from None
    permissions = {
        "worker": subjects.worker_permissions(region, worker_id),
        "snapshotter": subjects.snapshotter_permissions(region, worker_id),
    }
    return {"worker.id": f"{worker_id}\n", "worker.key": keys.worker_key(key, worker_id).hex()} | {
        f"{name}.creds": accounts.issue_credentials(
            seed, f"{name}-{worker_id}", allowed, revocable_in=region
        )
        for name, allowed in permissions.items()
    }


def tenants_credentials(region: str, seed: str) -> str:
    """The scheduler's credentials in the NATS account that holds tenants' streams."""
    allowed = subjects.scheduler_permissions(region)
    return accounts.issue_credentials(accounts.tenants_seed(seed), "scheduler", allowed)


def _checked_key(text: str) -> str:
    """Stricter than `keys.read_key`, which lets spaces stand between the bytes."""
    if not re.fullmatch(f"[0-9a-fA-F]{{{2 * keys.KEY_BYTES}}}", text.strip()):
        raise CliError(f"{KEY} must hold {2 * keys.KEY_BYTES} hex digits")
    return text

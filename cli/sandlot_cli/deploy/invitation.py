"""The invitation: everything that a worker's host needs to join a region, as one line of text."""

import base64
import os
import stat
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from sandlot_cli.deploy import keyring
from sandlot_cli.errors import CliError
from sandlot_shared.bus import accounts
from sandlot_shared.runtime import keys
from sandlot_shared.runtime.settings import ControlSettings, SettingsError, WorkerId

_PREFIX = "sandlot-invitation-1."


class Invitation(msgspec.Struct, kw_only=True):
    region: str
    worker_id: WorkerId
    worker_key: bytes
    nats_url: str
    nats_ca: str | None
    credentials: dict[str, str]
    """The NATS credentials of the worker and of the snapshotter."""
    store_url: str
    peer_stores: str


def make_invitation(settings: ControlSettings, worker_id: str, environ: Mapping[str, str]) -> str:
    seed_file, store_url = (
        environ.get(f"SANDLOT_{name}") for name in ("NATS_ACCOUNT_SEED_FILE", "STORE_URL")
    )
    if not (seed_file and store_url):
        raise CliError(
            "set SANDLOT_NATS_ACCOUNT_SEED_FILE and SANDLOT_STORE_URL: a worker on another host "
            "needs a NATS server and a store that it can reach"
        )
    try:
        seed = Path(seed_file).read_text(errors="replace")
        key = keys.read_key(settings.encryption_key_file)
        files = keyring.worker_files(settings.region, worker_id, key, seed)
        invitation = Invitation(
            region=settings.region,
            worker_id=worker_id,
            worker_key=bytes.fromhex(files["worker.key"]),
            nats_url=settings.nats_url,
            nats_ca=Path(settings.nats_ca_file).read_text() if settings.nats_ca_file else None,
            credentials={name: files[f"{name}.creds"] for name in ("worker", "snapshotter")},
            store_url=store_url,
            peer_stores=environ.get("SANDLOT_PEER_STORES", ""),
        )
    except (accounts.InvalidSeedError, SettingsError) as error:
        raise CliError(str(error)) from None
    return _PREFIX + base64.urlsafe_b64encode(msgspec.json.encode(invitation)).decode()


def print_invitation(text: str) -> None:
    """Prints it, and makes a redirected output file private, since it holds a worker's keys."""
    with suppress(OSError):
        if stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode):
            os.fchmod(sys.stdout.fileno(), 0o600)
    print(text)


def read_invitation(content: bytes) -> Invitation:
    """Ignores the byte-order marks and line breaks that editors and mail add."""
    encoding = "utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    text = "".join(content.decode(encoding, errors="replace").split())
    try:
        if text.startswith(_PREFIX):
            return msgspec.json.decode(
                base64.urlsafe_b64decode(text[len(_PREFIX) :]), type=Invitation
            )
    except (ValueError, msgspec.DecodeError):
        pass
    raise CliError("this is not a whole invitation from this release's `sandlot admin invite`")

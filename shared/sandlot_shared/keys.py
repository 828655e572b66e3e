"""The region's encryption key, and the keys and tokens that derive from it."""

import hmac
import os
from pathlib import Path

import msgspec
from nacl.secret import Aead

from sandlot_shared.settings import SettingsError

KEY_BYTES = 32
_SEALED_FORMAT = b"\x01"


def new_key() -> bytes:
    return os.urandom(KEY_BYTES)


def write_key(path: str | Path, key: bytes) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    with open(descriptor, "w") as file:
        file.write(f"{key.hex()}\n")
        file.flush()
        os.fsync(descriptor)


def read_key(path: str | Path) -> bytes:
    try:
        key = bytes.fromhex(Path(path).read_text())
    except OSError as error:
        raise SettingsError(f"cannot read the key file {path}: {error.strerror}") from None
    except ValueError:
        key = b""
    if len(key) != KEY_BYTES:
        raise SettingsError(f"the key file {path} must hold {2 * KEY_BYTES} hex digits")
    return key


def derive(key: bytes, purpose: str) -> bytes:
    return hmac.digest(key, purpose.encode(), "sha256")


def worker_key(encryption_key: bytes, worker_id: str) -> bytes:
    """A worker holds this key alone, so it opens nothing that is meant for another."""
    return derive(encryption_key, f"worker:{worker_id}")


def link_token(key_of_worker: bytes) -> bytes:
    """What the api shows to a worker."""
    return derive(key_of_worker, "link")


def seal_env(key: bytes, sandbox_id: str, env: dict[str, str]) -> bytes:
    """Bound to the sandbox: one sandbox's sealed values do not open as another's."""
    box = Aead(derive(key, "env"))
    return _SEALED_FORMAT + box.encrypt(msgspec.json.encode(env), sandbox_id.encode())


def open_env(key: bytes, sandbox_id: str, sealed: bytes) -> dict[str, str]:
    if not sealed.startswith(_SEALED_FORMAT):
        raise ValueError("these values were sealed by a newer release")
    clear = Aead(derive(key, "env")).decrypt(sealed[1:], sandbox_id.encode())
    return msgspec.json.decode(clear, type=dict[str, str])

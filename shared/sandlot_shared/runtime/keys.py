"""The region's encryption key, and the keys and tokens that derive from it."""

import hmac
import os
from pathlib import Path

import msgspec
from nacl.secret import Aead

from sandlot_shared.runtime.settings import SettingsError

KEY_BYTES = 32
OPERATOR_KEY_PREFIX = "sandlot_op_"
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
    """The only key that a worker holds, so it cannot decrypt what is meant for another worker."""
    return derive(encryption_key, f"worker:{worker_id}")


def layer_key(data_key: bytes, layer_id: str) -> bytes:
    """The key that opens one stored layer, and none of its tenant's others."""
    return derive(data_key, f"layer:{layer_id}")


def layers_context(tenant_id: str) -> str:
    """The sealing context of the layers' keys in an order to a snapshotter."""
    return f"layers:{tenant_id}"


def first_operator_key(encryption_key: bytes, region: str) -> str:
    """Whoever sets a region up can compute it without the database. It reveals no other key."""
    return OPERATOR_KEY_PREFIX + derive(encryption_key, f"operator:{region}").hex()


def link_token(key_of_worker: bytes) -> bytes:
    """The token with which the api authenticates to a worker."""
    return derive(key_of_worker, "link")


def seal(key: bytes, purpose: str, context: str, clear: bytes) -> bytes:
    """The context is associated data, so the result decrypts in no other."""
    return _SEALED_FORMAT + Aead(derive(key, purpose)).encrypt(clear, context.encode())


def unseal(key: bytes, purpose: str, context: str, sealed: bytes) -> bytes:
    if not sealed.startswith(_SEALED_FORMAT):
        raise ValueError("these values were sealed by a newer release")
    return Aead(derive(key, purpose)).decrypt(sealed[1:], context.encode())


def seal_env(key: bytes, sandbox_id: str, env: dict[str, str]) -> bytes:
    return seal(key, "env", sandbox_id, msgspec.json.encode(env))


def open_env(key: bytes, sandbox_id: str, sealed: bytes) -> dict[str, str]:
    return msgspec.json.decode(unseal(key, "env", sandbox_id, sealed), type=dict[str, str])


def seal_keys(key: bytes, context: str, named: dict[str, bytes]) -> bytes:
    return seal_env(key, context, {name: each.hex() for name, each in named.items()})


def open_keys(key: bytes, context: str, sealed: bytes) -> dict[str, bytes]:
    return {name: bytes.fromhex(each) for name, each in open_env(key, context, sealed).items()}

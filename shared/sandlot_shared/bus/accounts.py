"""NATS in operator mode: a server that trusts our accounts, and credentials signed by them.

The server checks a user's signature against the account's public key and keeps no list of users,
so whoever holds the account's seed can admit a new worker without restarting anything.
"""

import base64
import hashlib
import hmac
import json
import os
import time
from typing import TYPE_CHECKING, Any

import nkeys

if TYPE_CHECKING:
    from sandlot_shared.bus.subjects import Permissions

# A limit that a JWT leaves out is zero, which admits nothing.
_UNLIMITED = -1
_MESSAGE_LIMITS = dict.fromkeys(("subs", "data", "payload"), _UNLIMITED)
_ACCOUNT_LIMITS = _MESSAGE_LIMITS | {"conn": _UNLIMITED, "leaf": _UNLIMITED, "wildcards": True}
_JETSTREAM_LIMITS = dict.fromkeys(
    ("mem_storage", "disk_storage", "streams", "consumer"), _UNLIMITED
)

_CREDENTIALS = """\
-----BEGIN NATS USER JWT-----
{jwt}
------END NATS USER JWT------

-----BEGIN USER NKEY SEED-----
{seed}
------END USER NKEY SEED------
"""


class InvalidSeedError(ValueError):
    pass


def new_account_seed() -> str:
    return _new_seed(nkeys.PREFIX_BYTE_ACCOUNT)


def tenants_seed(account_seed: str) -> str:
    """Of a second account, for tenants' streams.

    NATS checks no permission on a reply's subject, so tenants stay out of the services' account.
    """
    account_key(account_seed)
    entropy = hmac.digest(account_seed.strip().encode(), b"tenants", "sha256")
    return str(nkeys.encode_seed(entropy, nkeys.PREFIX_BYTE_ACCOUNT).decode())


def server_trust(account_seed: str) -> str:
    """The part of a nats-server configuration that admits these two accounts, with JetStream.

    The operator's and the system account's seeds are thrown away. Streams are stored under the
    account's key, so a later configuration for the same seed finds them again.
    """
    account, tenants = account_key(account_seed), account_key(tenants_seed(account_seed))
    operator_seed = _new_seed(nkeys.PREFIX_BYTE_OPERATOR)
    system = _public_key(_new_seed(nkeys.PREFIX_BYTE_ACCOUNT))

    def account_jwt(key: str, name: str, limits: dict[str, int]) -> str:
        return _sign(operator_seed, key, name, {"type": "account", "limits": limits})

    operator_claims = {"type": "operator", "system_account": system}
    operator_jwt = _sign(operator_seed, _public_key(operator_seed), "sandlot", operator_claims)
    return (
        f'operator: "{operator_jwt}"\n'
        f'system_account: "{system}"\n'
        "resolver: MEMORY\n"
        "resolver_preload: {\n"
        f'  {system}: "{account_jwt(system, "system", _ACCOUNT_LIMITS)}"\n'
        f'  {account}: "{account_jwt(account, "sandlot", _ACCOUNT_LIMITS | _JETSTREAM_LIMITS)}"\n'
        f'  {tenants}: "{account_jwt(tenants, "tenants", _ACCOUNT_LIMITS | _JETSTREAM_LIMITS)}"\n'
        "}\n"
    )


def issue_credentials(
    account_seed: str, name: str, permissions: "Permissions", lasting_s: int | None = None
) -> str:
    """The text of a credentials file for a new user who may do only what `permissions` lists."""
    account_key(account_seed)
    seed = _new_seed(nkeys.PREFIX_BYTE_USER)
    claims = {
        "type": "user",
        "pub": _only(permissions.publish),
        "sub": _only(permissions.subscribe),
        **_MESSAGE_LIMITS,
    }
    jwt = _sign(account_seed.strip(), _public_key(seed), name, claims, lasting_s)
    return _CREDENTIALS.format(jwt=jwt, seed=seed)


def _only(subjects: list[str]) -> dict[str, list[str]]:
    # To NATS, an empty allow list allows everything.
    return {"allow": subjects} if subjects else {"deny": [">"]}


def account_key(seed: str) -> str:
    try:
        key = _public_key(seed.strip())
    except (nkeys.NkeysError, ValueError):
        key = ""
    if not key.startswith("A"):
        raise InvalidSeedError("not the seed of a NATS account, which starts with SA")
    return key


def _new_seed(prefix: int) -> str:
    return str(nkeys.encode_seed(os.urandom(32), prefix).decode())


def _public_key(seed: str) -> str:
    return str(nkeys.from_seed(seed.encode()).public_key.decode())


def _sign(
    issuer_seed: str, subject: str, name: str, nats: dict[str, Any], lasting_s: int | None = None
) -> str:
    claims: dict[str, Any] = {
        "iat": int(time.time()),
        "iss": _public_key(issuer_seed),
        "sub": subject,
        "name": name,
        "nats": nats | {"version": 2},
    }
    if lasting_s:
        claims["exp"] = claims["iat"] + lasting_s
    digest = hashlib.sha256(json.dumps(claims).encode()).digest()
    claims["jti"] = base64.b32encode(digest).decode().rstrip("=")
    header = {"typ": "JWT", "alg": "ed25519-nkey"}
    signed = ".".join(_base64(json.dumps(part).encode()) for part in (header, claims))
    return f"{signed}.{_base64(nkeys.from_seed(issuer_seed.encode()).sign(signed.encode()))}"


def _base64(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")

"""NATS in operator mode: a server that trusts our accounts, and credentials signed by them.

The server checks a user's signature against the account's public key and keeps no list of users,
so whoever holds the account's seed can admit a new worker without restarting anything. The
operator's seed derives from the account's, so that holder can also revoke a user.
"""

import base64
import hashlib
import hmac
import json
import os
import time
from collections.abc import Collection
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
# A revocation covers the credentials that were issued up to its time. This one is in 2100.
_END_OF_TIME = 4_102_444_800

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
    """The seed of a second account, which holds tenants' streams.

    NATS checks no permission on a reply's subject, so tenants stay out of the services' account.
    """
    return _derived_seed(account_seed, "tenants", nkeys.PREFIX_BYTE_ACCOUNT)


def system_seed(account_seed: str) -> str:
    """The seed of the system account, whose users may update the other accounts' JWTs."""
    return _derived_seed(account_seed, "system", nkeys.PREFIX_BYTE_ACCOUNT)


def server_trust(account_seed: str) -> str:
    """The part of a nats-server configuration that admits these two accounts, with JetStream.

    Streams are stored under the account's key, so a later configuration for the same seed finds
    them again.
    """
    operator_seed, system = _operator_seed(account_seed), account_key(system_seed(account_seed))
    operator_claims = {"type": "operator", "system_account": system}
    operator_jwt = _sign(operator_seed, _public_key(operator_seed), "sandlot", operator_claims)
    system_claims = {"type": "account", "limits": _ACCOUNT_LIMITS}
    jwts = {system: _sign(operator_seed, system, "system", system_claims)} | {
        account_key(each): account_jwt(account_seed, each)
        for each in (account_seed, tenants_seed(account_seed))
    }
    preloaded = "".join(f'  {key}: "{jwt}"\n' for key, jwt in jwts.items())
    return (
        f'operator: "{operator_jwt}"\n'
        f'system_account: "{system}"\n'
        "resolver: MEMORY\n"
        f"resolver_preload: {{\n{preloaded}}}\n"
    )


def account_jwt(region_seed: str, account_seed: str, revoked_users: Collection[str] = ()) -> str:
    """The JWT of the services' account, whose seed is `region_seed`, or of the tenants' account.

    The same users give the same text, so a server sees that an update changes nothing.
    """
    claims: dict[str, Any] = {"type": "account", "limits": _ACCOUNT_LIMITS | _JETSTREAM_LIMITS}
    if revoked_users:
        claims["revocations"] = dict.fromkeys(sorted(revoked_users), _END_OF_TIME)
    name = "sandlot" if account_seed == region_seed else "tenants"
    return _sign(_operator_seed(region_seed), account_key(account_seed), name, claims, issued_at=1)


def revocable_key(account_seed: str, region: str, name: str) -> str:
    """The public key in all credentials that are issued with this name and `revocable_in`."""
    return _public_key(_user_seed(account_seed, region, name))


def issue_credentials(
    account_seed: str,
    name: str,
    permissions: "Permissions",
    lasting_s: int | None = None,
    revocable_in: str | None = None,
) -> str:
    """The text of a credentials file for a user who may do only what `permissions` lists.

    NATS revokes a user by its key. With a region in `revocable_in`, the key derives from the name,
    so nobody has to keep a list of the keys that were issued.
    """
    account_key(account_seed)
    if revocable_in:
        seed = _user_seed(account_seed, revocable_in, name)
    else:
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


def _derived_seed(account_seed: str, purpose: str, prefix: int) -> str:
    account_key(account_seed)
    entropy = hmac.digest(account_seed.strip().encode(), purpose.encode(), "sha256")
    return str(nkeys.encode_seed(entropy, prefix).decode())


def _operator_seed(account_seed: str) -> str:
    return _derived_seed(account_seed, "operator", nkeys.PREFIX_BYTE_OPERATOR)


def _user_seed(account_seed: str, region: str, name: str) -> str:
    return _derived_seed(account_seed, f"user:{region}:{name}", nkeys.PREFIX_BYTE_USER)


def _public_key(seed: str) -> str:
    return str(nkeys.from_seed(seed.encode()).public_key.decode())


def _sign(
    issuer_seed: str,
    subject: str,
    name: str,
    nats: dict[str, Any],
    lasting_s: int | None = None,
    issued_at: int | None = None,
) -> str:
    claims: dict[str, Any] = {
        "iat": issued_at or int(time.time()),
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

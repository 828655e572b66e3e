"""Network policies, and the secrets and lists that they name."""

from datetime import datetime
from typing import Annotated

from msgspec import Meta, Struct

from sandlot_shared.protocol.wire.base import Entries, Metadata, Name, NetworkMode, Ports, Request

MAX_INJECTIONS = 32
MAX_SECRET_CHARACTERS = 8192


class Injection(Struct, forbid_unknown_fields=True, omit_defaults=True, frozen=True):
    """Sets a header on each HTTPS request to `host`: to `prefix` and the secret, or with
    `basic_user` to the Basic form, with the secret as the password.
    """

    host: Annotated[str, Meta(max_length=300)]
    secret: Name
    header: Annotated[str, Meta(max_length=128)] = "Authorization"
    basic_user: Annotated[str, Meta(max_length=128)] | None = None
    prefix: Annotated[str, Meta(max_length=128)] = ""


class NetworkPolicy(Struct, forbid_unknown_fields=True, omit_defaults=True, frozen=True):
    """Without `mode` it is `allowlist` if anything is allowed, and otherwise `none`."""

    mode: NetworkMode | None = None
    allow: Entries = ()
    deny: Entries = ()
    passthrough: Annotated[Entries, Meta(description="Allowed, with TLS left unopened.")] = ()
    inject: Annotated[tuple[Injection, ...], Meta(max_length=MAX_INJECTIONS)] = ()
    allow_wins: Annotated[bool, Meta(description="An allow entry then beats a deny.")] = False


NO_NETWORK = NetworkPolicy("none")


class Ceiling(Struct, forbid_unknown_fields=True, frozen=True, kw_only=True):
    """The most that an operator lets a tenant's sandboxes and builds have."""

    mode: Annotated[NetworkMode, Meta(description="The widest mode.")] = "public"
    allow: Annotated[
        Entries | None, Meta(description="What an allowlist must stay within. Null is anything.")
    ] = None
    public_ports: Annotated[
        Ports | None, Meta(description="The ports that may be public. Null is any.")
    ] = None


class Denial(Struct, frozen=True):
    """`port` is null for a DNS query. `allow` is the entry that would let it through, if any."""

    host: str
    port: int | None
    rule: str
    allow: str | None = None


class HostList(Struct):
    name: str
    entries: list[str]


class PutSecret(Request):
    value: Annotated[str, Meta(max_length=MAX_SECRET_CHARACTERS)]
    metadata: Annotated[Metadata | None, Meta(description="Left out, it stays.")] = None


class SecretInfo(Struct, kw_only=True):
    name: str
    version: int
    created_at: datetime
    updated_at: datetime
    metadata: dict[str, str] = {}

"""Validates a network policy as a caller wrote it, and normalizes it for storage."""

import re

from msgspec.structs import replace

from sandlot_shared.domain.egress.entries import LIST_MARK, BadEntry, parse_entry
from sandlot_shared.domain.egress.rules import HostLists, Rules
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.protocol.wire import Injection, NetworkPolicy
from sandlot_shared.runtime.redaction import redact_address

_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
# These headers route or frame a request, so a secret cannot be injected into them.
_RESERVED_HEADERS = ("host", "connection", "content-length", "transfer-encoding", "upgrade")


def normalize_policy(policy: NetworkPolicy, lists: HostLists, place: str = "") -> NetworkPolicy:
    """Raises `RequestError` for an invalid policy.

    `place` is the prefix of field names in its message.
    """
    allows = bool(policy.allow or policy.passthrough)
    mode = policy.mode or ("allowlist" if allows else "none")
    if not policy.mode and not allows and policy.inject:
        raise _invalid(f"{place}inject", "lets nothing through by itself; allow its host too")
    if mode == "none" and (allows or policy.inject):
        raise _invalid(f"{place}mode", "is none, so nothing can be allowed or injected")

    def entries(field: str) -> tuple[str, ...]:
        written = enumerate(getattr(policy, field))
        return tuple(dict.fromkeys(_entry(t, lists, f"{place}{field}[{n}]") for n, t in written))

    normal = NetworkPolicy(
        allow_wins=policy.allow_wins,
        mode=mode,
        allow=entries("allow"),
        deny=entries("deny"),
        passthrough=entries("passthrough"),
    )
    rules = Rules(normal, lists)
    inject = tuple(
        _injection(each, rules, f"{place}inject[{n}]") for n, each in enumerate(policy.inject)
    )
    if len({(each.host, each.header.lower()) for each in inject}) < len(inject):
        raise _invalid(f"{place}inject", "sets one header of one host twice")
    return replace(normal, inject=inject)


def _entry(text: str, lists: HostLists, field: str) -> str:
    if (text := text.strip()).startswith(LIST_MARK):
        if text[1:] not in lists:
            known = ", ".join(LIST_MARK + name for name in sorted(lists)) or "none"
            raise _invalid(field, f"there is no list {text!r}; the operator has defined {known}")
        return text
    try:
        return str(parse_entry(text))
    except BadEntry as error:
        raise _invalid(field, f"{redact_address(text)!r} {error}") from None


def _injection(injection: Injection, rules: Rules, field: str) -> Injection:
    try:
        host, port = entry = parse_entry(injection.host)
    except BadEntry as error:
        raise _invalid(f"{field}.host", f"{redact_address(injection.host)!r} {error}") from None
    if not isinstance(host, str) or "*" in host:
        raise _invalid(f"{field}.host", "must be one host's name")
    if denial := rules.denial(host, port):
        raise _invalid(f"{field}.host", f"{entry} is not allowed: {denial.rule}")
    if rules.mode == "allowlist" and rules.is_passthrough(host, port or 443):
        raise _invalid(f"{field}.host", "is in passthrough, where no header can be added")
    header = injection.header
    if not _HEADER_NAME.fullmatch(header) or header.lower() in _RESERVED_HEADERS:
        raise _invalid(f"{field}.header", f"{header!r} cannot carry a secret")
    if not (injection.prefix.isascii() and injection.prefix.isprintable()):
        raise _invalid(f"{field}.prefix", "must be printable ASCII")
    if (user := injection.basic_user) is not None:
        if ":" in user or not user.isprintable():
            raise _invalid(f"{field}.basic_user", "must be printable, and hold no colon")
        if injection.prefix:
            raise _invalid(f"{field}.prefix", "does not go with basic_user")
    return replace(injection, host=str(entry), prefix=injection.prefix.lstrip())


def _invalid(field: str, why: str) -> RequestError:
    return RequestError(Code.INVALID_REQUEST, f"{field}: {why}")

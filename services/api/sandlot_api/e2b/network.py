"""Translates between E2B's network rules and our network policy."""

import re
from typing import Annotated

from msgspec import Meta, field, to_builtins

from sandlot_api.e2b.bodies import Body, Json
from sandlot_api.e2b.errors import unsupported
from sandlot_api.http import inputs
from sandlot_api.http.caller import Caller
from sandlot_api.usecases import policies
from sandlot_shared.domain.egress.entries import parse_entry
from sandlot_shared.domain.egress.rules import HostLists, Rules
from sandlot_shared.domain.egress.validation import normalize_policy
from sandlot_shared.domain.events import Spec
from sandlot_shared.protocol import wire
from sandlot_shared.store.config import secrets

_EVERYTHING = "0.0.0.0/0"
_PLACEHOLDER = re.compile(r"\$\{e2b\.secrets\.([^{}]+)\}")


class Transform(Body):
    headers: dict[str, str] = {}


class Rule(Body):
    transform: Transform | None = None


class Egress(Body):
    allow_out: list[str] | None = None
    deny_out: list[str] | None = None
    rules: Annotated[dict[str, list[Rule]], Meta(max_length=wire.MAX_ENTRIES)] | None = None


class EgressUpdate(Egress):
    allow_internet_access: bool | None = field(default=None, name="allow_internet_access")


class Network(Egress):
    allow_public_traffic: bool | None = None
    mask_request_host: str | None = None
    expose_localhost_ports: bool | None = None


async def policy_of(
    caller: Caller, egress: Egress, allow_internet_access: bool | None
) -> wire.NetworkPolicy:
    allow, deny = egress.allow_out or [], egress.deny_out or []
    if _EVERYTHING in allow:
        fields: Json = {"mode": "public"}
    elif _EVERYTHING in deny or allow_internet_access is False:
        fields = {"mode": "allowlist" if allow else "none", "allow": allow}
    else:
        fields = {"mode": "public", "allow": allow, "deny": deny, "allow_wins": bool(allow)}
    policy = normalize_policy(inputs.validated(wire.NetworkPolicy, **fields), {}, "network.")
    if policy.mode == "public" and any(isinstance(parse_entry(e).hosts, str) for e in policy.allow):
        # The caller meant an allowlist, but would get an open network.
        raise inputs.invalid("network.allowOut", f"a domain needs {_EVERYTHING} in denyOut")
    lists: HostLists = {}
    if policy.mode == "public":
        # The open internet is E2B's default, so it is narrowed to the ceiling and not refused.
        bounds = await caller.bounds()
        policy, lists = bounds.narrow_network(policy), bounds.lists
    if not egress.rules:
        return policy
    rules, inject = Rules(policy, lists), list[wire.Injection]()
    for host, host_rules in egress.rules.items():
        if "*" in host:
            raise unsupported(f"a wildcard as the host of a network rule ({host})")
        headers = {
            name.lower(): value
            for rule in host_rules
            for name, value in (rule.transform.headers if rule.transform else {}).items()
        }
        # A rule grants no access, so a rule for a denied host has no effect.
        if not rules.denial(host.lower(), None):
            # Check the limit before any of the values is stored.
            if len(inject) + len(headers) > wire.MAX_INJECTIONS:
                raise inputs.invalid("network.rules", f"set over {wire.MAX_INJECTIONS} headers")
            inject += [await _injection(caller, host, *header) for header in headers.items()]
    return inputs.validated(wire.NetworkPolicy, **to_builtins(policy), inject=inject)


def describe(spec: Spec) -> Json:
    policy = spec.network
    described: Json = {"allowPublicTraffic": wire.EVERY_PORT in spec.public_ports}
    if policy.allow:
        described["allowOut"] = policy.allow
    if policy.mode != "public" or policy.deny:
        described["denyOut"] = policy.deny if policy.mode == "public" else [_EVERYTHING]
    if spec.port_host:
        described["maskRequestHost"] = spec.port_host.replace("{port}", "${PORT}")
    return described


async def _injection(caller: Caller, host: str, header: str, value: str) -> wire.Injection:
    prefix, *named = _PLACEHOLDER.split(value)
    if "${e2b." in prefix or any(named[1:]):
        raise unsupported(f"a placeholder other than one secret at a header's end ({header})")
    if named:
        return wire.Injection(host, named[0].lower(), header, prefix=prefix)
    # A literal header value is usually a secret too, so it must stay out of the event log.
    value, key = policies.header_value(f"rules.{host}", value), caller.backend.encryption_key
    name = await secrets.put_transient(caller.store, key, caller.tenant_id, value)
    return wire.Injection(host, name, header)

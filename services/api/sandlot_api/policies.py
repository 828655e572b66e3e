"""Checks a caller's network policy, and the secrets that it may name."""

from sandlot_api.caller import Caller
from sandlot_api.inputs import check_name, invalid
from sandlot_shared.egress.normal_form import normal_form
from sandlot_shared.egress.rules import lists_in
from sandlot_shared.store import host_lists, secrets
from sandlot_shared.wire import NO_NETWORK, NetworkPolicy, PutSecret, SecretInfo


async def checked(caller: Caller, policy: NetworkPolicy, place: str = "network.") -> NetworkPolicy:
    if policy == NO_NETWORK:
        return policy
    lists = await host_lists.load(caller.store) if lists_in(policy) else {}
    policy = normal_form(policy, lists, place)
    if policy.inject:
        named = (each.secret for each in policy.inject)
        stored = await secrets.existing(caller.store, caller.tenant_id, named)
        for number, injection in enumerate(policy.inject):
            if (name := injection.secret) not in stored:
                why = f"there is no secret {name}; store it with `sandlot secret set {name}`"
                raise invalid(f"{place}inject[{number}].secret", why)
    return policy


async def put_secret(
    caller: Caller, name: str, body: PutSecret, *, only_if_new: bool = False
) -> SecretInfo:
    check_name("name", name)
    key, value = caller.backend.encryption_key, header_value("value", body.value)
    return await secrets.put(
        caller.store, key, caller.tenant_id, name, value, body.metadata, only_if_new=only_if_new
    )


def header_value(field: str, text: str) -> str:
    if not (value := text.strip()) or not value.isprintable():
        raise invalid(field, "must be one line of printable text, to go in a header")
    return value

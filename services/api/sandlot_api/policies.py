"""Checks a caller's network policy against the lists and the secrets that exist."""

from sandlot_api.caller import Caller
from sandlot_api.inputs import invalid
from sandlot_shared.egress.normal_form import normal_form
from sandlot_shared.egress.rules import lists_in
from sandlot_shared.store import host_lists, secrets
from sandlot_shared.wire import NO_NETWORK, NetworkPolicy


async def checked(caller: Caller, policy: NetworkPolicy, place: str = "network.") -> NetworkPolicy:
    if policy == NO_NETWORK:
        return policy
    lists = await host_lists.load(caller.store) if lists_in(policy) else {}
    policy = normal_form(policy, lists, place)
    if policy.inject:
        stored = {each.name for each in await secrets.describe(caller.store, caller.tenant_id)}
        for number, injection in enumerate(policy.inject):
            if (name := injection.secret) not in stored:
                why = f"there is no secret {name}; store it with PUT /v1/secrets/{name}"
                raise invalid(f"{place}inject[{number}].secret", why)
    return policy

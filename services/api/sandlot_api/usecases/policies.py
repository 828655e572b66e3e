"""Validates a caller's network policy, and stores the secrets that a policy may name."""

from collections.abc import Sequence

from sandlot_api.http.caller import Caller
from sandlot_api.http.inputs import check_name, invalid
from sandlot_shared.domain.egress.rules import lists_in
from sandlot_shared.domain.egress.validation import normalize_policy
from sandlot_shared.protocol.wire import NO_NETWORK, NetworkPolicy, PutSecret, SecretInfo
from sandlot_shared.store.config import host_lists, secrets


async def checked(caller: Caller, policy: NetworkPolicy, place: str = "network.") -> NetworkPolicy:
    if policy == NO_NETWORK:
        return policy
    lists = await host_lists.load(caller.store) if lists_in(policy) else {}
    policy = normalize_policy(policy, lists, place)
    (await caller.bounds()).check_network(policy, place)
    if policy.inject:
        named = (each.secret for each in policy.inject)
        stored = await secrets.existing(caller.store, caller.tenant_id, named)
        for number, injection in enumerate(policy.inject):
            if injection.secret not in stored:
                # The name is left out of the message, because the usual mistake is to give the
                # secret's value.
                why = "there is no secret of this name; store it with `sandlot secret set NAME`"
                raise invalid(f"{place}inject[{number}].secret", why)
    return policy


async def check_ports(caller: Caller, ports: Sequence[int] | None) -> None:
    if ports:
        (await caller.bounds()).check_ports(ports)


async def put_secret(
    caller: Caller, name: str, body: PutSecret, *, only_if_new: bool = False
) -> SecretInfo:
    check_name("name", name)
    key, value = caller.backend.encryption_key, header_value("value", body.value)
    stored = await secrets.put(
        caller.store,
        key,
        caller.tenant_id,
        name,
        value,
        body.metadata,
        only_if_new=only_if_new,
        actor=caller.key_id,
    )
    await caller.backend.config_sync.announce(caller.tenant_id)
    return stored


def header_value(field: str, text: str) -> str:
    if not (value := text.strip()) or not value.isprintable():
        raise invalid(field, "must be one line of printable text, to go in a header")
    return value

"""Gives workers what their gateways need: certificates, lists of hosts, and secrets."""

from msgspec.structs import replace
from nats.aio.msg import Msg

from sandlot_shared import keys
from sandlot_shared.bus.subjects import sender
from sandlot_shared.egress import authority
from sandlot_shared.messages import Welcome
from sandlot_shared.store import Store, host_lists, sandboxes, secrets


class EgressDesk:
    def __init__(self, store: Store, encryption_key: bytes) -> None:
        self._store = store
        self._key = encryption_key

    async def equip(self, welcome: Welcome, worker_id: str) -> Welcome:
        return replace(
            welcome,
            root_certificate=authority.root_certificate(self._key),
            worker_certificate=authority.worker_certificate(self._key, worker_id),
            host_lists=await host_lists.load(self._store),
        )

    async def answer_secrets(self, message: Msg) -> None:
        """A worker gets only those that the policy or the recipe of one of its sandboxes names."""
        worker_id = sender(message.subject)
        sandbox = await sandboxes.load(self._store, message.data.decode())
        rules = (*sandbox.spec.network.inject, *sandbox.network.inject)
        names = {each.secret for each in rules}
        if (
            sandbox.state == "creating"
            and (recipe := sandbox.spec.recipe)
            and recipe.registry_secret
        ):
            names.add(recipe.registry_secret)
        if sandbox.reserved_on != worker_id:
            names.clear()
        values = await secrets.values(self._store, self._key, sandbox.tenant_id, names)
        key = keys.worker_key(self._key, worker_id)
        await message.respond(keys.seal_env(key, f"secrets:{sandbox.id}", values))

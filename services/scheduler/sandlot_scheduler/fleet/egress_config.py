"""Gives workers what their gateways need: certificates, lists of hosts, and secrets."""

from msgspec.structs import replace
from nats.aio.msg import Msg

from sandlot_shared.bus.connection import respond
from sandlot_shared.bus.subjects import sender
from sandlot_shared.domain.id_kinds import Kind, kind_of
from sandlot_shared.domain.template.state import options_of
from sandlot_shared.protocol.messages import HeartbeatReply
from sandlot_shared.runtime import authority, keys
from sandlot_shared.store import Store
from sandlot_shared.store.config import host_lists, revocations, secrets
from sandlot_shared.store.projections import sandboxes, templates


class EgressConfigService:
    def __init__(self, store: Store, encryption_key: bytes) -> None:
        self._store = store
        self._key = encryption_key

    async def add_to_reply(self, reply: HeartbeatReply, worker_id: str) -> HeartbeatReply:
        return replace(
            reply,
            root_certificate=authority.root_certificate(self._key),
            worker_certificate=authority.worker_certificate(self._key, worker_id),
            host_lists=await host_lists.load(self._store),
        )

    async def answer_secrets(self, message: Msg) -> None:
        """A worker gets only the secrets that the policy or the recipe of one of its VMs names."""
        worker_id, vm_id = sender(message.subject), message.data.decode()
        if await revocations.is_worker_revoked(self._store, worker_id):
            return
        needs = self._of_build if kind_of(vm_id) == Kind.BUILD_VM else self._of_sandbox
        tenant_id, names = await needs(vm_id, worker_id)
        values = await secrets.values(self._store, self._key, tenant_id, names)
        key = keys.worker_key(self._key, worker_id)
        await respond(message, keys.seal_env(key, f"secrets:{vm_id}", values))

    async def _of_sandbox(self, sandbox_id: str, worker_id: str) -> tuple[str, set[str]]:
        sandbox = await sandboxes.load(self._store, sandbox_id)
        rules = (*sandbox.spec.network.inject, *sandbox.network.inject)
        names, recipe = {each.secret for each in rules}, sandbox.spec.recipe
        if recipe and recipe.registry_secret and sandbox.state == "creating":
            names.add(recipe.registry_secret)
        return sandbox.tenant_id, names if sandbox.reserved_on == worker_id else set()

    async def _of_build(self, vm_id: str, worker_id: str) -> tuple[str, set[str]]:
        for template in await templates.reserved_on(self._store, worker_id):
            if template.vm and template.vm.id == vm_id:
                options = options_of(template.operations[0])
                names = {each.secret for each in options.network.inject}
                if options.recipe and options.recipe.registry_secret:
                    names.add(options.recipe.registry_secret)
                return template.tenant_id, names
        return "", set()

"""The second half of a fork: independent creates from the parent's stored layer."""

from msgspec.structs import replace

from sandlot_scheduler.controllers.error_boundary import error_boundary
from sandlot_scheduler.controllers.sandboxes import SandboxController
from sandlot_shared.domain.errors import RequestError
from sandlot_shared.domain.events import CreateOptions, ForkOptions
from sandlot_shared.domain.id_kinds import Kind, sibling_id
from sandlot_shared.domain.operations import Pending
from sandlot_shared.domain.sandbox import Sandbox, commands, volumes
from sandlot_shared.protocol import wire
from sandlot_shared.runtime import telemetry
from sandlot_shared.runtime.ids import new_id
from sandlot_shared.store import Store
from sandlot_shared.store.log.append import append
from sandlot_shared.store.projections import layers, operations, sandboxes
from sandlot_shared.store.state import forks, variables


class Forker:
    """The request fixes the children's ids, so a repeated pass makes none of them twice."""

    def __init__(self, store: Store, controller: SandboxController, encryption_key: bytes) -> None:
        self._store = store
        self._controller = controller
        self._encryption_key = encryption_key

    async def advance(self) -> None:
        for parent in await sandboxes.at_stage(self._store, "children"):
            fork = parent.operations[0]
            with (
                error_boundary(parent.id),
                telemetry.span("scheduler.fork", fork.traceparent, operation_id=fork.id),
            ):
                await self._advance(parent, fork)
        await self._delete_orphans()

    async def _delete_orphans(self) -> None:
        """A delete of the parent cancels its fork, whose caller then learns of no child."""
        for child_id, actor in await forks.orphans(self._store):
            child = await sandboxes.load(self._store, child_id)
            with error_boundary(child_id):
                if not child.ending:
                    delete_id = new_id(Kind.OPERATION, self._store.region)
                    delete = commands.Request("delete", delete_id)
                    await append(self._store, sandboxes.SANDBOXES, child_id, delete, actor=actor)
                    await self._controller.step(child_id, resend=True)
                await forks.remove_child(self._store, child_id)

    async def _advance(self, parent: Sandbox, fork: Pending) -> None:
        assert isinstance(fork.options, ForkOptions)
        children = fork.options.children
        create_ids = [sibling_id(Kind.OPERATION, child) for child in children]
        found = await operations.load_many(self._store, create_ids)
        creates = {operation.target_id: operation for operation in found}
        if missing := [child for child in children if child not in creates]:
            await self._create(parent, fork, missing)
        elif all(operation.finished_at for operation in found):
            errors = [
                wire.ChildError(child, error.code, error.message, error.fault)
                for child in children
                if (error := creates[child].error)
            ]
            running = [child for child in children if not creates[child].error]
            result = wire.ForkResult(sandbox_ids=running, errors=errors)
            await self._controller.step(parent, commands.FinishFork(fork.id, result))

    async def _create(self, parent: Sandbox, fork: Pending, children: list[str]) -> None:
        assert isinstance(fork.options, ForkOptions) and parent.layer
        spec, layer, key = fork.options.child_spec, parent.layer, self._encryption_key
        spec = replace(spec, volumes=volumes.inherited(layer))
        env = await variables.load_env(self._store, key, fork.id)
        if spec.env_names and not env:
            return  # The fork has just been canceled.
        for child in children:
            create_id, options = sibling_id(Kind.OPERATION, child), CreateOptions(origin=layer)
            create = commands.Create(
                child, parent.tenant_id, spec, create_id, fork.traceparent, options
            )
            try:
                await append(
                    self._store,
                    sandboxes.SANDBOXES,
                    child,
                    create,
                    actor=fork.actor,
                    is_new=True,
                    guards=[layers.borrow(parent.id, layer.id)],
                    alongside=[
                        forks.record_child(fork.id, child),
                        *variables.save(key, child, env),
                    ],
                )
            except RequestError:
                return  # The parent has just been deleted.

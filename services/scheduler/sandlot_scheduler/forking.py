"""The second half of a fork: independent creates from the parent's stored layer."""

import msgspec

from sandlot_scheduler.dispatch import Dispatcher
from sandlot_scheduler.isolation import isolated
from sandlot_shared import telemetry
from sandlot_shared.errors import Refusal
from sandlot_shared.events import Options
from sandlot_shared.id_kinds import Kind, sibling_id
from sandlot_shared.lifecycle import Sandbox, commands
from sandlot_shared.lifecycle.state import Pending
from sandlot_shared.store import Store, layers, sandboxes, streams, variables
from sandlot_shared.store.pool import Connection


class Forker:
    """A child's ids are fixed by the request, so every step can be taken again."""

    def __init__(self, store: Store, dispatcher: Dispatcher, encryption_key: bytes) -> None:
        self._store = store
        self._dispatcher = dispatcher
        self._encryption_key = encryption_key

    async def advance(self) -> None:
        for parent in await sandboxes.at_stage(self._store, "children"):
            fork = parent.operations[0]
            with (
                isolated(parent),
                telemetry.span("scheduler.fork", fork.traceparent, operation_id=fork.id),
            ):
                await self._advance(parent, fork)

    async def _advance(self, parent: Sandbox, fork: Pending) -> None:
        children = fork.options.children
        create_ids = [sibling_id(Kind.OPERATION, child) for child in children]
        found = await sandboxes.operations(self._store, create_ids)
        creates = {operation.sandbox_id: operation for operation in found}
        if unborn := [child for child in children if child not in creates]:
            await self._create(parent, fork, unborn)
        elif all(operation.finished_at for operation in found):
            errors = [
                {"sandbox_id": child, **msgspec.structs.asdict(error)}
                for child in children
                if (error := creates[child].error)
            ]
            running = [child for child in children if not creates[child].error]
            result: dict[str, object] = {"sandbox_ids": running, "errors": errors}
            await self._dispatcher.apply(parent, commands.FinishFork(fork.id, result))

    async def _create(self, parent: Sandbox, fork: Pending, children: list[str]) -> None:
        spec, layer, key = fork.options.child_spec, parent.layer, self._encryption_key
        assert spec and layer
        env = await variables.load_env(self._store, key, fork.id)
        if spec.env_names and not env:
            return  # The fork has just been canceled.
        for child in children:

            async def alongside(connection: Connection, child: str = child) -> None:
                await layers.borrow(connection, parent.id, layer.id)
                if env:
                    await variables.save_env(connection, key, child, env)

            create_id, options = sibling_id(Kind.OPERATION, child), Options(origin=layer)
            create = commands.Create(
                child, parent.tenant_id, spec, create_id, fork.traceparent, options
            )
            try:
                await streams.execute(self._store, child, create, companions=[alongside])
            except Refusal:
                return  # The parent has just been deleted.

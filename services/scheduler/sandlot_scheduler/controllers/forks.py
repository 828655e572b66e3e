"""Creates the children of forks and of batches, and ends each when its children have started."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from datetime import UTC, datetime, timedelta

from msgspec.structs import replace

from sandlot_scheduler.controllers.error_boundary import all_at_once, error_boundary
from sandlot_shared.domain.batch import Abort, Batch
from sandlot_shared.domain.errors import Cause, RequestError
from sandlot_shared.domain.events import CreateOptions, Failure, ForkOptions, Spec
from sandlot_shared.domain.id_kinds import Kind, sibling_id
from sandlot_shared.domain.sandbox import Sandbox, commands, volumes
from sandlot_shared.protocol import wire
from sandlot_shared.runtime import telemetry
from sandlot_shared.runtime.crash_points import crash_point
from sandlot_shared.runtime.ids import new_id
from sandlot_shared.store import Store
from sandlot_shared.store.log.append import append
from sandlot_shared.store.projections import batches, layers, operations, sandboxes
from sandlot_shared.store.state import forks, variables

Parent = Sandbox | Batch

_AT_ONCE = 100
# If a child was created so close to now, another scheduler is taken to be creating the rest.
_STILL_CREATING = timedelta(seconds=1)


class Forker:
    """The request fixes the children's ids, so a repeated pass makes none of them twice."""

    def __init__(
        self, store: Store, step: Callable[[str, object], Awaitable[bool]], encryption_key: bytes
    ) -> None:
        self._store = store
        self._step = step
        self._encryption_key = encryption_key

    async def advance(self) -> None:
        forking: Sequence[Parent] = await sandboxes.at_stage(self._store, "children")
        for parent in (*forking, *await batches.running(self._store)):
            fork = parent.operations[0]
            assert isinstance(fork.options, ForkOptions)
            with (
                error_boundary(parent.id),
                telemetry.span("scheduler.fork", fork.traceparent, operation_id=fork.id),
            ):
                await self._advance(parent, fork.options.children)
        await self._delete_orphans()

    async def _advance(self, parent: Parent, children: Sequence[str]) -> None:
        # Each child's start leads here. The last to be created is mostly the last to start, so a
        # look at it saves reading a thousand.
        if any(not each.finished_at for each in await self._creates_of(children[-1:])):
            return
        found = await self._creates_of(children)
        creates = {operation.target_id: operation for operation in found}
        if missing := [child for child in children if child not in creates]:
            now = datetime.now(UTC)
            if all(abs(now - each.created_at) > _STILL_CREATING for each in found):
                await self._create(parent, missing)
        elif all(operation.finished_at for operation in found):
            result = _result([creates[child] for child in children])
            await self._step(parent.id, commands.FinishFork(parent.operations[0].id, result))

    async def _creates_of(self, children: Sequence[str]) -> list[wire.Operation]:
        create_ids = [sibling_id(Kind.OPERATION, child) for child in children]
        return await operations.load_many(self._store, create_ids)

    async def _create(self, parent: Parent, children: list[str]) -> None:
        store, key, fork = self._store, self._encryption_key, parent.operations[0]
        spec, options, layer_ids = _child_of(parent)
        env = await variables.load_env(store, key, fork.id)

        async def create(child: str) -> Failure | None:
            create_id = sibling_id(Kind.OPERATION, child)
            try:
                await append(
                    store,
                    sandboxes.SANDBOXES,
                    child,
                    commands.Create(
                        child, parent.tenant_id, spec, create_id, fork.traceparent, options
                    ),
                    actor=fork.actor,
                    is_new=True,
                    guards=[layers.borrow(parent.id, layer_id) for layer_id in layer_ids],
                    alongside=[
                        forks.record_child(fork.id, child),
                        *variables.save(key, child, env),
                    ],
                )
            except RequestError as refusal:
                return Failure(Cause.WRONG_STATE, refusal.message)
            return None

        for some in _slices(children):
            # This read follows that of the variables, which a cancel erases.
            if (await operations.load(store, parent.tenant_id, fork.id)).finished_at:
                return
            refusals = await all_at_once({child: create(child) for child in some})
            if refusal := next(filter(None, refusals), None):
                # A fork's child is refused only if its parent has just been deleted.
                if isinstance(parent, Batch):
                    await self._step(parent.id, Abort(refusal))
                return
            crash_point("scheduler.created_children")

    async def _delete_orphans(self) -> None:
        """The caller of a fork or a batch that has not succeeded learns of no child."""
        actors = dict(await forks.orphans(self._store))
        for some in _slices(list(actors)):
            deleted = await all_at_once({each: self._delete(each, actors[each]) for each in some})
            await forks.remove_children(self._store, deleted)

    async def _delete(self, child_id: str, actor: str | None) -> str:
        child = await sandboxes.load(self._store, child_id)
        if not child.ending:
            delete = commands.Request("delete", new_id(Kind.OPERATION, self._store.region))
            await append(
                self._store, sandboxes.SANDBOXES, child_id, delete, actor=actor, loaded=child
            )
        return child_id


def _child_of(parent: Parent) -> tuple[Spec, CreateOptions, list[str]]:
    """What each child is created with, and the layers that it borrows from the parent."""
    if isinstance(parent, Batch):
        assert parent.options
        return parent.options.child_spec, parent.options.create, list(parent.layer_uses)
    options, layer = parent.operations[0].options, parent.layer
    assert isinstance(options, ForkOptions) and layer
    spec = replace(options.child_spec, size=parent.spec.size, volumes=volumes.inherited(layer))
    return spec, CreateOptions(origin=layer), [layer.id]


def _result(creates: list[wire.Operation]) -> wire.ForkResult:
    """The messages are cut so that it fits a page. Each sandbox has its own whole."""
    length = wire.MAX_BODY_BYTES // 2 // len(creates)
    return wire.ForkResult(
        sandbox_ids=[each.target_id for each in creates if not each.error],
        errors=[
            wire.ChildError(each.target_id, error.code, error.message[:length], error.fault)
            for each in creates
            if (error := each.error)
        ],
    )


def _slices(ids: list[str]) -> Iterator[list[str]]:
    return (ids[at : at + _AT_ONCE] for at in range(0, len(ids), _AT_ONCE))

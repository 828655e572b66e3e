"""Commands carried out straight on a store."""

from sandlot_shared.domain.commands import Observe
from sandlot_shared.domain.events import Spec
from sandlot_shared.domain.id_kinds import Kind, sibling_id
from sandlot_shared.domain.placement import Place
from sandlot_shared.domain.sandbox import commands
from sandlot_shared.domain.sandbox.orders import order_for
from sandlot_shared.protocol.messages import Phase, Report
from sandlot_shared.runtime.ids import new_id
from sandlot_shared.store.log.append import append
from sandlot_shared.store.projections.sandboxes import SANDBOXES


async def create(store, **given):
    sandbox_id = new_id(Kind.SANDBOX, "local")
    spec = Spec(template="base", queue_timeout_s=1, **given)
    command = commands.Create(sandbox_id, "tn", spec, sibling_id(Kind.OPERATION, sandbox_id))
    await append(store, SANDBOXES, sandbox_id, command)
    return sandbox_id


def place_command(sandbox_id):
    return Place(sibling_id(Kind.OPERATION, sandbox_id), "w1")


async def request(store, sandbox_id, kind):
    command = commands.Request(kind, new_id(Kind.OPERATION, "local"))
    await append(store, SANDBOXES, sandbox_id, command)


async def start(store):
    """A sandbox that runs, as far as the record knows."""
    sandbox_id = await create(store)
    placed = (await append(store, SANDBOXES, sandbox_id, place_command(sandbox_id))).state
    order = order_for(placed)
    report = Report(
        sandbox_id=sandbox_id,
        epoch=order.epoch,
        version=order.version,
        phase=Phase.RUNNING,
        instance=order.instance,
        source="boot",
    )
    await append(store, SANDBOXES, sandbox_id, Observe("w1", report))
    return sandbox_id

"""Commands carried out straight on a store."""

from sandlot_shared.events import Spec
from sandlot_shared.id_kinds import Kind, sibling_id
from sandlot_shared.ids import new_id
from sandlot_shared.lifecycle import commands
from sandlot_shared.lifecycle.orders import order_for
from sandlot_shared.messages import Phase, Report
from sandlot_shared.store import streams


async def create(store, is_awaited=False, **given):
    sandbox_id = new_id(Kind.SANDBOX, "local")
    spec = Spec(template="base", queue_timeout_s=1, **given)
    command = commands.Create(sandbox_id, "tn", spec, sibling_id(Kind.OPERATION, sandbox_id))
    await streams.execute(store, sandbox_id, command, is_awaited=is_awaited)
    return sandbox_id


def place_command(sandbox_id):
    return commands.Place(sibling_id(Kind.OPERATION, sandbox_id), "w1")


async def request(store, sandbox_id, kind, is_awaited=False):
    command = commands.Request(kind, new_id(Kind.OPERATION, "local"))
    await streams.execute(store, sandbox_id, command, is_awaited=is_awaited)


async def start(store):
    """A sandbox that runs, as far as the record knows."""
    sandbox_id = await create(store)
    placed = (await streams.execute(store, sandbox_id, place_command(sandbox_id))).sandbox
    order = order_for(placed)
    report = Report(
        sandbox_id=sandbox_id,
        epoch=order.epoch,
        version=order.version,
        phase=Phase.RUNNING,
        instance=order.instance,
        source="boot",
    )
    await streams.execute(store, sandbox_id, commands.Observe("w1", report))
    return sandbox_id

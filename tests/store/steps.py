"""Commands carried out straight on a store."""

from sandlot_shared.events import Spec
from sandlot_shared.id_kinds import Kind, sibling_id
from sandlot_shared.ids import new_id
from sandlot_shared.lifecycle import commands
from sandlot_shared.store import streams


async def create(store, **given):
    sandbox_id = new_id(Kind.SANDBOX, "local")
    spec = Spec(template="base", queue_timeout_s=1, **given)
    command = commands.Create(sandbox_id, "tn", spec, sibling_id(Kind.OPERATION, sandbox_id))
    await streams.execute(store, sandbox_id, command)
    return sandbox_id


def place_command(sandbox_id):
    return commands.Place(sibling_id(Kind.OPERATION, sandbox_id), "w1")


async def request(store, sandbox_id, kind):
    command = commands.Request(kind, new_id(Kind.OPERATION, "local"))
    await streams.execute(store, sandbox_id, command)

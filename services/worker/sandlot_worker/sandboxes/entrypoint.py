"""Starts the entrypoint of a sandbox's image, as a command like any other."""

import structlog

from sandlot_shared.domain.errors import Cause, Failed, RequestError
from sandlot_shared.domain.id_kinds import Kind, sibling_id
from sandlot_shared.protocol.messages import Order
from sandlot_shared.runtime import keys
from sandlot_worker.agent import AgentDisconnected
from sandlot_worker.builds.entrypoint import Entrypoint
from sandlot_worker.builds.guest import Guest
from sandlot_worker.microvm.machine import Machine
from sandlot_worker.sandboxes.command_log import CommandLog

log = structlog.get_logger()


async def start_entrypoint(
    order: Order, machine: Machine, commands: CommandLog, worker_key: bytes
) -> None:
    """Safe to repeat: the command's id derives from the instance, and a guest starts an id once."""
    sealed, guest = order.sealed_env, Guest(machine.agent)
    env = keys.open_env(worker_key, order.sandbox_id, sealed) if sealed else {}
    try:
        if (entrypoint := await Entrypoint.read(guest)).argv:
            command = entrypoint.command(sibling_id(Kind.COMMAND, machine.instance), env)
            await guest.call(command)
            commands.started_unread(machine, command)
    except (RequestError, AgentDisconnected) as error:
        if order.start and order.start.is_create:
            message = f"the image's entrypoint cannot be started: {error}"
            raise Failed(Cause.START_FAILED, message) from error
        # A boot may be the only way back to a sandbox's files, so this must not fail it.
        log.warning("an entrypoint was not started", why=str(error))

"""Exercises a guest, so that its first real command is as fast as its tenth.

Before a base snapshot is saved, this fills the guest's page cache. In a clone it faults in the
shared memory and, under emulation, has the code translated.

The guest may be a tenant's template, with any image and with processes running. So the warm-up
changes nothing that they can rely on, and skips each step that the guest cannot do.
"""

import asyncio
import re
import secrets
from contextlib import aclosing, suppress

from sandlot_shared.domain.errors import RequestError
from sandlot_shared.protocol import calls
from sandlot_worker.agent import AgentClient
from sandlot_worker.microvm.host.cgroups import Priority
from sandlot_worker.microvm.machine import Machine

# A busy host would starve a clone at background priority. After this long it gets the normal one.
REFILL_BACKGROUND_S = 4

# The agent's Python specialises code only once it has run a few times.
_ROUNDS = 3
# The guest cleans up after a command's exit. If it were paused at once, it would do that during
# the create that claims it.
_SETTLE_S = 0.03
# A new sandbox's first call, and the worker's two watches on its commands.
_CONNECTIONS = 3
# Through these, a template's variables would have any command run the template's own code.
_NO_HOOKS = {"BASH_ENV": "", "LD_PRELOAD": "", "LD_AUDIT": ""}
_HOSTNAME_FILE = b"/proc/sys/kernel/hostname"
_HOSTNAME_LINE = re.compile(rb"([\w.-]{1,64})\n")


async def prepare_for_pool(clone: Machine) -> None:
    """Does all that a create would otherwise wait for, and leaves the clone paused."""
    await clone.agent.prepare(None, reseed=True)
    await warm_up(clone)
    clone.resources.set_priority(Priority.NORMAL)
    clone.resources.network.queue_egress()


async def warm_up(machine: Machine) -> None:
    """Goes through a claim and some first commands, and leaves the machine paused."""
    agent = machine.agent
    # Each round gives the guest the name that it has, since a process may take a new name as the
    # sign that its sandbox has been created.
    hostname = await _read_hostname(agent)
    for _ in range(_ROUNDS):
        await machine.run_and_prepare(hostname)
        await _run(agent, shell="echo warm-up; /bin/true")
        await _run(agent, argv=["true"])
        await _run(agent, shell="true")
        await _open_connections(agent)
        await asyncio.sleep(_SETTLE_S)
        await machine.set_paused(True)


async def _read_hostname(agent: AgentClient) -> str | None:
    """None if the guest has no ordinary one."""
    with suppress(RequestError):
        async with aclosing(agent.call(calls.ReadFile(_HOSTNAME_FILE, "root"))) as answers:
            async for answer in answers:
                if isinstance(answer, calls.Chunk):
                    line = _HOSTNAME_LINE.fullmatch(answer.data)
                    return line[1].decode() if line else None
    return None


async def _run(agent: AgentClient, shell: str | None = None, argv: list[str] | None = None) -> None:
    """The id is not a command's id, so the command shows in no list and in no history."""
    name = f"warm-up-{secrets.token_hex(8)}"
    start = calls.StartCommand(name, "", shell=shell, argv=argv, env=_NO_HOOKS, attach=True)
    await _call(agent, start)


async def _open_connections(agent: AgentClient) -> None:
    """Calls that overlap get a connection each, which the client keeps for later calls."""
    finds_nothing = calls.ListCommands("warm-up")
    await asyncio.gather(*(_call(agent, finds_nothing) for _ in range(_CONNECTIONS)))


async def _call(agent: AgentClient, call: calls.Call) -> None:
    with suppress(RequestError):
        async for _ in agent.call(call):
            pass

"""Exercises a guest, so that its first real command is as fast as its tenth.

Before a base is saved, this fills the guest's page cache. In a clone it faults in the shared
memory and, under emulation, translates the code.
"""

import asyncio
import secrets

from sandlot_shared import calls
from sandlot_shared.errors import Cause, Failed
from sandlot_worker.agent import AgentClient
from sandlot_worker.machines.machine import Machine

# One round for each, since the guest's Python specialises code only once it has run a few times.
# The lengths differ because growing and shrinking a file take different paths in the kernel.
_HOSTNAMES = ("sandlot-rehearses-a-long-hostname", "sandlot", "sandlot-rehearses")
# The guest tidies up after a command's exit. Paused at once, it would do so in a create's time.
_SETTLE_S = 0.03


async def rehearse(machine: Machine) -> None:
    """Leaves the machine paused."""
    agent = machine.agent
    for hostname in _HOSTNAMES:
        await machine.run_and_prepare(hostname)
        await _run(agent, shell="echo rehearsal; /bin/true")
        await _run(agent, argv=["true"])
        await _run(agent, shell="true")
        await asyncio.sleep(_SETTLE_S)
        await machine.set_paused(True)


async def _run(agent: AgentClient, shell: str | None = None, argv: list[str] | None = None) -> None:
    name = f"rehearsal-{secrets.token_hex(8)}"
    start = calls.StartCommand(id=name, fingerprint="", shell=shell, argv=argv, attach=True)
    async for answer in agent.call(start):
        if isinstance(answer, calls.Exit) and answer.exit_code != 0:
            raise Failed(Cause.START_FAILED, f"the guest cannot run `true`: {answer}")

"""Runs the program with which a root disk starts its daemons, as that of `docker` does."""

import secrets
from contextlib import suppress

import structlog

from sandlot_shared.domain.built_ins import BOOT_SCRIPT_TIMEOUT_S
from sandlot_shared.domain.errors import Cause, Failed, RequestError
from sandlot_shared.protocol import calls
from sandlot_worker.microvm.guest_image.contents import BOOT_SCRIPT, CONTENTS
from sandlot_worker.microvm.machine import Machine
from sandlot_worker.microvm.starter import starting

_NOT_FOUND = 127
# The guest ends the script at its timeout. The host waits this much longer to hear of that.
_GRACE_S = 30

log = structlog.get_logger()


async def run_on_built_in(machine: Machine, template: str) -> None:
    """Raises `Failed`, and destroys the machine, unless the template's daemons are ready."""
    if BOOT_SCRIPT[1:] in CONTENTS[template].files:
        async with starting(machine, BOOT_SCRIPT_TIMEOUT_S + _GRACE_S):
            if (end := await _run(machine)).exit_code != 0:
                why = f"exited with {end.exit_code}" if end.outcome == "exited" else end.outcome
                message = f"{BOOT_SCRIPT} {why}; does {template} have enough memory_mib?"
                raise Failed(Cause.START_FAILED, message)


async def run_on_tenants_disk(machine: Machine) -> None:
    """A script that fails does not fail the boot, or the disk's files would be out of reach."""
    async with starting(machine, BOOT_SCRIPT_TIMEOUT_S + _GRACE_S):
        with suppress(RequestError):
            if (end := await _run(machine)).exit_code not in (0, _NOT_FOUND):
                log.info("a boot script failed", outcome=end.outcome, exit_code=end.exit_code)


async def _run(machine: Machine) -> calls.Exit:
    """The id is not a command's id, so the script shows in no list and in no history."""
    call = calls.StartCommand(
        f"boot-{secrets.token_hex(8)}",
        "",
        argv=[BOOT_SCRIPT],
        cwd="/",
        user="root",
        timeout_s=BOOT_SCRIPT_TIMEOUT_S,
        attach=True,
    )
    (end,) = [each async for each in machine.agent.call(call) if isinstance(each, calls.Exit)]
    return end

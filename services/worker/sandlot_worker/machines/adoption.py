"""Takes over what an earlier worker process left."""

import asyncio
import shutil

from sandlot_shared.errors import Cause, Failed
from sandlot_shared.sizes import Size
from sandlot_worker.host.blocking import in_thread
from sandlot_worker.machines.images import remove_other_images
from sandlot_worker.machines.machine import Machine
from sandlot_worker.machines.parts import Parts
from sandlot_worker.machines.records import MachineFiles
from sandlot_worker.machines.starter import Starter
from sandlot_worker.vmm.interface import VmmError

_ATTACH_TIMEOUT_S = 30


async def adopt_machines(starter: Starter) -> list[Machine]:
    """Machines that no sandbox claimed are cleared away."""
    claimed = []
    for files in MachineFiles.all_in(starter.layout):
        if files.id in starter.machines:
            continue
        if files.sandbox_id():
            claimed.append(files)
        else:
            await in_thread(files.end_vmm)
            await in_thread(files.erase)
    for draft in list(starter.layout.drafts.iterdir()):
        if draft.name not in starter.machines:
            await in_thread(shutil.rmtree, draft, ignore_errors=True)
    await in_thread(remove_other_images, starter.layout, starter.image)
    return await asyncio.gather(*(_adopt(starter, files) for files in claimed))


async def _adopt(starter: Starter, files: MachineFiles) -> Machine:
    # A power cut may have taken the record and spared the disk, which is still the sandbox's.
    record = files.record() or starter.new_record(files, Size(), "boot", None)
    machine = starter.hold(Parts(files, record))
    machine.sandbox_id, machine.instance = files.sandbox_id() or "", files.instance()
    await in_thread(machine.parts.lineage.load)
    why = "the VM ended while no worker was running"
    if process := machine.parts.find_again():
        try:
            async with asyncio.timeout(_ATTACH_TIMEOUT_S):
                machine.take_control(await starter.vmm.attach(machine.parts.cell, process))
            return machine
        except (VmmError, TimeoutError):
            why = "the VMM did not answer the worker that came to adopt it"
    await machine.end(Failed(Cause.VM_LOST, why))
    return machine

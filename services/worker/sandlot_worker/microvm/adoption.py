"""Takes over the VMs that the previous worker process left."""

import asyncio
import shutil

from sandlot_shared.domain.errors import Cause, Failed
from sandlot_shared.domain.sizes import Size
from sandlot_worker.microvm.host.blocking import in_thread
from sandlot_worker.microvm.machine import Machine
from sandlot_worker.microvm.records import MachineFiles
from sandlot_worker.microvm.resources import MachineResources
from sandlot_worker.microvm.starter import Starter
from sandlot_worker.microvm.vmm.interface import VmmError

_ATTACH_TIMEOUT_S = 30


async def adopt_machines(starter: Starter) -> list[Machine]:
    """Returns the claimed machines, and erases unclaimed ones and drafts."""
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
    return await asyncio.gather(*(_adopt(starter, files) for files in claimed))


async def _adopt(starter: Starter, files: MachineFiles) -> Machine:
    # A power cut may have lost the record but not the disk, which still belongs to the sandbox.
    record = files.record() or starter.new_record(files, Size(), "boot", None)
    machine = starter.track(MachineResources(files, record))
    machine.sandbox_id, machine.instance = files.sandbox_id() or "", files.instance()
    await in_thread(machine.resources.lineage.load)
    for drive in machine.resources.drives:
        await in_thread(drive.load)
    why = "the VM ended while no worker was running"
    if process := machine.resources.reattach():
        try:
            async with asyncio.timeout(_ATTACH_TIMEOUT_S):
                machine.take_control(await starter.vmm.attach(machine.resources.for_vmm, process))
            return machine
        except (VmmError, TimeoutError):
            why = "the VMM did not answer the worker that came to adopt it"
    await machine.end(Failed(Cause.VM_LOST, why))
    return machine

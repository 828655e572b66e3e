"""Puts volumes into a machine's spare drives, and has its guest mount and flush them."""

import asyncio
from collections.abc import Sequence

from sandlot_shared.domain.errors import Cause, Code, Failed, RequestError
from sandlot_shared.protocol.layers import DISK_FILE, LayerCache
from sandlot_shared.protocol.messages import VolumeOrder
from sandlot_worker.agent import AgentDisconnected
from sandlot_worker.microvm.host.blocking import in_thread
from sandlot_worker.microvm.layers.lineage import Ancestry, Inheritance
from sandlot_worker.microvm.machine import Machine
from sandlot_worker.microvm.starter import starting
from sandlot_worker.microvm.volumes.drive import VolumeSource

_MOUNT_TIMEOUT_S = 120
_FLUSH_TIMEOUT_S = 45


class VolumeMissing(Exception):
    """A volume's layer is not in the layer cache. Fetch it and try again."""

    def __init__(self, layer_id: str) -> None:
        super().__init__(layer_id)
        self.layer_id = layer_id


def find_sources(
    volumes: Sequence[VolumeOrder], layer_cache: LayerCache, earlier: Machine | None = None
) -> list[VolumeSource]:
    """What an `earlier` machine has on its drives comes first, since it may not be committed."""
    left = dict(enumerate(earlier.resources.drives if earlier else ()))
    sources = []
    for number, volume in enumerate(volumes):
        drive, layer_id = left.get(number), volume.layer_id
        is_current = drive and (not volume.read_only or drive.lineage.ancestry.parent == layer_id)
        if drive and drive.size_bytes and is_current:
            sources.append(VolumeSource(volume, drive.file, drive.lineage.for_same_disk("")))
        elif layer_id is None:
            sources.append(VolumeSource(volume, None, Inheritance(Ancestry(), [])))
        elif layer_cache.has(layer_id, memory=False):
            folder = layer_cache.folder(layer_id)
            inheritance = Inheritance(Ancestry(parent=layer_id), [folder])
            sources.append(VolumeSource(volume, folder / DISK_FILE, inheritance))
        else:
            raise VolumeMissing(layer_id)
    return sources


async def mount_volumes(machine: Machine, sources: Sequence[VolumeSource]) -> None:
    """Safe to repeat. The machine must be running, and is destroyed if this raises `Failed`."""
    if not sources:
        return
    if len(sources) > len(machine.resources.drives):
        await machine.destroy()
        raise Failed(
            Cause.MOUNT_FAILED,
            "an earlier release saved its template or snapshot, with no drives for volumes; "
            'build the template again, or start from the snapshot with "memory": false',
        )
    try:
        async with starting(machine, _MOUNT_TIMEOUT_S):
            for number, source in enumerate(sources):
                await _mount(machine, number, source)
    except Failed as failure:
        refusal = failure.__cause__
        if isinstance(refusal, RequestError) and refusal.code != Code.GUEST_ERROR:
            message = f"a volume cannot be mounted: {refusal.message}"
            raise Failed(Cause.MOUNT_FAILED, message) from refusal
        raise


async def flush_volumes(machine: Machine, volumes: Sequence[VolumeOrder]) -> None:
    """Has a running guest write out what it holds for its writable volumes. Raises `Failed`."""
    try:
        async with asyncio.timeout(_FLUSH_TIMEOUT_S):
            for number, volume in enumerate(volumes):
                if not volume.read_only:
                    await machine.agent.flush_volume(number)
    except (TimeoutError, AgentDisconnected, RequestError) as error:
        why = str(error) or f"it took over {_FLUSH_TIMEOUT_S} s"
        message = f"the guest did not write out its volumes' files: {why}"
        raise Failed(Cause.GUEST_UNRESPONSIVE, message) from error


async def _mount(machine: Machine, number: int, source: VolumeSource) -> None:
    drive, volume = machine.resources.drives[number], source.volume
    await in_thread(drive.fill, source)
    await machine.vm.announce_size(drive.name, size_bytes := drive.size_bytes)
    await machine.agent.mount_volume(number, size_bytes, volume.path, volume.read_only)

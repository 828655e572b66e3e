"""Starts a machine from a built-in template: from a base snapshot if there is one, or by a boot."""

from collections.abc import Awaitable, Callable

import structlog

from sandlot_shared.domain.built_ins import BUILT_INS
from sandlot_shared.domain.errors import Cause, Failed
from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol.wire import DEFAULT_TEMPLATE
from sandlot_worker.microvm import boot_script
from sandlot_worker.microvm.guest_image.tools import Progress
from sandlot_worker.microvm.layers.bases import BaseSnapshots
from sandlot_worker.microvm.machine import Machine
from sandlot_worker.microvm.root_disks import RootDisk, RootDisks
from sandlot_worker.microvm.starter import RESTORE_TIMEOUT_S, Starter, starting

_Finish = Callable[[Machine], Awaitable[Machine]]

log = structlog.get_logger()


class Launcher:
    def __init__(
        self,
        starter: Starter,
        root_disks: RootDisks,
        bases: BaseSnapshots,
        is_low: Callable[[], bool],
    ) -> None:
        """While the host is low on disk or memory, no base snapshot is built."""
        self._starter = starter
        self._root_disks = root_disks
        self._bases = bases
        self._is_low = is_low

    def has_base(self, size: Size, template: str) -> bool:
        return self._bases.find(template, size) is not None

    async def start(
        self, template: str, size: Size, progress: Progress, finish: _Finish
    ) -> Machine:
        if size.disk_mib < (least_mib := BUILT_INS[template].min_disk_mib):
            raise Failed(Cause.START_FAILED, f"{template} needs a disk_mib of {least_mib} or more")
        root = await self.prepare(template, size, progress)
        return await self._clone(template, size, finish) or await self._boot(root, size, finish)

    async def prepare(self, template: str, size: Size, progress: Progress) -> RootDisk:
        root = await self._root_disks.ensure(template, progress)
        # `base` boots so quickly that a size of it gets a snapshot only at its second use.
        if not (template == DEFAULT_TEMPLATE or self.has_base(size, template) or self._is_low()):
            await self._bases.build_at_first_use(root, size, progress)
        return root

    async def _clone(self, template: str, size: Size, finish: _Finish) -> Machine | None:
        """Restores a clone of the base snapshot. Returns None if there is none, or if it fails."""
        if not self.has_base(size, template):
            return None
        async with self._starter.restore_semaphore:
            if (base := self._bases.find(template, size)) is None:
                return None
            try:
                async with self._bases.clone(base, "base_snapshot") as machine:
                    return await finish(machine)
            except Failed as failure:
                log.warning("a restore failed", base=base.digest, why=failure.message)
                return None

    async def _boot(self, root: RootDisk, size: Size, finish: _Finish) -> Machine:
        if root.template == DEFAULT_TEMPLATE and not self._is_low():
            self._bases.count_boot(root, size)
        had_base = self.has_base(size, root.template)
        async with self._starter.boot_semaphore:
            # In a burst, the base snapshot may have been built while this launch waited to boot.
            if not had_base and (restored := await self._clone(root.template, size, finish)):
                return restored
            machine = await self._starter.boot_new(size, root.path, root.inheritance)
            await boot_script.run_on_built_in(machine, root.template)
            async with starting(machine, RESTORE_TIMEOUT_S):
                return await finish(machine)

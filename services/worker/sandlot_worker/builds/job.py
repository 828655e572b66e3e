"""The state of one build, which its source and its finish share."""

import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from sandlot_shared.domain.recipes import Recipe
from sandlot_shared.protocol.messages import Order
from sandlot_shared.runtime import keys
from sandlot_shared.runtime.activity_buffer import ActivityBuffer
from sandlot_worker.builds.cache import StepCache, key_of
from sandlot_worker.builds.defaults import Defaults
from sandlot_worker.builds.guest import Guest
from sandlot_worker.builds.log import BuildLog
from sandlot_worker.builds.uploads import Uploads
from sandlot_worker.egress.controller import EgressController
from sandlot_worker.microvm.host.blocking import in_thread
from sandlot_worker.microvm.machine import Machine
from sandlot_worker.microvm.root_disks import RootDisk
from sandlot_worker.microvm.vm_host import VmHost


@dataclass(frozen=True)
class BuildServices:
    """What all builds on this worker share."""

    host: VmHost
    egress: EgressController
    activity: ActivityBuffer
    cache: StepCache
    uploads: Uploads
    worker_key: bytes
    fetch_secrets: Callable[[str], Awaitable[dict[str, str] | None]]
    private_registries: list[str]
    region: str


class FirstDisk(NamedTuple):
    """The disk that a build starts from. It stays in the cache until the build ends."""

    key: str
    path: Path | None
    defaults: Defaults
    built_in: RootDisk | None = None
    """Set if the disk is a built-in template's."""


class BuildJob:
    def __init__(self, services: BuildServices, order: Order, recipe: Recipe) -> None:
        self.services, self.order, self.recipe = services, order, recipe
        self.log = BuildLog(partial(services.activity.add_rate_limited, order.sandbox_id))
        self.scratch = services.host.layout.drafts / f"build-{order.sandbox_id}"
        self.cleanup = AsyncExitStack()
        # The step that a failure names, and the time since which it reports denied connections.
        self.step, self.step_began_at = "", time.monotonic()
        # The build's one VM. It is destroyed unless the build succeeds.
        self.machine: Machine | None = None

    @property
    def guest(self) -> Guest:
        assert self.machine is not None
        return Guest(self.machine.agent)

    def begin(self, step: str, note: str = "") -> None:
        self.step, self.step_began_at = step, time.monotonic()
        self.log.write_line(step + note)

    def arguments(self) -> dict[str, str]:
        order, key = self.order, self.services.worker_key
        return keys.open_env(key, order.sandbox_id, order.sealed_env) if order.sealed_env else {}

    def cache_key(self, content: str) -> str:
        # Keys include the tenant, because its steps may fetch private data and its login may open a
        # private image.
        return key_of((self.order.tenant_id, self.order.size.disk_mib), content)

    async def use(self, machine: Machine) -> None:
        """Makes `machine` the build's VM, under the build's network policy."""
        self.machine = machine
        await machine.agent.prepare(self.order.sandbox_id)
        await self.services.egress.enforce(self.order, machine.resources.network)

    async def cached_disk(
        self, digest: str, make: Callable[[Path, int], Awaitable[Defaults]], form: str = ""
    ) -> FirstDisk:
        """Gets a disk from the cache, where `make(path, size_mib)` puts it if it is missing.

        `form` sets apart a file that holds the same image, but is no disk.
        """
        cache = self.services.cache
        self.cleanup.enter_context(cache.pinned(key := self.cache_key(digest + form)))
        async with cache.lock(key):
            is_cached = cache.disk(key) is not None
            self.log.write_line(f"{digest} ({'cached' if is_cached else 'fetching'})")
            if not is_cached:
                disk, draft = self.scratch / "disk", self.scratch / "kept"
                defaults = await make(disk, self.order.size.disk_mib)
                await in_thread(cache.keep, self.order.tenant_id, key, disk, draft, defaults)
                disk.unlink()
        return FirstDisk(key, cache.disk(key), cache.defaults(key))

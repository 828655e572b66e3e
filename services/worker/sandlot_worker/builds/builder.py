"""Takes a recipe from its image to a running machine."""

import asyncio
import shutil
import tarfile
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from sandlot_shared import keys
from sandlot_shared.dockerfile import WITHOUT_EFFECT, DockerfileError
from sandlot_shared.errors import Cause, Failed, Refusal
from sandlot_shared.images import parse_image
from sandlot_shared.messages import Order
from sandlot_shared.recipes import Recipe, Step
from sandlot_worker.agent import AgentDisconnected
from sandlot_worker.builds import plan
from sandlot_worker.builds.cache import StepCache, key_of
from sandlot_worker.builds.context import Context
from sandlot_worker.builds.doing import Hands
from sandlot_worker.builds.log import BuildLog
from sandlot_worker.builds.pulling import Puller
from sandlot_worker.builds.uploads import Uploads
from sandlot_worker.egress.warden import Warden
from sandlot_worker.guest_image import science
from sandlot_worker.host.blocking import in_thread
from sandlot_worker.host.files import copy_sparse
from sandlot_worker.host.programs import HostError
from sandlot_worker.journal import Journal
from sandlot_worker.lease import Lease
from sandlot_worker.machines import Host, Machine

_SHOWN_CHARACTERS = 200
# So that the log is in the history before the build's end is.
_LOG_LEAD_S = 0.3


@dataclass(frozen=True)
class Workshop:
    """What the builds of one worker share."""

    host: Host
    warden: Warden
    lease: Lease
    journal: Journal
    cache: StepCache
    uploads: Uploads
    worker_key: bytes
    fetch_secrets: Callable[[str], Awaitable[dict[str, str] | None]]
    private_registries: list[str]
    region: str

    async def build(self, order: Order, recipe: Recipe, instance: str) -> Machine:
        """After `Failed` or a cancellation, nothing is left but what the cache has gained."""
        return await _Build(self, order, recipe).run(instance)


class _Build:
    def __init__(self, shop: Workshop, order: Order, recipe: Recipe) -> None:
        self._shop, self._order, self._recipe = shop, order, recipe
        self._log = BuildLog(partial(shop.journal.note, order.sandbox_id))
        self._scratch = shop.host.layout.drafts / f"build-{order.sandbox_id}"
        self._place, self._began_at = "", time.monotonic()
        self._machine: Machine | None = None

    async def run(self, instance: str) -> Machine:
        try:
            async with AsyncExitStack() as held:
                self._scratch.mkdir(0o700, exist_ok=True)
                held.push_async_callback(in_thread, shutil.rmtree, self._scratch, True)
                machine = await self._build_in_time(held)
            machine.claim(self._order.sandbox_id, instance)
            self._machine = None
            return machine
        except (Failed, Refusal, AgentDisconnected, HostError, OSError) as error:
            failure = await self._failure(error)
            self._log.flush()
            await asyncio.sleep(_LOG_LEAD_S)
            raise failure from error
        except (DockerfileError, tarfile.TarError) as error:
            what = (
                "the context is not a tar archive: " if isinstance(error, tarfile.TarError) else ""
            )
            raise Failed(Cause.BUILD_FAILED, f"{what}{error}") from error
        finally:
            self._log.flush()
            self._shop.cache.trim()
            if self._machine:
                await self._machine.destroy()

    async def _build_in_time(self, held: AsyncExitStack) -> Machine:
        try:
            async with asyncio.timeout(self._recipe.timeout_s):
                return await self._build(held)
        except TimeoutError:
            message = f"the build took more than {self._recipe.timeout_s:g} s"
            raise Failed(Cause.BUILD_FAILED, message) from None

    async def _build(self, held: AsyncExitStack) -> Machine:
        shop, order, recipe = self._shop, self._order, self._recipe
        upload = await shop.uploads.wait_for(order.sandbox_id) if recipe.upload else None
        context = None
        if upload and recipe.upload == "context":
            context = await in_thread(Context, upload)
            held.callback(context.close)
        if layer_id := order.start and order.start.layer_id:
            # Its defaults are on its disk, so it boots before its steps are known: no cache.
            self._machine = await shop.host.boot_layer_for_build(order.size, layer_id)
            await self._machine.agent.prepare(order.sandbox_id)
            key, disk = "", None
            defaults = await Hands(self._machine.agent, self._log, None).take_over()
        else:
            key, disk, defaults = await self._origin(held, upload)
        is_of_base = disk is None
        sealed = order.sealed_env
        arguments = keys.open_env(shop.worker_key, order.sandbox_id, sealed) if sealed else {}

        steps, cached = [], 0
        for step, action in plan.actions(recipe, defaults, arguments):
            if action and not layer_id:
                self._place = _label(step)
                content = None
                if context and isinstance(action, plan.Copy):
                    content = await in_thread(context.digest, action)
                key = key_of(key, action, content)
            steps.append((step, action, key))
            if action and key and recipe.use_cache and (found := shop.cache.disk(key)):
                disk, cached = found, len(steps)
                held.enter_context(shop.cache.pinned(key))

        self._place = ""
        if (machine := self._machine) is None:
            machine = self._machine = await shop.host.start_for_build(order.size, disk, is_of_base)
            await machine.agent.prepare(order.sandbox_id)
        await shop.warden.enforce(order, machine.parts.cell.network)
        hands = Hands(machine.agent, self._log, context)
        for number, (step, action, key) in enumerate(steps):
            note = " (has no effect here)" * (step.instruction in WITHOUT_EFFECT)
            self._begin(_label(step), " (cached)" if action and number < cached else note)
            if action and number >= cached:
                await hands.do(action)
                if key:
                    await self._keep(machine, key)
        self._place = ""
        await hands.set_defaults(defaults, recipe.start)
        if recipe.start or recipe.ready:
            self._begin("starting")
            await hands.start(recipe.start, recipe.ready, recipe.ready_timeout_s, shop.region)
        return machine

    async def _origin(
        self, held: AsyncExitStack, upload: Path | None
    ) -> tuple[str, Path | None, plan.Defaults]:
        """Its key, its disk unless that is the base template's, and its defaults."""
        shop, recipe = self._shop, self._recipe
        # A tenant's steps may fetch what is its own alone, and its login may open an image.
        own = (self._order.tenant_id, self._order.size.disk_mib)
        puller = Puller(
            self._scratch, shop.host.image.architecture.debian_name, shop.private_registries
        )
        make_disk: Callable[[Path, int], Awaitable[plan.Defaults]] = puller.make_disk
        if recipe.image:
            self._log.say(f"FROM {recipe.image}")
            digest = await puller.find(parse_image(recipe.image), await self._login())
        elif upload and recipe.upload == "image":
            digest = await puller.find_in_archive(upload)
        elif recipe.built_in == "base-science":
            self._log.say("FROM base-science (built from Debian's archive at its first use)")
            digest = (rootfs := await science.ensure_apart()).parent.name
            make_disk = partial(_copy_disk, rootfs)
        else:
            return key_of(own, shop.host.image.digest), None, plan.Defaults()
        held.enter_context(shop.cache.pinned(key := key_of(own, digest)))
        async with shop.cache.lock(key):
            is_cached = shop.cache.disk(key) is not None
            self._log.say(f"{digest} ({'cached' if is_cached else 'fetching'})")
            if not is_cached:
                disk, draft = self._scratch / "disk", self._scratch / "kept"
                defaults = await make_disk(disk, self._order.size.disk_mib)
                await in_thread(shop.cache.keep, key, disk, draft, defaults)
        return key, shop.cache.disk(key), shop.cache.defaults(key)

    async def _login(self) -> str | None:
        if (name := self._recipe.registry_secret) is None:
            return None
        values = await self._shop.fetch_secrets(self._order.sandbox_id) or {}
        if name not in values:
            raise Failed(Cause.BUILD_FAILED, f"the secret {name} cannot be had")
        return f"{self._recipe.registry_user}:{values[name]}"

    async def _keep(self, machine: Machine, key: str) -> None:
        await machine.agent.sync()
        await machine.pause()
        await in_thread(
            self._shop.cache.keep, key, machine.parts.files.disk, self._scratch / "kept"
        )
        await machine.resume()
        self._shop.cache.trim()

    def _begin(self, place: str, note: str = "") -> None:
        self._place, self._began_at = place, time.monotonic()
        self._log.say(place + note)

    async def _failure(self, error: Exception) -> Failed:
        if isinstance(error, OSError | HostError):
            return Failed(Cause.WORKER_ERROR, f"the worker cannot build: {error}")
        if isinstance(error, AgentDisconnected) and self._machine:
            await asyncio.wait([self._machine.ended], timeout=2)
            error = self._machine.ended.result() if self._machine.ended.done() else error
        denied = self._shop.warden.denials_since(self._order.sandbox_id, self._began_at)
        lines = [
            ": ".join(filter(None, (self._place, str(error)))),
            self._log.tail.rstrip(),
            *(f"denied {each.host}: {each.rule}" for each in denied),
            *dict.fromkeys(
                f"to let it through, allow {each.allow}" for each in denied if each.allow
            ),
        ]
        cause = error.cause if isinstance(error, Failed) else Cause.BUILD_FAILED
        return Failed(cause, "\n".join(filter(None, lines)))


async def _copy_disk(source: Path, disk: Path, size_mib: int) -> plan.Defaults:
    if size_mib < science.DISK_MIB:
        raise Failed(Cause.BUILD_FAILED, f"it needs a disk_mib of {science.DISK_MIB} or more")
    await in_thread(copy_sparse, source, disk)
    return plan.Defaults()


def _label(step: Step) -> str:
    return f"line {step.line}: {step.instruction} {' '.join(step.text.split())}"[:_SHOWN_CHARACTERS]

"""Runs a build: gets the first disk, boots it, runs the steps, and waits until it is ready."""

import asyncio
import errno
import shutil
import tarfile
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from sandlot_shared.domain.dockerfile import WITHOUT_EFFECT, DockerfileError
from sandlot_shared.domain.errors import Cause, Failed, RequestError
from sandlot_shared.domain.images import parse_image
from sandlot_shared.domain.recipes import Recipe, Step
from sandlot_shared.protocol.messages import Order
from sandlot_shared.runtime import keys, tar
from sandlot_shared.runtime.activity_buffer import ActivityBuffer
from sandlot_worker.agent import AgentDisconnected
from sandlot_worker.builds import plan
from sandlot_worker.builds.cache import StepCache, key_of
from sandlot_worker.builds.context import Context
from sandlot_worker.builds.executor import StepExecutor
from sandlot_worker.builds.log import BuildLog
from sandlot_worker.builds.puller import Puller
from sandlot_worker.builds.uploads import Uploads
from sandlot_worker.egress.controller import EgressController
from sandlot_worker.microvm.guest_image import science
from sandlot_worker.microvm.host.blocking import in_thread
from sandlot_worker.microvm.host.files import copy_sparse
from sandlot_worker.microvm.host.programs import HostError
from sandlot_worker.microvm.machine import Machine
from sandlot_worker.microvm.vm_host import VmHost

_SHOWN_CHARACTERS = 200
# A failed build waits this long, so that its log is recorded before its failure is.
_LOG_LEAD_S = 0.3


@dataclass(frozen=True)
class Builder:
    """What all builds on this worker share. Each call of `build` runs one `_Build`."""

    host: VmHost
    egress: EgressController
    activity: ActivityBuffer
    cache: StepCache
    uploads: Uploads
    worker_key: bytes
    fetch_secrets: Callable[[str], Awaitable[dict[str, str] | None]]
    private_registries: list[str]
    region: str

    async def build(self, order: Order, recipe: Recipe, instance: str) -> Machine:
        """Returns the running, claimed machine, which a later order captures.

        After `Failed` or a cancellation, nothing is left but new entries in the step cache.
        """
        return await _Build(self, order, recipe).run(instance)


class _Build:
    def __init__(self, builder: Builder, order: Order, recipe: Recipe) -> None:
        self._builder, self._order, self._recipe = builder, order, recipe
        self._log = BuildLog(partial(builder.activity.add_rate_limited, order.sandbox_id))
        self._scratch = builder.host.layout.drafts / f"build-{order.sandbox_id}"
        self._current_step, self._began_at = "", time.monotonic()
        self._machine: Machine | None = None

    async def run(self, instance: str) -> Machine:
        try:
            async with AsyncExitStack() as cleanup:
                self._scratch.mkdir(0o700, exist_ok=True)
                cleanup.push_async_callback(in_thread, shutil.rmtree, self._scratch, True)
                machine = await self._build_in_time(cleanup)
            machine.claim(self._order.sandbox_id, instance)
            self._machine = None
            return machine
        except (Failed, RequestError, AgentDisconnected, HostError, OSError) as error:
            failure = await self._failure(error)
            self._log.flush()
            await asyncio.sleep(_LOG_LEAD_S)
            raise failure from error
        except DockerfileError as error:
            raise Failed(Cause.BUILD_FAILED, str(error)) from error
        except tar.TooLarge as error:
            raise Failed(Cause.BUILD_FAILED, f"the context passes a limit: {error}") from error
        except tarfile.TarError as error:
            message = f"the context is not a tar archive: {error}"
            raise Failed(Cause.BUILD_FAILED, message) from error
        finally:
            self._log.flush()
            self._builder.cache.trim()
            if self._machine:
                await self._machine.destroy()

    async def _build_in_time(self, cleanup: AsyncExitStack) -> Machine:
        try:
            async with asyncio.timeout(self._recipe.timeout_s):
                return await self._build(cleanup)
        except TimeoutError:
            message = f"the build took more than {self._recipe.timeout_s:g} s"
            raise Failed(Cause.BUILD_FAILED, message) from None

    async def _build(self, cleanup: AsyncExitStack) -> Machine:
        builder, order, recipe = self._builder, self._order, self._recipe
        builder.host.space.require_space()
        upload = await builder.uploads.wait_for(order.sandbox_id) if recipe.upload else None
        context = None
        if upload and recipe.upload == "context":
            context = await in_thread(Context, upload)
            cleanup.callback(context.close)
        if layer_id := order.start and order.start.layer_id:
            # The parent template's defaults are on its disk, so the VM must boot before the steps
            # can be planned. Such a build cannot use the step cache.
            self._machine = await builder.host.boot_layer_for_build(order.size, layer_id)
            await self._machine.agent.prepare(order.sandbox_id)
            key, disk = "", None
            defaults = await StepExecutor(
                self._machine.agent, self._log, None
            ).read_parent_defaults()
        else:
            key, disk, defaults = await self._origin(cleanup, upload)
        is_of_base = disk is None
        sealed = order.sealed_env
        arguments = keys.open_env(builder.worker_key, order.sandbox_id, sealed) if sealed else {}

        # Each step's key covers all steps before it. Boot the disk of the last step that is cached.
        steps, cached = [], 0
        for step, action in plan.actions(recipe, defaults, arguments):
            if action and not layer_id:
                self._current_step = _label(step)
                content = None
                if context and isinstance(action, plan.Copy):
                    content = await in_thread(context.digest, action)
                key = key_of(key, action, content)
            steps.append((step, action, key))
            if action and key and recipe.use_cache and (found := builder.cache.disk(key)):
                disk, cached = found, len(steps)
                cleanup.enter_context(builder.cache.pinned(key))

        self._current_step = ""
        if (machine := self._machine) is None:
            machine = self._machine = await builder.host.start_for_build(
                order.size, disk, is_of_base
            )
            await machine.agent.prepare(order.sandbox_id)
        await builder.egress.enforce(order, machine.resources.network)
        executor = StepExecutor(machine.agent, self._log, context)
        for number, (step, action, key) in enumerate(steps):
            note = " (has no effect here)" * (step.instruction in WITHOUT_EFFECT)
            self._begin(_label(step), " (cached)" if action and number < cached else note)
            if action and number >= cached:
                await executor.execute(action)
                if key:
                    await self._cache_step(machine, key)
        self._current_step = ""
        await executor.set_defaults(defaults, recipe.start)
        if recipe.start or recipe.ready:
            self._begin("starting")
            await executor.start(recipe.start, recipe.ready, recipe.ready_timeout_s, builder.region)
        return machine

    async def _origin(
        self, cleanup: AsyncExitStack, upload: Path | None
    ) -> tuple[str, Path | None, plan.Defaults]:
        """Gets the build's first disk into the step cache.

        Returns its cache key, the disk (None for the `base` template's) and its defaults.
        """
        builder, recipe = self._builder, self._recipe
        # Keys include the tenant, because its steps may fetch private data and its login may open a
        # private image.
        own = (self._order.tenant_id, self._order.size.disk_mib)
        puller = Puller(
            self._scratch,
            builder.host.image.architecture.debian_name,
            builder.private_registries,
            builder.host.space.require_space,
        )
        make_disk: Callable[[Path, int], Awaitable[plan.Defaults]] = puller.make_disk
        if recipe.image:
            self._log.write_line(f"FROM {recipe.image}")
            digest = await puller.find(parse_image(recipe.image), await self._login())
        elif upload and recipe.upload == "image":
            digest = await puller.find_in_archive(upload)
        elif recipe.built_in == "base-science":
            self._log.write_line("FROM base-science (built from Debian's archive at its first use)")
            digest = (rootfs := await science.ensure_in_subprocess()).parent.name
            make_disk = partial(self._copy_disk, rootfs)
        else:
            return key_of(own, builder.host.image.digest), None, plan.Defaults()
        cleanup.enter_context(builder.cache.pinned(key := key_of(own, digest)))
        async with builder.cache.lock(key):
            is_cached = builder.cache.disk(key) is not None
            self._log.write_line(f"{digest} ({'cached' if is_cached else 'fetching'})")
            if not is_cached:
                disk, draft = self._scratch / "disk", self._scratch / "kept"
                defaults = await make_disk(disk, self._order.size.disk_mib)
                await in_thread(
                    builder.cache.keep, self._order.tenant_id, key, disk, draft, defaults
                )
        return key, builder.cache.disk(key), builder.cache.defaults(key)

    async def _copy_disk(self, source: Path, disk: Path, size_mib: int) -> plan.Defaults:
        if size_mib < science.DISK_MIB:
            raise Failed(Cause.BUILD_FAILED, f"it needs a disk_mib of {science.DISK_MIB} or more")
        self._builder.host.space.require_space(source.stat().st_blocks * 512)
        await in_thread(copy_sparse, source, disk)
        return plan.Defaults()

    async def _login(self) -> str | None:
        if (name := self._recipe.registry_secret) is None:
            return None
        values = await self._builder.fetch_secrets(self._order.sandbox_id) or {}
        if name not in values:
            raise Failed(Cause.BUILD_FAILED, f"the secret {name} cannot be had")
        return f"{self._recipe.registry_user}:{values[name]}"

    async def _cache_step(self, machine: Machine, key: str) -> None:
        await machine.agent.sync()
        await machine.pause()
        await in_thread(
            self._builder.cache.keep,
            self._order.tenant_id,
            key,
            machine.resources.files.disk,
            self._scratch / "kept",
        )
        await machine.resume()
        self._builder.cache.trim()

    def _begin(self, step_label: str, note: str = "") -> None:
        self._current_step, self._began_at = step_label, time.monotonic()
        self._log.write_line(step_label + note)

    async def _failure(self, error: Exception) -> Failed:
        """Describes a failure with its step, the end of the log, and any denied connections."""
        if isinstance(error, OSError | HostError):
            is_full = isinstance(error, OSError) and error.errno == errno.ENOSPC
            cause = Cause.HOST_DISK_FULL if is_full else Cause.WORKER_ERROR
            return Failed(cause, f"the worker cannot build: {error}")
        if isinstance(error, AgentDisconnected) and self._machine:
            await asyncio.wait([self._machine.ended], timeout=2)
            error = self._machine.ended.result() if self._machine.ended.done() else error
        denied = self._builder.egress.denials_since(self._order.sandbox_id, self._began_at)
        lines = [
            ": ".join(filter(None, (self._current_step, str(error)))),
            self._log.tail.rstrip(),
            *(f"denied {each.host}: {each.rule}" for each in denied),
            *dict.fromkeys(
                f"to let it through, allow {each.allow}" for each in denied if each.allow
            ),
        ]
        cause = error.cause if isinstance(error, Failed) else Cause.BUILD_FAILED
        return Failed(cause, "\n".join(filter(None, lines)))


def _label(step: Step) -> str:
    return f"line {step.line}: {step.instruction} {' '.join(step.text.split())}"[:_SHOWN_CHARACTERS]

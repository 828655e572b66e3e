"""Builds by running a recipe's steps, if it has any, in the template's own VM."""

from pathlib import Path

from sandlot_shared.domain.recipes import Step
from sandlot_worker.builds import finish, from_built_in, from_image, plan
from sandlot_worker.builds.cache import key_of
from sandlot_worker.builds.context import open_context
from sandlot_worker.builds.defaults import Defaults
from sandlot_worker.builds.executor import StepExecutor
from sandlot_worker.builds.job import BuildJob, FirstDisk
from sandlot_worker.microvm.host.blocking import in_thread

_SHOWN_CHARACTERS = 200


async def build(job: BuildJob, upload: Path | None) -> Defaults:
    host, cache, order, recipe = job.services.host, job.services.cache, job.order, job.recipe
    context = None
    if upload and recipe.upload == "context":
        context = await open_context(job, upload)
    if layer_id := order.start and order.start.layer_id:
        # The parent template's defaults are on its disk, so the VM must boot before the steps
        # can be planned. Such a build cannot use the step cache.
        await job.use(await host.boot_layer_for_build(order.size, layer_id))
        first = FirstDisk("", None, await finish.read_parent_defaults(job.guest))
    else:
        first = await _first_disk(job, upload)
    key, disk, defaults, built_in = first

    # Each step's key covers all steps before it. Boot the disk of the last step that is cached.
    steps, cached = [], 0
    for step, action in plan.actions(recipe, defaults, job.arguments()):
        if action and not layer_id:
            job.step = _label(step)
            content = None
            if context and isinstance(action, plan.Copy):
                content = await in_thread(context.digest, action)
            key = key_of(key, action, content)
        steps.append((step, action, key))
        if action and key and recipe.use_cache and (found := cache.disk(key)):
            disk, cached = found, len(steps)
            job.cleanup.enter_context(cache.pinned(key))

    job.step = ""
    if built_in and not cached:
        await job.use(await host.start_built_in(built_in.template, order.size, job.log.write_line))
    elif disk:
        inherited = built_in.inheritance if built_in else None
        await job.use(await host.start_for_build(order.size, disk, inherited))
    executor = StepExecutor(job.guest, job.log, context)
    for number, (step, action, key) in enumerate(steps):
        job.begin(_label(step), " (cached)" * bool(action and number < cached))
        if action and number >= cached:
            await executor.execute(action)
            if key:
                await _cache_step(job, key)
    job.step = ""
    return defaults


async def _first_disk(job: BuildJob, upload: Path | None) -> FirstDisk:
    if job.recipe.image:
        return await from_image.first_disk(job, job.recipe.image)
    if upload and job.recipe.upload == "image":
        return await from_image.first_disk_of_archive(job, upload)
    return await from_built_in.first_disk(job, job.recipe.built_in)


async def _cache_step(job: BuildJob, key: str) -> None:
    cache, machine = job.services.cache, job.machine
    assert machine is not None
    await machine.agent.sync()
    await machine.pause()
    disk = machine.resources.files.disk
    await in_thread(cache.keep, job.order.tenant_id, key, disk, job.scratch / "kept")
    await machine.resume()
    cache.trim()


def _label(step: Step) -> str:
    return f"line {step.line}: {step.instruction} {' '.join(step.text.split())}"[:_SHOWN_CHARACTERS]

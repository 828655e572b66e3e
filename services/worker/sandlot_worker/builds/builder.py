"""Runs a build: lets its source make the VM, finishes that, and describes a failure."""

import asyncio
import errno
import shutil
import tarfile

from sandlot_shared.domain.errors import Cause, Failed, RequestError
from sandlot_shared.domain.id_kinds import Kind, kind_of
from sandlot_shared.domain.recipes import Recipe
from sandlot_shared.protocol.messages import Order
from sandlot_shared.runtime import tar
from sandlot_worker.agent import AgentDisconnected
from sandlot_worker.builds import from_compose, from_dockerfile, from_steps, image_sandbox
from sandlot_worker.builds.finish import finish
from sandlot_worker.builds.job import BuildJob, BuildServices
from sandlot_worker.microvm.host.blocking import in_thread
from sandlot_worker.microvm.host.programs import HostError
from sandlot_worker.microvm.machine import Machine

# A failed build waits this long, so that its log is recorded before its failure is.
_LOG_LEAD_S = 0.3


class Builder:
    def __init__(self, services: BuildServices) -> None:
        self._services = services

    async def build(self, order: Order, recipe: Recipe, instance: str) -> Machine:
        """Returns the running, claimed machine, which a later order captures.

        After `Failed` or a cancellation, nothing is left but new entries in the build cache.
        """
        job = BuildJob(self._services, order, recipe)
        try:
            async with job.cleanup:
                job.scratch.mkdir(0o700, exist_ok=True)
                job.cleanup.push_async_callback(in_thread, shutil.rmtree, job.scratch, True)
                await _build_in_time(job)
            machine = job.machine
            assert machine is not None
            machine.claim(order.sandbox_id, instance)
            job.machine = None
            return machine
        except (Failed, RequestError, AgentDisconnected, HostError, OSError) as error:
            failure = await _failure(job, error)
            job.log.flush()
            await asyncio.sleep(_LOG_LEAD_S)
            raise failure from error
        except tar.TooLarge as error:
            raise Failed(Cause.BUILD_FAILED, f"the context passes a limit: {error}") from error
        except tarfile.TarError as error:
            message = f"the context is not a tar archive: {error}"
            raise Failed(Cause.BUILD_FAILED, message) from error
        finally:
            job.log.flush()
            self._services.cache.trim()
            if job.machine:
                await job.machine.destroy()


async def _build_in_time(job: BuildJob) -> None:
    try:
        async with asyncio.timeout(job.recipe.timeout_s):
            await _build(job)
    except TimeoutError:
        message = f"the build took more than {job.recipe.timeout_s:g} s"
        raise Failed(Cause.BUILD_FAILED, message) from None


async def _build(job: BuildJob) -> None:
    """A source leaves the template's VM running as `job.machine`, and returns its defaults."""
    services = job.services
    services.host.space.require_space()
    if job.recipe.image and kind_of(job.order.sandbox_id) == Kind.SANDBOX:
        await image_sandbox.start(job, job.recipe.image)
        return
    upload = await services.uploads.wait_for(job.order.sandbox_id) if job.recipe.upload else None
    source = from_steps if job.recipe.dockerfile is None else from_dockerfile
    source = source if job.recipe.compose is None else from_compose
    await finish(job, await source.build(job, upload))


async def _failure(job: BuildJob, error: Exception) -> Failed:
    """Describes a failure with its step, the end of the log, and any denied connections."""
    if isinstance(error, OSError | HostError):
        is_full = isinstance(error, OSError) and error.errno == errno.ENOSPC
        cause = Cause.HOST_DISK_FULL if is_full else Cause.WORKER_ERROR
        return Failed(cause, f"the worker cannot build: {error}")
    if isinstance(error, AgentDisconnected) and job.machine:
        await asyncio.wait([job.machine.ended], timeout=2)
        error = job.machine.ended.result() if job.machine.ended.done() else error
    denied = job.services.egress.denials_since(job.order.sandbox_id, job.step_began_at)
    lines = [
        ": ".join(filter(None, (job.step, str(error)))),
        job.log.tail.rstrip(),
        *(f"denied {each.host}: {each.rule}" for each in denied),
        *dict.fromkeys(f"to let it through, allow {each.allow}" for each in denied if each.allow),
    ]
    cause = error.cause if isinstance(error, Failed) else Cause.BUILD_FAILED
    return Failed(cause, "\n".join(filter(None, lines)))

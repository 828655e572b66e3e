"""The first disk of a build that starts from a registry's image or from an uploaded one."""

from pathlib import Path

from sandlot_shared.domain.errors import Cause, Failed
from sandlot_shared.domain.images import parse_image
from sandlot_worker.builds.job import BuildJob, FirstDisk
from sandlot_worker.builds.puller import Puller


async def first_disk(job: BuildJob, image: str) -> FirstDisk:
    job.log.write_line(f"FROM {image}")
    puller = _puller(job)
    digest = await puller.find(parse_image(image), await _login(job))
    return await job.cached_disk(digest, puller.make_disk)


async def first_disk_of_archive(job: BuildJob, archive: Path) -> FirstDisk:
    puller = _puller(job)
    return await job.cached_disk(await puller.find_in_archive(archive), puller.make_disk)


def _puller(job: BuildJob) -> Puller:
    host = job.services.host
    return Puller(
        job.scratch,
        host.image.architecture.debian_name,
        job.services.private_registries,
        host.space.require_space,
    )


async def _login(job: BuildJob) -> str | None:
    if (name := job.recipe.registry_secret) is None:
        return None
    values = await job.services.fetch_secrets(job.order.sandbox_id) or {}
    if name not in values:
        raise Failed(Cause.BUILD_FAILED, f"the secret {name} cannot be had")
    return f"{job.recipe.registry_user}:{values[name]}"

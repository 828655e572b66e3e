"""The first disk of a build that starts from a registry's image or from an uploaded one."""

import asyncio
import hashlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from sandlot_shared.domain.errors import Cause, Failed
from sandlot_shared.domain.images import ImageName, parse_image
from sandlot_worker.builds.cache import key_of
from sandlot_worker.builds.job import BuildJob, FirstDisk
from sandlot_worker.builds.puller import Puller, RegistryUnavailable
from sandlot_worker.microvm.host.blocking import in_thread

# How long a registry gets to resolve a tag whose earlier digest is known. skopeo itself would wait
# out a rate limit for a minute, and a silent registry for ever.
_PATIENCE_S = 15


async def first_disk(job: BuildJob, image: str) -> FirstDisk:
    return await disk_of(job, await resolve(job, image))


async def resolve(job: BuildJob, image: str) -> ImageName:
    """The name with its digest. While the registry is unavailable, that is the one last seen."""
    job.log.write_line(f"FROM {image}")
    if (name := parse_image(image)).digest:
        return name
    cache, tenant_id, login = job.services.cache, job.order.tenant_id, await _login(job, name)
    last_seen = cache.digest(key := key_of(tenant_id, "tag", str(name)))
    try:
        async with asyncio.timeout(_PATIENCE_S if last_seen else None):
            digest = await _puller(job).resolve(name, login)
    except (RegistryUnavailable, TimeoutError) as error:
        # Another build may have been refused meanwhile.
        if not (last_seen := cache.digest(key)):
            raise Failed(Cause.BUILD_FAILED, str(error) or "the registry gives no answer") from None
        job.log.write_line("The registry is unavailable, so this is the digest that it gave last.")
        return name._replace(digest=last_seen)
    except Failed as refusal:
        if refusal.cause == Cause.BUILD_FAILED:
            cache.remove(key)
        raise
    cache.keep_digest(tenant_id, key, digest)
    return name._replace(digest=digest)


async def disk_of(job: BuildJob, name: ImageName) -> FirstDisk:
    """`name` has a digest. The registry is asked only if the disk is not in the cache."""
    assert name.digest is not None
    fetch = partial(_puller(job).disk_of_image, name, await _login(job, name))
    return await job.cached_disk(name.digest, fetch)


async def archive_of(job: BuildJob, image: str) -> Path:
    """The image as `docker save` would write it. It stays in the cache until the build ends."""
    name = await resolve(job, image)
    assert name.digest is not None
    fetch = partial(_puller(job).archive_of_image, name, await _login(job, name))
    archive = (await job.cached_disk(name.digest, fetch, form="archive")).path
    assert archive is not None
    return archive


async def first_disk_of_archive(job: BuildJob, archive: Path) -> FirstDisk:
    with archive.open("rb") as file:
        digest = (await in_thread(hashlib.file_digest, file, "sha256")).hexdigest()
    unpack = partial(_puller(job).disk_of_archive, archive)
    return await job.cached_disk(f"sha256:{digest}", unpack)


async def empty_disk(job: BuildJob) -> FirstDisk:
    return await job.cached_disk("scratch", _puller(job).empty_disk)


async def apply_layers(job: BuildJob, disk: Path, layers: Sequence[Path]) -> None:
    """Writes the layers into `disk`, which first grows to the build's size."""
    await _puller(job).add_layers(disk, job.order.size.disk_mib, layers)


def _puller(job: BuildJob) -> Puller:
    host = job.services.host
    return Puller(
        job.scratch,
        host.image.architecture.debian_name,
        job.services.private_registries,
        host.space.require_space,
    )


async def _login(job: BuildJob, image: ImageName) -> str | None:
    if (name := job.recipe.registry_secret) is None:
        return None
    if job.recipe.registry not in (None, image.registry):
        return None
    values = await job.services.fetch_secrets(job.order.sandbox_id) or {}
    if name not in values:
        raise Failed(Cause.BUILD_FAILED, f"the secret {name} cannot be had")
    return f"{job.recipe.registry_user}:{values[name]}"

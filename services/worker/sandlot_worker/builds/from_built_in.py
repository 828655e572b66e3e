"""The first disk of a build that starts from a built-in template."""

from sandlot_shared.domain.built_ins import BUILT_INS, built_in_name
from sandlot_shared.domain.errors import Cause, Failed
from sandlot_worker.builds.defaults import Defaults
from sandlot_worker.builds.job import BuildJob, FirstDisk


async def first_disk(job: BuildJob, name: str) -> FirstDisk:
    template = built_in_name(name)
    assert template is not None
    if job.order.size.disk_mib < (least_mib := BUILT_INS[template].min_disk_mib):
        raise Failed(Cause.BUILD_FAILED, f"{name} needs a disk_mib of {least_mib} or more")
    root = await job.services.host.built_in_disk(template, job.log.write_line)
    return FirstDisk(job.cache_key(root.layer_id), root.path, Defaults(), root)

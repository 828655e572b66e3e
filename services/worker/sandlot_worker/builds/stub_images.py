"""Gives dockerd an image whose files are already on a disk of the worker's, without a copy.

dockerd loads a *stub*, which has the image's config and one nearly empty layer. The image's disk is
then mounted over that layer's folder, where overlayfs finds it. The layer's digest derives from the
image's, so BuildKit's cache tells images apart, and holds none of their files.
"""

import hashlib
import io
import json
import tarfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from sandlot_shared.domain.errors import Cause, Failed
from sandlot_worker.builds.builder_vm import ENGINE, BuilderVm
from sandlot_worker.builds.job import BuildJob


class Stub(NamedTuple):
    image_id: str
    layer_digest: str


class _Folders(Struct, rename="pascal"):
    lower_dir: str = ""
    upper_dir: str = ""


class _Driver(Struct, rename="pascal"):
    data: _Folders | None = None


class _Inspection(Struct, rename="pascal"):
    graph_driver: _Driver


async def load(
    job: BuildJob, vm: BuilderVm, identity: str, disk: Path, settings: Mapping[str, Any]
) -> Stub:
    """`settings` is the part of the image's config that its containers get."""
    layer = _archive({f"stub-{identity}": b""})
    config = json.dumps(
        {
            "architecture": job.services.host.image.architecture.debian_name,
            "os": "linux",
            "config": settings,
            "rootfs": {"type": "layers", "diff_ids": [_digest(layer)]},
            "history": [{"created": "2000-01-01T00:00:00Z"}],
        }
    ).encode()
    manifest = json.dumps([{"Config": "config.json", "Layers": ["layer.tar"]}]).encode()
    image = _archive({"config.json": config, "layer.tar": layer, "manifest.json": manifest})
    script = f"{ENGINE} -H Content-Type:application/x-tar --data-binary @- docker/images/load"
    answer = await job.guest.shell(script, stdin=image)
    if b'"errorDetail"' in answer:
        raise Failed(Cause.BUILD_FAILED, f"Docker refuses its config: {answer[-500:]!r}")
    stub = Stub(_digest(config), _digest(layer))
    folder = (await layer_folders(job, stub.image_id) or [""])[0]
    device = (await vm.attach(disk)).device
    await job.guest.output("mount", "-t", "ext4", "-o", "ro,noload", device, folder)
    return stub


async def layer_folders(job: BuildJob, image_id: str) -> list[str]:
    """The folders of an image's layers in the VM, from the lowest up."""
    answer = await job.guest.shell(f'{ENGINE} "docker/images/$1/json"', image_id)
    folders = msgspec.json.decode(answer, type=_Inspection).graph_driver.data or _Folders()
    return [each for each in (*folders.lower_dir.split(":")[::-1], folders.upper_dir) if each]


def _archive(files: Mapping[str, bytes]) -> bytes:
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def _digest(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"

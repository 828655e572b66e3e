"""The guest image's copy on the volume: a reflink cannot cross filesystems."""

import mmap
import re
import shutil

import msgspec

from sandlot_shared.files import publish_folder
from sandlot_shared.layers import DESCRIPTION_FILE, DISK_FILE, Description
from sandlot_worker.guest_image import GuestImage
from sandlot_worker.host.files import copy_sparse
from sandlot_worker.machines.layout import Layout


def import_image(layout: Layout, image: GuestImage) -> GuestImage:
    """Blocks. The folder is also the image's public layer."""
    folder = layout.images / image.digest
    parts = {"kernel": image.kernel, "initramfs": image.initramfs, DISK_FILE: image.rootfs}
    if not folder.exists():
        draft = layout.images / "draft"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        for name, source in parts.items():
            copy_sparse(source, draft / name)
        description = Description(id=image.digest, public=True)
        (draft / DESCRIPTION_FILE).write_bytes(msgspec.json.encode(description))
        publish_folder(draft, folder)
    return msgspec.structs.replace(
        image, kernel=folder / "kernel", initramfs=folder / "initramfs", rootfs=folder / DISK_FILE
    )


def kernel_release(image: GuestImage) -> str:
    with image.kernel.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as code:
        found = re.search(rb"Linux version (\d[!-~]*)", code)
        return found[1].decode() if found else f"of image {image.digest}"


def remove_other_images(layout: Layout, current: GuestImage) -> None:
    """Blocks. Disks that were reflinked from them stay whole."""
    for folder in layout.images.iterdir():
        if folder.name != current.digest:
            shutil.rmtree(folder)

"""Builds the guest from Debian's archive: a kernel, an initramfs and the base root disk."""

from sandlot_worker.microvm.guest_image.arguments import host_tsc_khz, kernel_arguments
from sandlot_worker.microvm.guest_image.image import GuestImage, ensure_guest_image
from sandlot_worker.microvm.guest_image.tools import HOST_PACKAGES, ImageBuildError

__all__ = [
    "HOST_PACKAGES",
    "GuestImage",
    "ImageBuildError",
    "ensure_guest_image",
    "host_tsc_khz",
    "kernel_arguments",
]

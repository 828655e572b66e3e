"""Builds the root disks of the built-in templates that are named, and prints each step."""

import sys

from sandlot_shared.runtime.settings import HostSettings, load
from sandlot_worker.microvm.guest_image.image import ensure_root_disk
from sandlot_worker.microvm.guest_image.tools import ImageBuildError

try:
    for name in sys.argv[1:]:
        ensure_root_disk(load(HostSettings), name, lambda step: print(step, flush=True))
except (ImageBuildError, OSError) as error:
    sys.exit(str(error))

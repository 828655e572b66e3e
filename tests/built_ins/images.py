"""An image for Docker in a sandbox, with BusyBox and the host's curl, and with no CA bundle."""

import re
import shutil
import subprocess
from pathlib import Path
from tarfile import REGTYPE, SYMTYPE

from tests.templates.images import save_image, tar_of

_MORE_PROGRAMS = ("env", "find", "grep", "ip", "mv", "nc", "nslookup", "ping", "true")


def libraries_of(*programs):
    """The members of a layer with the host's libraries that these programs need."""
    paths = re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", *programs], text=True))
    return [(each[1:], REGTYPE, Path(each).read_bytes()) for each in sorted(set(paths))]


def save_curl_image(path):
    curl = shutil.which("curl")
    layer = tar_of(
        ("bin/curl", REGTYPE, Path(curl).read_bytes()),
        *libraries_of(curl),
        *((f"bin/{name}", SYMTYPE, "busybox") for name in _MORE_PROGRAMS),
    )
    return save_image(path, layer, Env=["PATH=/bin"])


def load_image(api, sandbox_id, archive, name):
    """Gives a `docker` sandbox an image, with no registry."""
    path, place = f"/v1/sandboxes/{sandbox_id}/files", {"path": "image.tar"}
    api.put(path, params=place, content=archive.read_bytes()).raise_for_status()
    api.output(
        sandbox_id, f"loaded=$(docker load -qi image.tar); docker tag ${{loaded##* }} {name}"
    )

"""A database's image, with the host's Redis from Debian and with BusyBox."""

import shutil
from pathlib import Path
from tarfile import DIRTYPE, REGTYPE

from tests.built_ins.images import libraries_of
from tests.templates.images import save_image, tar_of


def save_redis_image(path):
    # Debian's server is a link to its checker, which goes by the name that it is called by.
    server, client = shutil.which("redis-check-rdb"), shutil.which("redis-cli")
    layer = tar_of(
        ("bin/redis-server", REGTYPE, Path(server).read_bytes()),
        ("bin/redis-cli", REGTYPE, Path(client).read_bytes()),
        ("data", DIRTYPE, "", {"uid": 1200}),
        *libraries_of(server, client),
    )
    command = ["redis-server", "--protected-mode", "no"]
    return save_image(path, layer, Env=["PATH=/bin"], Cmd=command, WorkingDir="/data")

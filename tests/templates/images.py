"""Images made here, as `docker save` writes them. They have BusyBox, and no Python or bash."""

import hashlib
import io
import json
import shutil
import subprocess
import tarfile
from pathlib import Path
from tarfile import DIRTYPE, REGTYPE, SYMTYPE

PROGRAMS = ("sh", "cat", "id", "ls", "mkdir", "od", "sleep", "stat", "wget", "httpd", "pidof")
PROGRAMS += ("wc", "env")


def tar_of(*members):
    """Each is a name, a type, a file's content or a link's target, and perhaps more fields."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, kind, content, *more in members:
            member = tarfile.TarInfo(name)
            member.type, member.mode = kind, 0o755
            for field, value in dict(*more).items():
                setattr(member, field, value)
            if kind == REGTYPE:
                member.size = len(content)
            else:
                member.linkname = content
            archive.addfile(member, io.BytesIO(content) if kind == REGTYPE else None)
    return buffer.getvalue()


def save_image(path, *layers, **settings):
    busybox = tar_of(
        ("bin", DIRTYPE, ""),
        ("bin/busybox", REGTYPE, Path(shutil.which("busybox")).read_bytes()),
        *((f"bin/{name}", SYMTYPE, "busybox") for name in PROGRAMS),
        ("etc/passwd", REGTYPE, b"root:x:0:0::/:/bin/sh\napp:x:1200:1300::/:/bin/sh\n"),
    )
    named = {f"{hashlib.sha256(each).hexdigest()}.tar": each for each in (busybox, *layers)}
    config = {
        "architecture": subprocess.check_output(
            ["dpkg", "--print-architecture"], text=True
        ).strip(),
        "os": "linux",
        "config": settings,
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{name[:-4]}" for name in named]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [], "Layers": list(named)}]
    named |= {
        "config.json": json.dumps(config).encode(),
        "manifest.json": json.dumps(manifest).encode(),
    }
    path.write_bytes(tar_of(*((name, REGTYPE, content) for name, content in named.items())))
    return path

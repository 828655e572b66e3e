"""One image, as a sandbox and under `docker run`. docs/guest.md lists the differences."""

import shutil
import struct
from pathlib import Path
from tarfile import DIRTYPE, REGTYPE, SYMTYPE

from tests.built_ins.images import load_image
from tests.templates.images import save_image, tar_of

PROBE = Path(__file__).with_name("probe.sh").read_text()
BY_DESIGN = {
    *(f"variable {name}" for name in ("USER", "LOGNAME", "SHELL", "PWD", "LANG")),
    *("login PATH", "CapBnd", "Seccomp", "process 1 is the command"),
    *("limit processes", "limit pending signals", "size of /dev/shm"),
    *("file /work", "file /.dockerenv", "file /dev/fuse", "file /dev/net/tun"),
}


def save_probed_image(path):
    busybox, apps = Path(shutil.which("busybox")).read_bytes(), {"uid": 1200, "gid": 1300}
    net_raw = struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0).decode()
    layer = tar_of(
        ("etc/group", REGTYPE, b"root:x:0:\napp:x:1300:\naudio:x:29:other,app\n"),
        (
            "etc/profile",
            REGTYPE,
            b"PATH=/bin; for s in /etc/profile.d/*.sh; do [ ! -r $s ] || . $s; done",
        ),
        ("etc/profile.d", DIRTYPE, ""),
        (
            "opt/grep",
            REGTYPE,
            busybox,
            {"pax_headers": {"SCHILY.xattr.security.capability": net_raw}},
        ),
        ("opt/setuid", REGTYPE, b"", {"mode": 0o4755}),
        ("run/db", DIRTYPE, "", apps | {"mode": 0o2775}),
        ("run/db/settings", REGTYPE, b"kept", apps),
        ("run/web.pid", REGTYPE, b"", apps),
        ("tmp", DIRTYPE, "", {"mode": 0o1777}),
        ("var/run", SYMTYPE, "/run"),
    )
    variables = ["PATH=/opt/env/bin:/bin", "GREETING=two words"]
    return save_image(path, layer, User="app", WorkingDir="/work", Env=variables)


def test_a_sandbox_differs_from_a_container_only_by_design(api, stack, tmp_path):
    archive = save_probed_image(tmp_path / "image.tar")
    with stack.client() as client:
        client.templates.build("probed", archive=archive)
    in_sandbox = api.output(api.create(template="probed"), None, argv=["sh", "-c", PROBE])
    docker = api.create(template="docker")
    load_image(api, docker, archive, "probed")
    in_container = api.output(docker, None, argv=["docker", "run", "probed", "sh", "-c", PROBE])

    ours, theirs = (
        dict(line.split(":", 1) for line in output.splitlines())
        for output in (in_sandbox, in_container)
    )
    differences = {
        name: (ours.get(name), theirs.get(name))
        for name in ours | theirs
        if ours.get(name) != theirs.get(name)
    }
    assert differences.keys() == BY_DESIGN, differences
    assert ours["reaches port 80"] == " yes"

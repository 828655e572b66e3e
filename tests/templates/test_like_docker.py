"""Each Dockerfile in `dockerfiles` gives the files that Docker gives, in a `docker` sandbox."""

import hashlib
import io
import json
import os
import re
import shutil
import struct
import subprocess
import tarfile
from pathlib import Path
from tarfile import DIRTYPE, LNKTYPE, REGTYPE, SYMTYPE

import pytest

from sandlot import Sandbox
from tests.templates.conftest import push
from tests.templates.images import save_image, tar_of

DOCKERFILES = Path(__file__).with_name("dockerfiles")
CAP_NET_RAW = struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0)
LIST_FILES = [
    *("/bin/gnutar", "-c", "--xattrs", "--xattrs-include=*", "--anchored"),
    *(f"--exclude=/{name}" for name in ("dev", "proc", "sys", "tmp")),
    "/",
]
# What Docker or Sandlot adds to a container or a sandbox of any image.
OF_THE_RUNTIME = re.compile(
    r"\.dockerenv|(dev|proc|sys|lib/modules|etc/(sandlot|ssl|profile\.d)|usr/local)(/.*)?"
    r"|etc/(hosts|hostname|resolv\.conf|mtab|machine-id|environment)|usr|tmp|run(/lock)?|"
)
PROGRAMS = ("chmod", "chown", "env", "grep", "ln", "mkfifo", "mknod", "mv", "printf", "rm", "wc")


@pytest.fixture(scope="module")
def reference(client):
    with Sandbox.create("docker", client=client) as box:
        yield box


@pytest.fixture(scope="module")
def tools(registry, reference, tmp_path_factory):
    """An image that has GNU tar, under the same name in the registry and in Docker."""
    tar, folder = shutil.which("tar"), tmp_path_factory.mktemp("tools")
    libraries = re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", tar], text=True))
    folders = ("kept", "emptied", "to-file", "to-link", "moved")
    layer = tar_of(
        ("bin/gnutar", REGTYPE, Path(tar).read_bytes()),
        *((each[1:], REGTYPE, Path(each).read_bytes()) for each in libraries),
        *((f"bin/{name}", SYMTYPE, "busybox") for name in PROGRAMS),
        *((f"image/{name}", DIRTYPE, "") for name in folders),
        *((f"image/{name}/inner", REGTYPE, name.encode()) for name in folders),
        ("etc/group", REGTYPE, b"root:x:0:\napp:x:1300:\n"),
        ("image/removed", REGTYPE, b""),
        ("image/link", SYMTYPE, "kept"),
        ("image/hard", REGTYPE, b"shared"),
        ("image/twin", LNKTYPE, "image/hard"),
    )
    name = f"{registry}/tools:1"
    for tag, settings in (name, {}), (f"{name}-with-trigger", {"OnBuild": ["COPY app.conf /seen"]}):
        push(archive := save_image(folder / "image.tar", layer, Env=["PATH=/bin"], **settings), tag)
        reference.files.write("image.tar", archive.read_bytes())
        reference.run(f"id=$(docker load -qi image.tar); docker tag ${{id##* }} {tag}", check=True)
    return name


@pytest.fixture
def context(tmp_path):
    for name in (
        *("tree/a.txt", "tree/b.txt", "tree/deep/c.log", "tree/deep/keep.log", "with space"),
        *(".notes.swp", "_draft.swp", "plain.swp", "cache/a/b", "cache/c/keep.log", "private"),
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "empty").mkdir(0o700)
    (tmp_path / "app.conf").symlink_to("tree/b.txt")
    os.link(tmp_path / "tree/b.txt", tmp_path / "tree/hard")
    os.chown(tmp_path / "plain.swp", 77, 88)
    os.chmod(tmp_path / "private", 0o2710)
    os.setxattr(tmp_path / "tree/b.txt", "user.origin", b"\xffcontext")
    os.setxattr(tmp_path / "with space", "security.capability", CAP_NET_RAW)
    with tarfile.open(tmp_path / "bundle.tar.gz", "w:gz") as bundle:
        member = tarfile.TarInfo("bin/ping")
        member.uid, member.gid, member.mode = 12, 34, 0o750
        member.pax_headers = {
            "SCHILY.xattr.security.capability": CAP_NET_RAW.decode(),
            "SCHILY.xattr.user.origin": "bundle",
        }
        bundle.addfile(member)
    (tmp_path / ".dockerignore").write_text(
        "# Left out\n[._]*.swp\n**/*.log\n/cache/\n!**/keep.log\n"
    )
    return tmp_path


def files_in(archive):
    """By path: the type, mode, owner, content, names of the same file, and extended attributes."""
    files, names = {}, {}
    with tarfile.open(fileobj=io.BytesIO(archive)) as members:
        for member in members:
            if OF_THE_RUNTIME.fullmatch(path := member.name.strip("/").removesuffix(".")):
                continue
            if member.islnk():
                files[path] = files[first := member.linkname.strip("/")]
                names[first].add(path)
                continue
            content = members.extractfile(member).read() if member.isreg() else b""
            files[path] = {
                "kind": (member.type, member.linkname, member.devmajor, member.devminor),
                "access": (oct(member.mode & 0o7777), member.uid, member.gid),
                "content": content if len(content) < 200 else hashlib.sha256(content).hexdigest(),
                "names": names.setdefault(path, {path}),
                "attributes": {
                    name.removeprefix("SCHILY.xattr."): value
                    for name, value in member.pax_headers.items()
                    if name.startswith("SCHILY.xattr.")
                },
            }
    return files


def compare(cli, client, reference, context, *flags):
    """Returns the template's files, once they and its settings have proved to be Docker's."""
    reference.files.write(
        "/tmp/context.tar", subprocess.check_output(["tar", "-c", "--xattrs", "-C", context, "."])
    )
    unpack = "rm -rf /c; mkdir /c; tar -xf /tmp/context.tar --xattrs --xattrs-include='*' -C /c"
    reference.run(unpack, user="root", check=True)

    def docker(*arguments):
        done = reference.run(["docker", *arguments], user="root", cwd="/c", timeout_s=900)
        assert done.ok, done.stderr
        return done.stdout

    built = cli("template", "build", "compared", ".", *flags)
    assert built.returncode == 0, built.stderr.decode()
    docker("build", "--tag=compared", "--allow=network.host", *flags, ".")
    program, *arguments = [*LIST_FILES, "-f", "/tmp/files.tar"]
    options = ("--user=0", "--network=none", "--no-healthcheck", "--volume=/tmp:/tmp")
    docker("run", "--name=listed", *options, f"--entrypoint={program}", "compared", *arguments)
    docker("export", "--output=/tmp/export.tar", "listed")
    docker("rm", "listed")
    expected, seen_inside = (
        files_in(reference.files.read(f"/tmp/{name}.tar", user="root"))
        for name in ("export", "files")
    )
    # Of the extended attributes, `docker export` has only the capabilities.
    for path, file in expected.items():
        file["attributes"] = seen_inside[path]["attributes"] | file["attributes"]

    settings = json.loads(docker("image", "inspect", "compared"))[0]["Config"]
    with Sandbox.create("compared", client=client) as box:
        box.run([*LIST_FILES, "-f", "/dev/shm/files.tar"], user="root", check=True)
        files = files_in(box.files.read("/dev/shm/files.tar", user="root"))
        variables = box.run(["/bin/env"], check=True).stdout.splitlines()
        assert set(settings["Env"]) <= set(variables)
        assert box.run("pwd").stdout.strip() == settings["WorkingDir"]
    different = {
        path: (files.get(path), expected.get(path))
        for path in files | expected
        if files.get(path) != expected.get(path)
    }
    assert not different, "\n".join(map(ascii, different.items()))
    return files


def test_every_instruction_and_flag(cli, client, reference, tools, context):
    shutil.copy(DOCKERFILES / "everything.Dockerfile", context / "Dockerfile")
    arguments = (f"--build-arg=TOOLS={tools}", "--build-arg=A=you")
    files = compare(cli, client, reference, context, *arguments, "--secret=id=token,src=private")
    # The comparison would also hold if both had lost these.
    assert files["unpacked/bin/ping"]["attributes"].keys() == {"security.capability", "user.origin"}
    assert files["context/tree/b.txt"]["attributes"].keys() == {"user.origin"}
    assert files["built/first"]["names"] == {"built/first", "built/second"}
    assert files["etc/app.conf"]["content"] == b"tree/b.txt"
    assert "run/db" in files and "context/.notes.swp" not in files


def test_scratch_a_target_and_an_ignore_file_of_its_own(cli, client, reference, tools, context):
    shutil.copy(DOCKERFILES / "scratch.Dockerfile", context / "Other")
    (context / "Other.dockerignore").write_text("*\n!app.conf\n!tree\n!.*\ntree/deep\n")
    flags = (f"--build-arg=TOOLS={tools}", "--target=chosen", "--file=Other")
    files = compare(cli, client, reference, context, *flags)
    assert files["greeting"]["content"] == "Grüße\n".encode()
    assert "context/.notes.swp" in files and "seen" in files

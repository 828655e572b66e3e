"""`sandlot install firecracker`, against a local server that is laid out as the makers' is."""

import hashlib
import io
import platform
import subprocess
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.stacks import Stack

RELEASE = f"v1.16.1-{platform.machine()}"
ARCHIVE = f"/v1.16.1/firecracker-{RELEASE}.tgz"


def archive_of(**versions):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        members = {f"release-{RELEASE}/{name}-{RELEASE}": each for name, each in versions.items()}
        for path, version in {**members, "../escaped": "0"}.items():
            script = f"#!/bin/sh\necho Program v{version}\n".encode()
            info = tarfile.TarInfo(path)
            info.size = len(script)
            tar.addfile(info, io.BytesIO(script))
    return buffer.getvalue()


def published(archive):
    listing = f"{hashlib.sha256(archive).hexdigest()}  firecracker-{RELEASE}.tgz\n"
    return {ARCHIVE: archive, f"{ARCHIVE}.sha256.txt": listing.encode()}


GOOD = published(archive_of(firecracker="1.16.1", jailer="1.16.1"))


@pytest.fixture
def install(tmp_path):
    files = {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.removeprefix("/assets")
            self.send_response(302 if path == self.path else 200 if path in files else 404)
            self.send_header("Location", f"/assets{path}")
            self.end_headers()
            self.wfile.write(files.get(path, b""))

    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server,
        Stack(firecracker_dir=tmp_path / "bin") as stack,
    ):
        threading.Thread(target=server.serve_forever).start()
        stack.environ["no_proxy"] = "127.0.0.1"

        def run(served, *arguments):
            files.clear()
            files.update(served)
            mirror = ("--releases-url", f"http://127.0.0.1:{server.server_port}")
            return stack.cli("install", "firecracker", *mirror, *arguments, check=False)

        run.doctor = lambda: stack.cli("doctor", "--data-dir", stack.data_dir, check=False).stdout
        yield run
        server.shutdown()


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_both_programs_are_installed_and_nothing_else(install, tmp_path):
    assert "sandlot install firecracker" in install.doctor()
    assert install(GOOD).returncode == 0
    assert sorted(str(path.relative_to(tmp_path)) for path in tmp_path.glob("*/**/*")) == [
        *("bin/1.16.1", "bin/1.16.1/firecracker", "bin/1.16.1/jailer"),
        *("bin/firecracker", "bin/jailer"),
    ]
    assert subprocess.check_output(tmp_path / "bin" / "jailer") == b"Program v1.16.1\n"
    assert "Firecracker 1.16.1" in install.doctor()


@pytest.mark.parametrize(
    ("served", "arguments", "complaint"),
    [
        (GOOD | {ARCHIVE: archive_of(firecracker="6.6.6", jailer="6.6.6")}, (), "SHA-256"),
        (GOOD | {f"{ARCHIVE}.sha256.txt": b""}, (), "SHA-256"),
        (GOOD, ("--sha256", "0" * 64), "SHA-256"),
        ({ARCHIVE: GOOD[ARCHIVE]}, (), "404"),
        (published(archive_of(firecracker="1.16.1")), (), "holds no"),
        (published(archive_of(firecracker="1.16.1", jailer="1.15.0")), (), "unfit"),
        (published(b"not an archive"), (), "cannot be unpacked"),
        (GOOD, ("--release", "1.15.0"), "1.16.1 or later"),
        (GOOD, ("--release", "latest"), "--release"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_release_leaves_the_installed_one(install, tmp_path, served, arguments, complaint):
    assert install(GOOD).returncode == 0
    before = contents(tmp_path)
    result = install(served, *arguments)
    assert result.returncode == 1 and complaint in result.stderr, result.stderr
    assert contents(tmp_path) == before

"""Fetches an OCI image with skopeo, and makes a disk of it."""

import asyncio
import base64
import hashlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from ipaddress import IPv4Address, ip_address
from pathlib import Path

import msgspec

from sandlot_guest.protocol import HOST_ADDRESS
from sandlot_shared.egress.addresses import out_of_reach
from sandlot_shared.errors import Cause, Failed
from sandlot_shared.images import ImageName
from sandlot_worker.builds.plan import Defaults
from sandlot_worker.guest_image.rootfs import filesystem_command
from sandlot_worker.host.blocking import in_thread
from sandlot_worker.host.files import bounded_memory_file
from sandlot_worker.host.processes import Process
from sandlot_worker.host.programs import find_program

_UNPACKER = Path(__file__).with_name("unpacker.py")
_MAX_OUTPUT_BYTES = 4 * 1024 * 1024
_MAX_LAYERS = 256
_LEAST_FREE_BYTES = 512 * 1024**2
_CHECK_EVERY_S = 0.25
_INHERITED = re.compile(r"(?i)(https?|no)_proxy|SSL_CERT_\w+|PYTHONPATH|LD_LIBRARY_PATH")


class _Blob(msgspec.Struct):
    digest: str


class _Manifest(msgspec.Struct):
    config: _Blob
    layers: list[_Blob]


class _Settings(msgspec.Struct, rename="pascal"):
    env: list[str] | None = None
    user: str | None = None
    working_dir: str | None = None


class _Config(msgspec.Struct):
    architecture: str = ""
    config: _Settings | None = None


class Puller:
    """Works in `scratch`. The host's own logins to registries are never used."""

    def __init__(self, scratch: Path, architecture: str, private_registries: list[str]) -> None:
        self._scratch = scratch
        self._architecture = architecture
        self._private_registries = private_registries
        self._source = ""
        self._most_fetched_bytes = 0
        self._options: list[str] = []

    async def find(self, name: ImageName, login: str | None) -> str:
        """Returns the digest that the name means now."""
        is_private = name.registry in self._private_registries
        if name.registry and not is_private:
            await _require_public(name.registry)
        logins = (
            {name.registry: {"auth": base64.b64encode(login.encode()).decode()}} if login else {}
        )
        (self._scratch / "auth.json").write_text(json.dumps({"auths": logins}))
        self._options = [f"authfile={self._scratch}/auth.json", f"tls-verify={not is_private}"]
        options = [f"--{each}" for each in self._options]
        manifest = await self._skopeo("inspect", "--raw", *options, f"docker://{name}")
        digest = f"sha256:{hashlib.sha256(manifest).hexdigest()}"
        self._source = f"docker://{name._replace(digest=digest)}"
        return digest

    async def find_in_archive(self, archive: Path) -> str:
        def digest() -> str:
            with archive.open("rb") as file:
                return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"

        # skopeo would take a colon in the folder's path for the start of a tag.
        (self._scratch / "archive.tar").symlink_to(archive)
        self._source = "docker-archive:archive.tar"
        return await in_thread(digest)

    async def make_disk(self, disk: Path, size_mib: int) -> Defaults:
        blobs, tree = self._scratch / "blobs", self._scratch / "tree"
        # An archive is decompressed, and then copied.
        self._most_fetched_bytes = 2 * size_mib * 1024**2
        options = [f"--src-{each}" for each in self._options]
        await self._skopeo("copy", "--quiet", *options, self._source, "dir:blobs")
        try:
            manifest = msgspec.json.decode((blobs / "manifest.json").read_bytes(), type=_Manifest)
            config_file, *layers = (
                _file(blobs, each) for each in (manifest.config, *manifest.layers)
            )
            with config_file.open("rb") as file:
                config = msgspec.json.decode(file.read(_MAX_OUTPUT_BYTES), type=_Config)
        except msgspec.DecodeError as error:
            raise _failed(f"that is not a container image: {error}") from None
        if config.architecture != self._architecture:
            raise _failed(f"the image is for {config.architecture[:20]}, not {self._architecture}")
        if len(layers) > _MAX_LAYERS:
            raise _failed(f"the image has more than {_MAX_LAYERS} layers")
        tree.mkdir(0o755)
        room = str(size_mib * 1024**2)
        await self._run(sys.executable, "-P", _UNPACKER, tree, room, HOST_ADDRESS, *layers)
        program, *arguments = filesystem_command(tree, disk, size_mib)
        await self._run(find_program(str(program)), *arguments)
        settings = config.config or _Settings()
        pairs = (each.partition("=") for each in settings.env or ())
        env = {name: value for name, _, value in pairs if name}
        return Defaults(settings.user or "root", settings.working_dir or "", env)

    async def _skopeo(self, *arguments: str) -> bytes:
        common = ("--insecure-policy", f"--override-arch={self._architecture}", "--tmpdir=.")
        return await self._run(find_program("skopeo"), *common, *arguments)

    async def _wait_within_room(self, process: Process) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_CHECK_EVERY_S):
                    await process.wait()
                    return
            if shutil.disk_usage(self._scratch).free < _LEAST_FREE_BYTES:
                raise Failed(Cause.HOST_DISK_FULL, "the worker's disk has no room for the image")
            if 0 < self._most_fetched_bytes < self._fetched_bytes():
                raise _failed("it is larger than the disk; give a larger disk_mib")

    def _fetched_bytes(self) -> int:
        total = 0
        for path in (*self._scratch.iterdir(), *self._scratch.glob("blobs/*")):
            with suppress(FileNotFoundError):
                total += path.lstat().st_blocks * 512 * (path.name != "disk")
        return total

    async def _run(self, *command: str | Path) -> bytes:
        environ = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
        with (
            open(bounded_memory_file("output", _MAX_OUTPUT_BYTES), "rb", buffering=0) as output,
            open(bounded_memory_file("errors", _MAX_OUTPUT_BYTES), "rb", buffering=0) as errors,
        ):
            child = subprocess.Popen(
                command,
                cwd=self._scratch,
                env=environ | {"HOME": str(self._scratch)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
            )
            process = Process(child.pid, child)
            try:
                await self._wait_within_room(process)
            finally:
                await in_thread(process.end)
            written = [os.pread(each.fileno(), each.tell(), 0) for each in (output, errors)]
        if child.returncode:
            complaint = written[1].decode(errors="replace").strip()
            raise _failed(re.sub(r'time="[^"]*" level=\w+ msg=', "", complaint)[-1000:])
        return written[0]


async def _require_public(registry: str) -> None:
    host = registry.partition(":")[0]
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except socket.gaierror:
        # Only a proxy may know it, and without one skopeo says that it does not exist.
        return
    for address in (ip_address(each[4][0]) for each in found):
        if out_of_reach(address, []) if isinstance(address, IPv4Address) else not address.is_global:
            raise _failed(f"{registry} is not public, and not in SANDLOT_PRIVATE_REGISTRIES")


def _file(blobs: Path, blob: _Blob) -> Path:
    if not re.fullmatch(r"sha256:[0-9a-f]{64}", blob.digest):
        raise _failed("the image names a part by something else than its SHA-256")
    return blobs / blob.digest.removeprefix("sha256:")


def _failed(why: str) -> Failed:
    return Failed(Cause.BUILD_FAILED, f"cannot get the image: {why}")

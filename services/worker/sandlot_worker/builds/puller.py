"""Fetches an OCI image with skopeo, and turns it into a root disk."""

import asyncio
import base64
import hashlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path

import msgspec

from sandlot_guest.protocol import HOST_ADDRESS
from sandlot_shared.domain.errors import Cause, Failed
from sandlot_shared.domain.images import ImageName
from sandlot_worker.builds.defaults import Defaults
from sandlot_worker.builds.registry_proxy import RegistryProxy, is_loopback, refusal_of
from sandlot_worker.microvm.guest_image.rootfs import filesystem_command
from sandlot_worker.microvm.host.blocking import in_thread
from sandlot_worker.microvm.host.files import bounded_memory_file
from sandlot_worker.microvm.host.processes import Process
from sandlot_worker.microvm.host.programs import find_program

_UNPACKER = Path(__file__).with_name("unpacker.py")
_MAX_OUTPUT_BYTES = 4 * 1024 * 1024
_MAX_LAYERS = 256
_CHECK_EVERY_S = 0.25
_INHERITED = re.compile(r"SSL_CERT_\w+|PYTHONPATH|LD_LIBRARY_PATH")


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
    """Pulls one image into the `scratch` folder. It never uses the host's registry logins."""

    def __init__(
        self,
        scratch: Path,
        architecture: str,
        private_registries: list[str],
        require_space: Callable[[], None],
    ) -> None:
        self._scratch = scratch
        self._architecture = architecture
        self._private_registries = private_registries
        self._require_space = require_space
        self._source = ""
        self._max_fetched_bytes = 0
        self._options: list[str] = []

    async def find(self, name: ImageName, login: str | None) -> str:
        """Resolves the name to a digest, which `make_disk` then fetches."""
        is_private = name.registry in self._private_registries
        # The proxy cannot tell `localhost` from a listed 127.0.0.1 with the same port.
        if not is_private and is_loopback(name.registry.partition(":")[0]):
            raise _failed(refusal_of(name.registry))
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
        """Like `find`, for an uploaded image archive."""

        def digest() -> str:
            with archive.open("rb") as file:
                return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"

        # skopeo would take a colon in the folder's path for the start of a tag.
        (self._scratch / "archive.tar").symlink_to(archive)
        self._source = "docker-archive:archive.tar"
        return await in_thread(digest)

    async def make_disk(self, disk: Path, size_mib: int) -> Defaults:
        blobs, tree = self._scratch / "blobs", self._scratch / "tree"
        # Allow twice the disk's size, because skopeo decompresses an archive and then copies it.
        self._max_fetched_bytes = 2 * size_mib * 1024**2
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
        async with RegistryProxy(self._private_registries) as proxy:
            return await self._run(find_program("skopeo"), *common, *arguments, proxy=proxy)

    async def _wait_within_limits(self, process: Process) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_CHECK_EVERY_S):
                    await process.wait()
                    return
            self._require_space()
            if 0 < self._max_fetched_bytes < self._fetched_bytes():
                raise _failed("it is larger than the disk; give a larger disk_mib")

    def _fetched_bytes(self) -> int:
        total = 0
        for path in (*self._scratch.iterdir(), *self._scratch.glob("blobs/*")):
            with suppress(FileNotFoundError):
                total += path.lstat().st_blocks * 512 * (path.name != "disk")
        return total

    async def _run(self, *command: str | Path, proxy: RegistryProxy | None = None) -> bytes:
        environ = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
        if proxy:
            environ |= proxy.environ
        with (
            open(bounded_memory_file("output", _MAX_OUTPUT_BYTES), "rb", buffering=0) as output,
            open(bounded_memory_file("errors", _MAX_OUTPUT_BYTES), "rb", buffering=0) as errors,
        ):
            with proxy.confined() if proxy else nullcontext():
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
                await self._wait_within_limits(process)
            finally:
                await in_thread(process.end)
            written = [os.pread(each.fileno(), each.tell(), 0) for each in (output, errors)]
        if child.returncode:
            stderr = written[1].decode(errors="replace").strip()
            why = re.sub(r'time="[^"]*" level=\w+ msg=', "", stderr)
            raise _failed((proxy.explain(why) if proxy else why)[-1000:])
        return written[0]


def _file(blobs: Path, blob: _Blob) -> Path:
    if not re.fullmatch(r"sha256:[0-9a-f]{64}", blob.digest):
        raise _failed("the image names a part by something else than its SHA-256")
    return blobs / blob.digest.removeprefix("sha256:")


def _failed(why: str) -> Failed:
    return Failed(Cause.BUILD_FAILED, f"cannot get the image: {why}")

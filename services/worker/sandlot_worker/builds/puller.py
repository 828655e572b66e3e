"""Fetches an OCI image with skopeo, and turns it into a root disk. Both steps run confined."""

import base64
import hashlib
import json
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp

import msgspec

from sandlot_shared.domain.errors import Cause, Failed
from sandlot_shared.domain.images import ImageName
from sandlot_worker.builds.confinement import Call, ConfinedFailure, run_confined
from sandlot_worker.builds.defaults import Defaults
from sandlot_worker.builds.registry_proxy import RegistryProxy, is_loopback, refusal_of
from sandlot_worker.microvm.guest_image.rootfs import filesystem_command
from sandlot_worker.microvm.host.blocking import in_thread
from sandlot_worker.microvm.host.programs import find_program

_UNPACKER = "sandlot_worker.builds.unpacker"
# Paths in the jail.
_SKOPEO, _ARCHIVE, _BLOBS, _DISK = "/skopeo", "/archive.tar", "/blobs", "/disk"
# skopeo's words for a registry that gives no answer, fails, or limits the rate. Registries word
# their refusals freely, so everything else counts as one.
_OUTAGE = re.compile(
    r"pinging container registry (?!.* 40[34] )|toomanyrequests: |too many requests"
    r"|(?:HTTP|status:|StatusCode:|from registry) (?:429|5\d\d)\b"
    r"|: (?:Bad Gateway|(?:unexpected )?EOF|connection reset by peer)|handshake timeout"
)


class RegistryUnavailable(Failed):
    """The registry is down or limits the rate, so it has said nothing about the image."""


class Puller:
    """Works in the `scratch` folder. It never uses the host's registry logins.

    A `login` is `user:password`.
    """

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

    async def resolve(self, name: ImageName, login: str | None) -> str:
        """The digest that the registry has for the name."""
        call = self._skopeo("inspect", "--raw", *self._options(name, ""), f"docker://{name}")
        return f"sha256:{hashlib.sha256(await self._ask(call, name, login)).hexdigest()}"

    async def disk_of_image(
        self, name: ImageName, login: str | None, disk: Path, size_mib: int
    ) -> Defaults:
        call = self._copy(size_mib, *self._options(name, "src-"), f"docker://{name}")
        await self._ask(call, name, login)
        return await self._unpack(call.outputs[_BLOBS], disk, size_mib)

    async def archive_of_image(
        self, name: ImageName, login: str | None, archive: Path, size_mib: int
    ) -> Defaults:
        """Its layers are decompressed here, where that is faster than in a guest."""
        archive.touch(exist_ok=False)
        places = (f"docker://{name}", f"docker-archive:{_ARCHIVE}")
        call = self._skopeo("copy", "--quiet", *self._options(name, "src-"), *places)
        call = replace(call, outputs={_ARCHIVE: archive}, max_bytes=2 * size_mib * 1024**2)
        await self._ask(call, name, login)
        return Defaults()

    async def disk_of_archive(self, archive: Path, disk: Path, size_mib: int) -> Defaults:
        call = self._copy(size_mib, f"docker-archive:{_ARCHIVE}")
        await self._run(replace(call, inputs={**call.inputs, _ARCHIVE: archive}))
        return await self._unpack(call.outputs[_BLOBS], disk, size_mib)

    async def empty_disk(self, disk: Path, size_mib: int) -> Defaults:
        disk.touch(exist_ok=False)
        arguments = (_DISK, _mkfs(size_mib))
        await self._run(Call(f"{_UNPACKER}:make_empty_disk", arguments, outputs={_DISK: disk}))
        return Defaults("root")

    async def add_layers(self, disk: Path, size_mib: int, layers: Sequence[Path]) -> None:
        """Applies layers to an existing disk, which first grows to the size."""
        inputs = {f"/layers/{number}": each for number, each in enumerate(layers)}
        arguments = (_DISK, size_mib, list(inputs))
        await self._run(Call(f"{_UNPACKER}:add_layers", arguments, inputs, {_DISK: disk}))

    def _skopeo(self, *arguments: str) -> Call:
        common = ("--insecure-policy", f"--override-arch={self._architecture}", "--tmpdir=.")
        program = Path(find_program("skopeo"))
        return Call("os:execv", (_SKOPEO, ["skopeo", *common, *arguments]), {_SKOPEO: program})

    def _options(self, name: ImageName, prefix: str) -> list[str]:
        is_private = name.registry in self._private_registries
        # The proxy cannot tell `localhost` from a listed 127.0.0.1 with the same port.
        if not is_private and is_loopback(name.registry.partition(":")[0]):
            raise Failed(Cause.BUILD_FAILED, _message(refusal_of(name.registry)))
        # The login is on the standard input, so that it touches no disk.
        return [f"--{prefix}authfile=/proc/self/fd/0", f"--{prefix}tls-verify={not is_private}"]

    def _copy(self, size_mib: int, *source: str) -> Call:
        return replace(
            self._skopeo("copy", "--quiet", *source, f"dir:{_BLOBS}"),
            outputs={_BLOBS: Path(mkdtemp(prefix="blobs-", dir=self._scratch))},
            # Twice the disk's size, because skopeo decompresses an archive and then copies it.
            max_bytes=2 * size_mib * 1024**2,
        )

    async def _unpack(self, blobs: Path, disk: Path, size_mib: int) -> Defaults:
        disk.touch(exist_ok=False)
        arguments = (_BLOBS, self._architecture, _DISK, _mkfs(size_mib))
        call = Call(f"{_UNPACKER}:make_disk", arguments, {_BLOBS: blobs}, {_DISK: disk})
        defaults = msgspec.json.decode(await self._run(call), type=Defaults)
        await in_thread(shutil.rmtree, blobs)
        return defaults

    async def _ask(self, call: Call, name: ImageName, login: str | None) -> bytes:
        auth = base64.b64encode(login.encode()).decode() if login else None
        logins = json.dumps({"auths": {name.registry: {"auth": auth}} if auth else {}}).encode()
        async with RegistryProxy(self._private_registries) as proxy:
            call = replace(call, stdin=logins, environ=proxy.environ, network_fd=proxy.namespace_fd)
            return await self._run(call, proxy)

    async def _run(self, call: Call, proxy: RegistryProxy | None = None) -> bytes:
        try:
            return await run_confined(call, self._scratch, self._require_space)
        except ConfinedFailure as failure:
            why = re.sub(r'time="[^"]*" level=\w+ msg=', "", str(failure))
        why = proxy.explain(why) if proxy else why
        # The errors of any mirrors come first, in brackets.
        is_outage = proxy and _OUTAGE.search(why.rpartition("]): ")[2])
        raise (RegistryUnavailable if is_outage else Failed)(Cause.BUILD_FAILED, _message(why))


def _mkfs(size_mib: int) -> list[str]:
    """Makes an empty file system, since the confined process's own folder is empty."""
    return [*map(str, filesystem_command(Path("."), Path(_DISK), size_mib))]


def _message(why: str) -> str:
    return f"cannot get the image: {why[-1000:]}"

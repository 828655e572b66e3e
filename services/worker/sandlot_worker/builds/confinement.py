"""Runs code that parses a tenant's images and archives, in the same kind of jail as a VMM.

The process has a uid of its own, no capabilities, and an empty network namespace. Of the host it
sees the programs, the libraries and the public certificates. Of the worker's files it sees only
those that the caller names. There is no user namespace, which some hosts restrict.

Whatever the process leaves is as untrusted as its input. So the worker reads only its standard
output and files that it had made itself, which the process cannot replace with links.
"""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from sandlot_worker.microvm.host.blocking import in_thread
from sandlot_worker.microvm.host.files import bounded_memory_file
from sandlot_worker.microvm.host.namespaces import inside
from sandlot_worker.microvm.host.network import uid_of
from sandlot_worker.microvm.host.processes import Process

MAX_OUTPUT_BYTES = 4 * 1024 * 1024

_WORK = "/work"
_CHECK_EVERY_S = 0.25
_INHERITED = ("PYTHONPATH", "LD_LIBRARY_PATH")
_SYSTEM_PATHS = (
    *("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/hosts"),
    *("/etc/ssl/certs", "/etc/pki", "/etc/containers", "/etc/docker/certs.d"),
)
# The variables that name further certificates, and where those are in the jail.
_CERTIFICATES = {"SSL_CERT_FILE": "/certificates/file", "SSL_CERT_DIR": "/certificates/folder"}


class ConfinedFailure(Exception):
    """The process failed. The message is what it wrote to its standard error."""


@dataclass(frozen=True)
class Call:
    """A call of `function`, which is `module:name`, with arguments that JSON can hold."""

    function: str
    arguments: Sequence[object]
    inputs: Mapping[str, Path] = field(default_factory=dict)
    """Files and folders that it may read, by their paths in the jail."""
    outputs: Mapping[str, Path] = field(default_factory=dict)
    """Existing files and folders that it may change."""
    stdin: bytes = b""
    environ: Mapping[str, str] = field(default_factory=dict)
    network_fd: int | None = None
    """A network namespace, in place of an empty one."""
    max_bytes: int | None = None
    """The limit on its outputs and its temporary files together."""


async def run_confined(call: Call, scratch: Path, require_space: Callable[[], None]) -> bytes:
    """Returns the process's standard output. Its temporary files are under `scratch`."""
    folder = Path(tempfile.mkdtemp(prefix="jail-", dir=scratch))
    (work := folder / "work").mkdir()
    (root := folder / "root").mkdir()
    writable = {_WORK: work, **call.outputs}
    try:
        with (
            open(bounded_memory_file("output", MAX_OUTPUT_BYTES), "rb", buffering=0) as output,
            open(bounded_memory_file("errors", MAX_OUTPUT_BYTES), "rb", buffering=0) as errors,
        ):
            child = _spawn(call, root, writable, output.fileno(), errors.fileno())
            process = Process(child.pid, child)
            try:
                while not await _ends_soon(process):
                    require_space()
                    if call.max_bytes and _used_bytes(*writable.values()) > call.max_bytes:
                        raise ConfinedFailure("it is larger than the disk; give a larger disk_mib")
            finally:
                await in_thread(process.end)
            stdout, stderr = (os.pread(each.fileno(), each.tell(), 0) for each in (output, errors))
    finally:
        # A later process may get the same uid.
        for path in call.outputs.values():
            os.chown(path, 0, 0)
        await in_thread(shutil.rmtree, folder, ignore_errors=True)
    if child.returncode:
        why = stderr.decode(errors="replace").strip()
        raise ConfinedFailure(why or f"its reader ended with status {child.returncode}")
    return stdout


def _spawn(
    call: Call, root: Path, writable: Mapping[str, Path], stdout: int, stderr: int
) -> subprocess.Popen[bytes]:
    read_only = {path: path for path in _SYSTEM_PATHS if os.path.exists(path)}
    environ = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    for name, target in _CERTIFICATES.items():
        if os.path.exists(source := os.environ.get(name, "")):
            read_only[target], environ[name] = os.path.abspath(source), target
    for target, path in call.inputs.items():
        # The worker's umask may have closed it. The folders above it keep other users out.
        path.chmod(path.stat().st_mode | (0o005 if path.is_dir() else 0o004))
        read_only[target] = str(path)
    with ExitStack() as held:
        stdin = held.enter_context(open(os.memfd_create("input"), "wb", buffering=0))
        os.pwrite(stdin.fileno(), call.stdin, 0)
        held.enter_context(inside("net", call.network_fd))
        uid = uid_of(held.enter_context(open("/proc/thread-self/ns/net", "rb")).fileno())
        for path in writable.values():
            os.chown(path, uid, uid)
        plan = {
            "cgroup_files": [],
            "root": str(root),
            "spare_bytes": 64 * 1024,
            "read_only": read_only,
            "writable": {target: str(path) for target, path in writable.items()},
            "devices": ["/dev/null", "/dev/urandom"],
            "uid": uid,
        }
        told = json.dumps([plan, call.function, call.arguments])
        # It is the first process of its namespace, so its children end with it.
        with inside("pid"):
            return subprocess.Popen(
                [sys.executable, "-P", "-m", "sandlot_worker.builds.confined_main", told],
                cwd="/",
                env={**environ, **call.environ, "HOME": _WORK, "TMPDIR": _WORK},
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )


async def _ends_soon(process: Process) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(_CHECK_EVERY_S):
            await process.wait()
            return True
    return False


def _used_bytes(*paths: Path) -> int:
    files = [*paths]
    for path in paths:
        files += [Path(folder, name) for folder, _, names in os.walk(path) for name in names]
    total = 0
    for file in files:
        with suppress(OSError):
            total += file.lstat().st_blocks * 512
    return total

"""Installs Firecracker and its jailer from their makers' release."""

import gzip
import hashlib
import os
import re
import shutil
import tarfile
import tempfile
import zlib
from pathlib import Path

import httpx
from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_exponential

from sandlot_cli.errors import CliError
from sandlot_shared.runtime import tar
from sandlot_worker.microvm.architectures import host_architecture
from sandlot_worker.microvm.host.programs import HostError
from sandlot_worker.microvm.vmm.firecracker_binaries import (
    OLDEST_VERSION,
    PROGRAMS,
    inspect_folder,
    version_numbers,
)

RELEASES = "https://github.com/firecracker-microvm/firecracker/releases/download"

# A release is under 10 MiB.
_MAX_DOWNLOAD_BYTES = 256 * 1024**2
_MAX_UNPACKED_BYTES = 1024**3
_MAX_MEMBERS = 10_000


def install(folder: Path, version: str | None, releases: str | None, sha256: str | None) -> str:
    """Returns the version. Nothing in `folder` changes unless both programs pass their checks."""
    version = (version or OLDEST_VERSION).removeprefix("v")
    if not re.fullmatch(r"\d+\.\d+\.\d+", version):
        raise CliError(f"--release takes a version such as {OLDEST_VERSION}, not {version!r}")
    if version_numbers(version) < version_numbers(OLDEST_VERSION):
        raise CliError(f"Sandlot needs Firecracker {OLDEST_VERSION} or later")
    release = f"v{version}-{host_architecture().name}"
    url = f"{(releases or RELEASES).rstrip('/')}/v{version}/firecracker-{release}.tgz"
    folder.mkdir(0o755, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        draft = Path(scratch)
        archive = _download(url, draft / "release.tgz")
        if sha256 is None:
            listing = _download(f"{url}.sha256.txt", draft / "sha256").read_text(errors="replace")
            sha256 = listing.strip().partition(" ")[0][:64]
        with archive.open("rb") as file:
            actual = hashlib.file_digest(file, "sha256").hexdigest()
        if actual != sha256.lower():
            raise CliError(f"{url} has the SHA-256 {actual}, not {sha256}; nothing was installed")
        _unpack(archive, release, draft)
        try:
            installed = inspect_folder(draft).version
        except HostError as error:
            raise CliError(f"the release is unfit: {error}") from None
        # Keep each version in its own folder: a running worker or an old snapshot may still need
        # it.
        (folder / installed).mkdir(0o755, exist_ok=True)
        for name in PROGRAMS:
            os.replace(draft / name, folder / installed / name)
            (draft / name).symlink_to(Path(installed, name))
            os.replace(draft / name, folder / name)
    return installed


def _download(url: str, target: Path) -> Path:
    try:
        _fetch(url, target)
    except httpx.HTTPStatusError as error:
        raise CliError(f"{url} answered {error.response.status_code}") from None
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise CliError(f"cannot download {url}: {error}") from None
    return target


@retry(
    retry=retry_if_exception_type(httpx.TransportError),
    stop=stop_after_attempt(3),
    wait=wait_exponential(0.25),
    reraise=True,
)
def _fetch(url: str, target: Path) -> None:
    with httpx.stream("GET", url, follow_redirects=True, timeout=30) as answer:
        answer.raise_for_status()
        with target.open("wb") as file:
            for chunk in answer.iter_bytes():
                file.write(chunk)
                if file.tell() > _MAX_DOWNLOAD_BYTES:
                    raise CliError(f"{url} is too large to be a release")


def _unpack(archive: Path, release: str, folder: Path) -> None:
    """Takes two members by name, so the archive never chooses where anything is written."""
    wanted = {f"release-{release}/{name}-{release}": folder / name for name in PROGRAMS}
    try:
        with gzip.open(archive) as source:
            members = tar.members(source, max_members=_MAX_MEMBERS, max_bytes=_MAX_UNPACKED_BYTES)
            for member, content, _ in members:
                if content and (path := wanted.pop(member.name, None)):
                    with path.open("wb") as program:
                        shutil.copyfileobj(content, program)
                    path.chmod(0o755)
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise CliError(f"the release cannot be unpacked: {error}") from None
    if wanted:
        raise CliError(f"the release holds no {next(iter(wanted))}")

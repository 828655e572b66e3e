"""Installs Firecracker and its jailer from their makers' release."""

import hashlib
import os
import re
import shutil
import tarfile
import tempfile
from pathlib import Path

import httpx
from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_exponential

from sandlot_cli.errors import CliError
from sandlot_worker.architectures import host_architecture
from sandlot_worker.host.programs import HostError
from sandlot_worker.vmm.firecracker_binaries import (
    OLDEST_VERSION,
    PROGRAMS,
    inspect_folder,
    version_numbers,
)

RELEASES = "https://github.com/firecracker-microvm/firecracker/releases/download"

# A release is under 10 MiB.
_MAX_DOWNLOAD_BYTES = 256 * 1024**2


def install(folder: Path, version: str | None, releases: str | None, sha256: str | None) -> str:
    """Returns the version. Nothing in `folder` changes unless both programs have passed."""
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
        # A running worker keeps to its version, and stored snapshots may need an older one.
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
    try:
        with tarfile.open(archive) as tar:
            for name in PROGRAMS:
                member = f"release-{release}/{name}-{release}"
                content = tar.extractfile(member) if member in tar.getnames() else None
                if content is None:
                    raise CliError(f"the release holds no {member}")
                with (folder / name).open("wb") as program:
                    shutil.copyfileobj(content, program)
                (folder / name).chmod(0o755)
    except (tarfile.TarError, EOFError, KeyError) as error:
        raise CliError(f"the release cannot be unpacked: {error}") from None

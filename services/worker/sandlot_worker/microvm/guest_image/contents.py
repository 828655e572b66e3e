"""What the root disk of each built-in template holds."""

from pathlib import Path

from sandlot_worker.microvm.guest_image.rootfs import Contents

# If a disk has this program, it runs as root after each boot, before the template's `start`.
BOOT_SCRIPT = "/etc/sandlot/boot"

_BASE = (
    *("bash", "ca-certificates", "curl", "git", "iproute2", "less", "netbase", "procps", "sudo"),
    *("python3", "python3-pip", "python3-venv", "python-is-python3", "unzip", "xz-utils"),
    *("jq", "nano", "nodejs", "patch", "ripgrep", "vim-tiny"),
)
_DEV = ("build-essential", "npm", "openssh-client", "pkg-config", "python3-dev")
_DOCKER = (
    *("docker.io", "docker-cli", "docker-buildx", "docker-compose"),
    *("e2fsprogs", "iptables", "kmod", "zstd"),
)
_SCIENCE = (
    *("python3-aiohttp", "python3-ipykernel", "python3-jupyter-client", "python3-matplotlib"),
    # Without munkres, fonttools would bring SciPy, and that a C++ compiler.
    *("python3-matplotlib-inline", "python3-munkres", "python3-numpy", "python3-pandas"),
)


def _file(name: str, mode: int) -> tuple[str, int]:
    return (Path(__file__).parent / name).read_text(), mode


CONTENTS = {
    "base": Contents(packages=_BASE),
    "dev": Contents(packages=(*_BASE, *_DEV)),
    "docker": Contents(
        # Debian 12's Docker has neither buildx nor the present Compose.
        suite="trixie",
        packages=(*_BASE, *_DOCKER),
        user_groups=("docker",),
        files={
            BOOT_SCRIPT[1:]: _file("docker/boot", 0o755),
            "usr/local/lib/sandlot/runc": _file("docker/runc", 0o755),
            "usr/local/lib/sandlot/containerd.toml": _file("docker/containerd.toml", 0o644),
        },
    ),
    "science": Contents(packages=(*_BASE, *_SCIENCE)),
}

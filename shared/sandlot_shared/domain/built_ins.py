"""The templates that every worker can make from Debian's archive."""

from msgspec import Struct

from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol import wire

# The longest that a worker may take to build a root disk at its first use.
PREPARE_TIMEOUT_S = 3600
# The longest that a boot waits for the disk's boot script, which in `docker` starts dockerd.
BOOT_SCRIPT_TIMEOUT_S = 300


class BuiltInTemplate(Struct, frozen=True):
    description: str
    size: Size
    """The default size of its sandboxes."""
    min_disk_mib: int = 2048
    min_memory_mib: int = wire.MIN_MEMORY_MIB


BUILT_INS = {
    wire.DEFAULT_TEMPLATE: BuiltInTemplate(
        "Debian with Python, Node, git and common tools", Size(), wire.MIN_DISK_MIB
    ),
    "dev": BuiltInTemplate("base with C and C++ compilers, make and npm", Size(memory_mib=1024)),
    "docker": BuiltInTemplate(
        "base with Docker running, buildx and Compose",
        Size(memory_mib=2048, disk_mib=16384),
        min_memory_mib=512,
    ),
    "science": BuiltInTemplate(
        "base with IPython, numpy, pandas and matplotlib", Size(memory_mib=1024)
    ),
}
_ALIASES = {"base-science": "science"}


def built_in_name(text: str) -> str | None:
    """The key in `BUILT_INS` that `text` names, if any."""
    return text if text in BUILT_INS else _ALIASES.get(text)

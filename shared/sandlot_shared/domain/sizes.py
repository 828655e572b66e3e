"""How large a sandbox is."""

from msgspec import Struct

from sandlot_shared.protocol import wire


class Size(Struct, frozen=True):
    cpus: int = wire.DEFAULT_CPUS
    memory_mib: int = wire.DEFAULT_MEMORY_MIB
    disk_mib: int = wire.DEFAULT_DISK_MIB

    def at_least(self, other: "Size") -> "Size":
        return Size(
            max(self.cpus, other.cpus),
            max(self.memory_mib, other.memory_mib),
            max(self.disk_mib, other.disk_mib),
        )

"""Finds where the kernel keeps its `struct page` for each page, as a crash dump's reader does.

The kernel describes its own layout in the VMCOREINFO note of /proc/kcore. The descriptors never
move, so this runs once, at the boot. Only x86-64's page tables are known here.
"""

import os
import struct

from sandlot_guest import protocol
from sandlot_guest.protocol import DESCRIPTOR_BYTES, NUMBER_PAIR, PAGE_BYTES, SECTION_BYTES

_ELF_HEADER = struct.Struct("<32xQ16xH")
# Type, offset in the file, virtual address, physical address, size.
_SEGMENT = struct.Struct("<I4xQQQQ16x")
_LOAD, _NOTE = 1, 4
_NO_ADDRESS = 2**64 - 1
_PRESENT, _HUGE, _ADDRESS = 0x1, 0x80, 0x000F_FFFF_FFFF_F000
_UNKNOWN = protocol.UNUSED_HEAD.pack(0, 0, 0, 0, 0, 0)


class _Kernel:
    def __init__(self, kcore: int) -> None:
        self._kcore = kcore
        table_at, count = _ELF_HEADER.unpack(os.pread(kcore, _ELF_HEADER.size, 0))
        segments = list(_SEGMENT.iter_unpack(os.pread(kcore, count * _SEGMENT.size, table_at)))
        # Each has its offset in the file, its virtual and its physical address, and its size.
        self.ram = [each[1:] for each in segments if each[0] == _LOAD and each[3] != _NO_ADDRESS]
        (notes,) = (os.pread(kcore, each[4], each[1]) for each in segments if each[0] == _NOTE)
        text = notes[notes.index(b"OSRELEASE=") :].partition(b"\0")[0].decode()
        self._facts = dict(line.split("=", 1) for line in text.splitlines())

    def fact(self, name: str) -> int:
        return int(self._facts[name], 16 if name.startswith("SYMBOL") else 10)

    def word(self, address: int, *, physical: bool = False) -> int:
        for offset, virtual_start, physical_start, size in self.ram:
            within = address - (physical_start if physical else virtual_start)
            if 0 <= within < size:
                return int.from_bytes(os.pread(self._kcore, 8, offset + within), "little")
        raise ValueError(f"{address:x} is not in memory")

    def huge_page_at(self, address: int) -> int:
        """The physical address of the 2 MiB page at this virtual address."""
        top, *lower = (48, 39, 30, 21) if self.fact("NUMBER(pgtable_l5_enabled)") else (39, 30, 21)
        entry = self.word(self.fact("SYMBOL(swapper_pg_dir)") + (address >> top) % 512 * 8)
        for shift in lower:
            if entry & (_PRESENT | _HUGE) != _PRESENT:
                raise ValueError(f"{address:x} has no page table")
            entry = self.word((entry & _ADDRESS) + (address >> shift) % 512 * 8, physical=True)
        if entry & (_PRESENT | _HUGE) != _PRESENT | _HUGE:
            raise ValueError(f"{address:x} is in no huge page")
        return entry & _ADDRESS


def locate() -> bytes:
    """The start of an UNUSED frame. It has no sections if the kernel is laid out in another way."""
    if os.uname().machine != "x86_64":
        return _UNKNOWN
    try:
        with open("/proc/kcore", "rb", buffering=0) as kcore:
            return _describe(_Kernel(kcore.fileno()))
    except (OSError, KeyError, ValueError):
        return _UNKNOWN


def _describe(kernel: _Kernel) -> bytes:
    layout = (kernel.fact("SIZE(page)"), 2 ** kernel.fact("NUMBER(SECTION_SIZE_BITS)"))
    if layout != (DESCRIPTOR_BYTES, SECTION_BYTES):
        return _UNKNOWN
    # The descriptors are one virtual array, which the first section points to. Its low bits are
    # flags.
    first_section = kernel.word(kernel.fact("SYMBOL(mem_section)"))
    pointer = kernel.word(first_section + kernel.fact("OFFSET(mem_section.section_mem_map)"))
    array = pointer - pointer % PAGE_BYTES
    sections = {
        section
        for _, _, start, size in kernel.ram
        for section in range(start - start % SECTION_BYTES, start + size, SECTION_BYTES)
    }
    if len(sections) > protocol.MAX_SECTIONS:
        return _UNKNOWN
    head = protocol.UNUSED_HEAD.pack(
        kernel.fact("OFFSET(page._mapcount)"),
        kernel.fact("OFFSET(page.private)"),
        kernel.fact("OFFSET(page._refcount)"),
        kernel.fact("NUMBER(PAGE_BUDDY_MAPCOUNT_VALUE)"),
        max(start + size for _, _, start, size in kernel.ram),
        len(sections),
    )
    return head + b"".join(
        NUMBER_PAIR.pack(each, kernel.huge_page_at(array + each // PAGE_BYTES * DESCRIPTOR_BYTES))
        for each in sorted(sections)
    )

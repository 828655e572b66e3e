"""Changes an ext4 image file through libext2fs, the library of e2fsprogs.

Nothing is mounted, so a process with no privileges can give a file any owner, capability or device
number. Files are named by their inodes' numbers, so no path in an image means anything to the host.
"""

import ctypes
import os
import stat
from collections.abc import Iterable, Mapping
from ctypes import byref, c_size_t, c_uint16, c_uint32, c_uint64, c_void_p, string_at

ROOT = 2
MAX_LINKS = 65000

_READ_WRITE, _64_BITS = 0x1, 0x20000
_DIRECTORY_FULL, _NO_BLOCKS, _NO_INODES = 2133571366, 2133571400, 2133571401
_LAST_BLOCK = c_uint64(2**64 - 1)
_INLINE_TARGET_BYTES = 60
_ENTRY_TYPES = {
    stat.S_IFREG: 1,
    stat.S_IFDIR: 2,
    stat.S_IFCHR: 3,
    stat.S_IFBLK: 4,
    stat.S_IFIFO: 5,
    stat.S_IFSOCK: 6,
    stat.S_IFLNK: 7,
}

_library = ctypes.CDLL("libext2fs.so.2")
_library.initialize_ext2_error_table()
_library.error_message.restype = ctypes.c_char_p
_EntryVisitor = ctypes.CFUNCTYPE(ctypes.c_int, c_void_p, *[ctypes.c_int] * 2, *[c_void_p] * 2)


class Ext4Error(Exception):
    pass


class DiskFull(Ext4Error):
    pass


class _Inode(ctypes.Structure):
    """The start of `struct ext2_inode_large`, which is the layout on the disk."""

    _fields_ = (
        *((name, c_uint16) for name in ("mode", "uid")),
        *((name, c_uint32) for name in ("size", "atime", "ctime", "mtime", "dtime")),
        *((name, c_uint16) for name in ("gid", "links")),
        *((name, c_uint32) for name in ("blocks", "flags", "version")),
        ("block", c_uint32 * 15),
        ("_unused", c_uint32 * 5),
        *((name, c_uint16) for name in ("uid_high", "gid_high")),
        ("_unused_too", c_uint32 * 3),
        *((name, c_uint32) for name in ("mtime_extra", "atime_extra")),
    )


def _check(code: int) -> None:
    if code:
        failure = DiskFull if code in (_NO_BLOCKS, _NO_INODES) else Ext4Error
        raise failure(_library.error_message(ctypes.c_long(code)).decode())


class Ext4:
    """An open image. Its changes are complete only after `close`."""

    def __init__(self, path: str) -> None:
        self._handle = c_void_p()
        manager = c_void_p.in_dll(_library, "unix_io_manager")
        flags = _READ_WRITE | _64_BITS
        _check(_library.ext2fs_open(os.fsencode(path), flags, 0, 0, manager, byref(self._handle)))
        _check(_library.ext2fs_read_bitmaps(self._handle))
        # The library would search a folder from its start for every name.
        self._folders: dict[int, dict[bytes, int]] = {}

    def close(self) -> None:
        _check(_library.ext2fs_close_free(byref(self._handle)))

    def kind(self, number: int) -> int:
        """The type's bits of the file's mode."""
        return stat.S_IFDIR if number in self._folders else stat.S_IFMT(self._read(number).mode)

    def entries(self, folder: int) -> Mapping[bytes, int]:
        if folder not in self._folders:
            found: dict[bytes, int] = {}

            def visit(entry: int, *_: object) -> int:
                head = string_at(entry, 8)
                if (name := string_at(entry + 8, head[6])) not in (b".", b".."):
                    found[name] = int.from_bytes(head[:4], "little")
                return 0

            visitor = _EntryVisitor(visit)
            _check(_library.ext2fs_dir_iterate(self._handle, folder, 0, None, visitor, None))
            self._folders[folder] = found
        return self._folders[folder]

    def target_of(self, symlink: int) -> bytes:
        inode, file = self._read(symlink), c_void_p()
        if inode.size < _INLINE_TARGET_BYTES:
            return bytes(inode.block)[: inode.size]
        target = ctypes.create_string_buffer(4096)
        _check(_library.ext2fs_file_open(self._handle, symlink, 0, byref(file)))
        _check(_library.ext2fs_file_read(file, target, len(target) - 1, None))
        _check(_library.ext2fs_file_close(file))
        return target.value

    def make_folder(self, folder: int, name: bytes) -> int:
        if self._read(folder).links >= MAX_LINKS:
            raise Ext4Error(f"a folder holds at most {MAX_LINKS - 2} folders")
        number = self._free_number(folder)
        _check(_library.ext2fs_mkdir(self._handle, folder, number, None))
        self._folders[number] = {}
        self._add_entry(folder, name, number, stat.S_IFDIR)
        self.set_attributes(number, 0o755)
        return number

    def make_symlink(self, folder: int, name: bytes, target: bytes) -> int:
        number = self._free_number(folder)
        _check(_library.ext2fs_symlink(self._handle, folder, number, None, target))
        self._add_entry(folder, name, number, stat.S_IFLNK)
        return number

    def make_node(self, folder: int, name: bytes, kind: int, device: int = 0) -> int:
        """Makes an empty file, a FIFO or a device."""
        number, inode = self._free_number(folder), _Inode(mode=kind | 0o644, links=1)
        if kind == stat.S_IFREG:
            # This gives the inode an empty tree of extents.
            extents = c_void_p()
            _check(_library.ext2fs_extent_open2(self._handle, number, byref(inode), byref(extents)))
            _library.ext2fs_extent_free(extents)
        inode.block[1] |= device
        _check(_library.ext2fs_write_new_inode(self._handle, number, byref(inode)))
        _library.ext2fs_inode_alloc_stats2(self._handle, number, 1, 0)
        self._add_entry(folder, name, number, kind)
        return number

    def link(self, folder: int, name: bytes, number: int) -> None:
        inode = self._read(number)
        if inode.links >= MAX_LINKS:
            raise Ext4Error(f"a file has at most {MAX_LINKS} hard links")
        self._add_entry(folder, name, number, stat.S_IFMT(inode.mode))
        inode.links += 1
        self._write(number, inode)

    def fill(self, number: int, chunks: Iterable[bytes]) -> None:
        """Writes an empty file's content. A chunk of zeros becomes a hole."""
        file, size = c_void_p(), 0
        _check(_library.ext2fs_file_open(self._handle, number, _READ_WRITE, byref(file)))
        for chunk in chunks:
            if chunk != bytes(len(chunk)):
                _check(_library.ext2fs_file_llseek(file, c_uint64(size), os.SEEK_SET, None))
                _check(_library.ext2fs_file_write(file, chunk, len(chunk), None))
            size += len(chunk)
        _check(_library.ext2fs_file_flush(file))
        _check(_library.ext2fs_file_set_size2(file, c_uint64(size)))
        _check(_library.ext2fs_file_close(file))

    def set_attributes(
        self, number: int, mode: int, uid: int = 0, gid: int = 0, modified_ns: int | None = None
    ) -> None:
        inode = self._read(number)
        inode.mode = stat.S_IFMT(inode.mode) | mode
        inode.uid_high, inode.uid = divmod(uid, 2**16)
        inode.gid_high, inode.gid = divmod(gid, 2**16)
        if modified_ns is not None:
            seconds, nanoseconds = divmod(modified_ns, 10**9)
            inode.mtime = inode.atime = seconds % 2**32
            # The seconds are signed, and two further bits count the times that they have wrapped.
            inode.mtime_extra = inode.atime_extra = nanoseconds << 2 | (seconds + 2**31) >> 32
        self._write(number, inode)

    def set_xattrs(self, number: int, values: Mapping[bytes, bytes]) -> None:
        """Adds extended attributes, with values as the system call takes them."""
        handle = c_void_p()
        _check(_library.ext2fs_xattrs_open(self._handle, number, byref(handle)))
        _check(_library.ext2fs_xattrs_read(handle))
        for name, value in values.items():
            _check(_library.ext2fs_xattr_set(handle, name, value, c_size_t(len(value))))
        _check(_library.ext2fs_xattrs_close(byref(handle)))

    def remove(self, folder: int, name: bytes) -> None:
        """Removes the name if it exists, and a folder with all that it holds."""
        if (number := self.entries(folder).get(name)) is None:
            return
        _check(_library.ext2fs_unlink(self._handle, folder, name, 0, 0))
        del self._folders[folder][name]
        # A count of 1 means that the kernel has stopped counting the folder's subfolders.
        if self.kind(number) == stat.S_IFDIR and (parent := self._read(folder)).links > 2:
            parent.links -= 1
            self._write(folder, parent)
        # A list and not recursion, because a tree can be deeper than Python's stack.
        unlinked = [number]
        while unlinked:
            inode = self._read(number := unlinked.pop())
            if is_folder := stat.S_ISDIR(inode.mode):
                unlinked += self.entries(number).values()
                del self._folders[number]
            inode.links = 0 if is_folder else inode.links - 1
            self._write(number, inode)
            if not inode.links:
                self._free(number, inode)

    def _free(self, number: int, inode: _Inode) -> None:
        if _library.ext2fs_inode_has_valid_blocks2(self._handle, byref(inode)):
            _check(_library.ext2fs_punch(self._handle, number, None, None, c_uint64(), _LAST_BLOCK))
        _check(_library.ext2fs_free_ext_attr(self._handle, number, None))
        self._write(number, _Inode())
        _library.ext2fs_inode_alloc_stats2(self._handle, number, -1, stat.S_ISDIR(inode.mode))

    def _add_entry(self, folder: int, name: bytes, number: int, kind: int) -> None:
        self.entries(folder)
        arguments = (self._handle, folder, name, number, _ENTRY_TYPES[kind])
        if (code := _library.ext2fs_link(*arguments)) == _DIRECTORY_FULL:
            _check(_library.ext2fs_expand_dir(self._handle, folder))
            code = _library.ext2fs_link(*arguments)
        _check(code)
        self._folders[folder][name] = number

    def _free_number(self, folder: int) -> int:
        number = c_uint32()
        _check(_library.ext2fs_new_inode(self._handle, folder, 0, None, byref(number)))
        return number.value

    def _read(self, number: int) -> _Inode:
        inode = _Inode()
        size = ctypes.sizeof(inode)
        _check(_library.ext2fs_read_inode_full(self._handle, number, byref(inode), size))
        return inode

    def _write(self, number: int, inode: _Inode) -> None:
        size = ctypes.sizeof(inode)
        _check(_library.ext2fs_write_inode_full(self._handle, number, byref(inode), size))

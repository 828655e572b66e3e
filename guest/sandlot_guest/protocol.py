"""What the agent and the host say to each other. Both import this module; it does no I/O.

A connection carries one call at a time: a request frame from the host, then the frames of its
answer. `REFUSED` takes the place of any of those and ends the call. To abandon a call, the host
closes the connection.

Old agents live on in snapshots, so a frame's layout never changes. Add a kind instead, and
raise `VERSION`.
"""

import struct

GUEST_ADDRESS = "169.254.77.2"
HOST_ADDRESS = "169.254.77.1"
PREFIX_LENGTH = 30
GUEST_MAC = "06:00:a9:fe:4d:02"
HOST_MAC = "06:00:a9:fe:4d:01"
AGENT_PORT = 770
ANNOUNCE_PORT = 771

VERSION = 7
# From this version on, the agent answers a change of files only once that is on the disk.
DURABLE_SINCE = 5

# The largest `disk_mib`. A larger disk is a builder's, which has more on it than the root.
MAX_ROOT_DISK_BYTES = 1024**4
# On a volume, this user and group stand for the default user of whichever sandbox mounts it.
VOLUME_OWNER = 1000
VOLUME_BLOCK = 4096

# What a template's commands start with: the fields user, folder, start command, NAME=VALUEs.
DEFAULTS_FILE = b"/etc/sandlot/defaults"
DEFAULTS_FORMAT = b"1\n"
# Where the initramfs has the script that runs cells.
KERNEL_SCRIPT = "/usr/kernel.py"

# The payload's size, the sender's version, the frame's kind.
HEADER = struct.Struct("!IBB")
# Room for the largest HTTP body, with a sandbox's environment on top of it.
MAX_REQUEST_BYTES = 4 * 1024 * 1024
MAX_DATA_BYTES = 256 * 1024
MAX_ANSWER_BYTES = MAX_DATA_BYTES + 64
# The most output of one stream that a reader can find waiting.
MAX_BUFFERED_BYTES = 4 * 1024 * 1024
MAX_KEPT_CHANGES = 16384
# The most JSON that describes one cell's results and error.
MAX_REPORT_BYTES = 9 * 1024 * 1024
# How long a shell or a kernel may ignore the interrupt of a command that is to be killed.
INTERRUPT_GRACE_S = 15
# The most that an entry carries of a file's metadata.
MAX_METADATA_BYTES = 4096

# Requests. Their payloads are fields; an empty one means "not given".
PREPARE = 1  # time in ns, hostname, machine id, entropy
DROP_STALE = 2  # the host's ports whose connections are to stay, separated by spaces
# id, fingerprint, flags, user, cwd, timeout in s, a terminal's "columns rows", a note,
# argument count, arguments, NAME=VALUEs, stdin
START = 3
ATTACH = 4  # id, stdout offset, stderr offset, flags
SIGNAL = 5  # id, signal, a key under which it is sent once (empty for none)
# A "location" is three fields: path, user, flags.
READ_FILE = 6  # location
WRITE_FILE = 7  # location, mode; after DONE the host sends CHUNKs and DONE
REMOVE_FILE = 8  # location
AWAIT_IDLE = 9  # nothing; DONE at once, and DONE again when no KEEP_AWAKE command is running
TRUST = 10  # a root certificate, as PEM
INPUT = 11  # id, a key under which it is taken once, anything if it is the last, data
RESIZE = 12  # id, "columns rows"
WRITE_TREE = 13  # location; after DONE the host sends ENTRYs, each file's CHUNKs, and DONE
# port; after DONE each side sends CHUNKs and DONE, and then the agent sends FILE_END
CONNECT = 14
# These are answered by DONE, frames of the kind named, and DONE.
LIST_COMMANDS = 15  # the only id or pid that is wanted: COMMAND
WATCH_EXITS = 16  # nothing: COMMAND, for ever
MEASURE = 17  # nothing: USAGE
STAT = 18  # location: ENTRY
LIST_FOLDER = 19  # location, depth, how many to skip, how many to give: ENTRY
MAKE_FOLDER = 20  # location, mode: ENTRY
CHANGE_MODE = 21  # location, mode: ENTRY
CHANGE_OWNER = 39  # location, uid, gid: ENTRY
MOVE = 22  # location, new path: ENTRY
REMOVE_TREE = 23  # location: none
READ_TREE = 24  # location: ENTRY and CHUNK
WATCH_FOLDER = 25  # location, anything if recursive: CHANGE, until the folder is gone
KEEP_WATCH = 27  # location, anything if recursive, an id for it: none
TAKE_CHANGES = 28  # a kept watch's id, anything if it is to end: CHANGE
WRITE_WITH_METADATA = 46  # location, mode, keys and values in turn; then as WRITE_FILE
SYNC = 26  # nothing; answered by DONE alone
# These are answered by DONE alone. A size is in bytes.
MOUNT_VOLUME = 33  # a spare drive's number, its size, a path, anything if read-only
FLUSH_VOLUME = 34  # a spare drive's number
GROW_DISK = 35  # the root disk's size
# Starts and ends of spans of the root disk, separated by spaces; answered by DONE and UNUSED.
FIND_UNUSED = 29  # a second field may have a spare drive's number, in place of the root disk
REPORT_FREE_PAGES = 30  # anything to start, nothing to stop; answered by DONE alone
# A "session" is two fields: SHELL_SESSION or CODE_CONTEXT, and an id or a name.
OPEN_SESSION = 40  # session, fingerprint, name, user, cwd, NAME=VALUEs; answered as LIST_SESSIONS
START_IN_SESSION = 41  # session, then as START, whose one argument is the script or the cell
LIST_SESSIONS = 42  # session, or its kind alone; answered by DONE, SESSIONs and DONE
CLOSE_SESSION = 43  # session
RESTART_CONTEXT = 44  # its id or name, a key under which it is restarted once (empty for none)
READ_REPORT = 45  # a cell's id; answered as READ_FILE
IN_SERVICE = 51  # a Compose service, then the kind and the payload of START or of a file request
IN_VOLUME = 38  # a spare drive's number, then the kind and the payload of a file request

SHELL_SESSION, CODE_CONTEXT = b"session", b"context"
DEFAULT_CONTEXT = b"default"

# Flags of START and ATTACH.
FOLLOW = 1
SHELL = 2
KEEP_AWAKE = 4
OPEN_INPUT = 8
UNTIL_OUTPUT_ENDS = 16
# A flag of START, for its cwd, and of a location.
FROM_HOME = 32
# Flags of a location.
AS_ROOT = 64
IN_PLACE = 128
DETAILED = 256
# A flag of START and ATTACH: DESCRIPTION comes before the output.
DESCRIBE = 512
# A flag of a location: a write replaces the file's metadata, and a DETAILED entry ends with it.
METADATA = 1024

# Answers.
DONE = 64
REFUSED = 65  # a code, a NUL, a message
OUTPUT = 66  # OUTPUT_HEAD, data
GAP = 67  # GAP_BODY
EXIT = 68  # EXIT_BODY
CHUNK = 69  # data
FILE_END = 70  # FILE_END_HEAD, the absolute path
COMMAND = 71  # COMMAND_HEAD, then the fields id, user, note, arguments
ENTRY = 72  # as `pack_entry` has it; if DETAILED, `pack_details` follows
CHANGE = 73  # a byte for its kind, a name
USAGE = 74  # USAGE_BODY
EXIT_OUTPUT_OPEN = 75  # as EXIT, while a background process still holds the command's output
# UNUSED_HEAD; for each section of memory its address and that of its page descriptors; and for each
# free range of the root disk its offset and its length. Each of those is a NUMBER_PAIR.
UNUSED = 76
SESSION = 84  # the fields id, name, user, its command's id, why it has ended, its folder
OF_SERVICE = 91  # a service, a NUL, a byte for COMMAND or DESCRIPTION, and its payload
DESCRIPTION = 93  # the folder in which the command started, a NUL, and then as COMMAND

OUTPUT_HEAD = struct.Struct("!BQ")  # stream, offset
GAP_BODY = struct.Struct("!BQQ")  # stream, offset, size
EXIT_BODY = struct.Struct("!BB")  # outcome, exit code
FILE_END_HEAD = struct.Struct("!Q")  # size
# pid, start in ns, terminal, the sizes of stdout and stderr so far, ended, outcome, exit code
COMMAND_HEAD = struct.Struct("!IQ?QQ?BB")
# The share of CPU in use, CPU seconds, then bytes: of memory used, cached and in all, and of the
# disk used and in all.
USAGE_BODY = struct.Struct("!ddQQQQQ")
# The offsets of a page descriptor's type, order and count of references; the type of a free page;
# the address at which memory ends; the number of sections.
UNUSED_HEAD = struct.Struct("!BBBiQH")
NUMBER_PAIR = struct.Struct("!QQ")
PAGE_BYTES, DESCRIPTOR_BYTES, SECTION_BYTES = 4096, 64, 128 * 1024**2
MAX_SECTIONS, MAX_FREE_RANGES = 2048, 8192

STDOUT, STDERR = range(2)
EXITED, SIGNALED, TIMED_OUT, OUT_OF_MEMORY = range(4)
CREATED, WRITTEN, REMOVED, MOVED_AWAY, ATTRIBUTES_CHANGED, OVERFLOWED = range(6)

_FIELD_COUNT = struct.Struct("!I")
_ENTRY_HEAD = struct.Struct("!IQqIII")


def frame(kind: int, payload: bytes = b"") -> bytes:
    return HEADER.pack(len(payload), VERSION, kind) + payload


def file_end(path: bytes, size_bytes: int) -> bytes:
    return frame(FILE_END, FILE_END_HEAD.pack(size_bytes) + path)


def pack_fields(fields: list[bytes]) -> bytes:
    """Joins the fields with NULs, so only the last one may contain a NUL."""
    return _FIELD_COUNT.pack(len(fields)) + b"\0".join(fields)


def unpack_fields(payload: bytes) -> list[bytes]:
    (count,) = _FIELD_COUNT.unpack_from(payload)
    return payload[_FIELD_COUNT.size :].split(b"\0", count - 1)


def pack_defaults(fields: list[bytes]) -> bytes:
    return DEFAULTS_FORMAT + b"\0".join(fields)


def pack_entry(
    mode: int, size: int, modified_ns: int, uid: int, gid: int, name: bytes, target: bytes
) -> bytes:
    """`mode` has the type's bits. A regular file with a target is a hard link."""
    return (
        _ENTRY_HEAD.pack(mode, size, *divmod(modified_ns, 10**9), uid, gid) + name + b"\0" + target
    )


def pack_details(owner: bytes, group: bytes, real_path: bytes, real_mode: int) -> bytes:
    return b"\0%b\0%b\0%b\0%d" % (owner, group, real_path, real_mode)


def pack_metadata(metadata: dict[bytes, bytes]) -> bytes:
    """Follows the details. It leaves out values with a NUL, and pairs beyond the limit."""
    packed = b""
    for key, value in metadata.items():
        pair = b"\0%b\0%b" % (key, value)
        if b"\0" not in value and len(packed) + len(pair) <= MAX_METADATA_BYTES:
            packed += pair
    return packed


def unpack_entry(payload: bytes) -> tuple[int, int, int, int, int, bytes, bytes]:
    mode, size, seconds, nanoseconds, uid, gid = _ENTRY_HEAD.unpack_from(payload)
    name, _, target = payload[_ENTRY_HEAD.size :].partition(b"\0")
    return mode, size, seconds * 10**9 + nanoseconds, uid, gid, name, target

"""The errors that the agent answers with. Their codes are values of the host's `Code`."""

import errno
import os

INVALID_REQUEST = b"invalid_request"
PERMISSION_DENIED = b"permission_denied"
NOT_FOUND = b"not_found"
FILE_NOT_FOUND = b"file_not_found"
TOO_LARGE = b"too_large"
IDEMPOTENCY_MISMATCH = b"idempotency_mismatch"
TOO_MANY = b"too_many"
GUEST_ERROR = b"guest_error"
DISK_FULL = b"disk_full"
INPUT_CLOSED = b"input_closed"
PORT_UNREACHABLE = b"port_unreachable"
NAME_TAKEN = b"name_taken"
SESSION_ENDED = b"session_ended"
UNSATISFIABLE = b"unsatisfiable"

_ERRNOS = {
    FILE_NOT_FOUND: (errno.ENOENT,),
    PERMISSION_DENIED: (errno.EACCES, errno.EPERM, errno.EROFS),
    DISK_FULL: (errno.ENOSPC, errno.EDQUOT),
    TOO_LARGE: (errno.EFBIG, errno.E2BIG),
    TOO_MANY: (errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.ENOMEM),
    INVALID_REQUEST: (
        *(errno.EISDIR, errno.ENOTDIR, errno.EEXIST, errno.ELOOP, errno.ENAMETOOLONG),
        *(errno.EINVAL, errno.ENXIO, errno.EBUSY, errno.ETXTBSY, errno.ENOTEMPTY, errno.EXDEV),
    ),
}
_CODES: dict[int | None, bytes] = {n: code for code, numbers in _ERRNOS.items() for n in numbers}
# A shell's exit codes for a program that it cannot run.
EXIT_CODES: dict[int | None, int] = {
    **dict.fromkeys((errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP), 127),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.ENOEXEC, errno.EISDIR, errno.ETXTBSY), 126),
}
_MAX_SHOWN_BYTES = 512


class RequestError(Exception):
    def __init__(self, code: bytes, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.message = message


def error_for(error: OSError, subject: bytes) -> RequestError:
    reason = os.strerror(error.errno or errno.EIO)
    return RequestError(_CODES.get(error.errno, GUEST_ERROR), f"{printable(subject)}: {reason}")


def printable(name: bytes) -> str:
    return name[:_MAX_SHOWN_BYTES].decode(errors="replace")

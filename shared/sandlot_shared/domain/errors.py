"""The stable codes of request errors, and the causes of failures with whose fault each is."""

from enum import StrEnum
from http import HTTPStatus
from typing import Literal

Fault = Literal["platform", "guest", "caller", "unknown"]


class Code(StrEnum):
    """Why a call was refused."""

    INVALID_REQUEST = "invalid_request"
    UNAUTHORIZED = "unauthorized"
    PERMISSION_DENIED = "permission_denied"
    NOT_FOUND = "not_found"
    FILE_NOT_FOUND = "file_not_found"
    METHOD_NOT_ALLOWED = "method_not_allowed"
    REQUEST_TIMEOUT = "request_timeout"
    WRONG_STATE = "wrong_state"
    NAME_TAKEN = "name_taken"
    INPUT_CLOSED = "input_closed"
    SESSION_ENDED = "session_ended"
    CURSOR_EXPIRED = "cursor_expired"
    CURSOR_LOST = "cursor_lost"
    TOO_LARGE = "too_large"
    HEADERS_TOO_LARGE = "headers_too_large"
    IDEMPOTENCY_MISMATCH = "idempotency_mismatch"
    UNSATISFIABLE = "unsatisfiable"
    TOO_MANY = "too_many"
    RATE_LIMITED = "rate_limited"
    INTERNAL = "internal"
    GUEST_ERROR = "guest_error"
    PORT_UNREACHABLE = "port_unreachable"
    UNAVAILABLE = "unavailable"
    DISK_FULL = "disk_full"


STATUS = {
    Code.INVALID_REQUEST: HTTPStatus.BAD_REQUEST,
    Code.UNAUTHORIZED: HTTPStatus.UNAUTHORIZED,
    Code.PERMISSION_DENIED: HTTPStatus.FORBIDDEN,
    Code.NOT_FOUND: HTTPStatus.NOT_FOUND,
    Code.FILE_NOT_FOUND: HTTPStatus.NOT_FOUND,
    Code.METHOD_NOT_ALLOWED: HTTPStatus.METHOD_NOT_ALLOWED,
    Code.REQUEST_TIMEOUT: HTTPStatus.REQUEST_TIMEOUT,
    Code.WRONG_STATE: HTTPStatus.CONFLICT,
    Code.NAME_TAKEN: HTTPStatus.CONFLICT,
    Code.INPUT_CLOSED: HTTPStatus.CONFLICT,
    Code.SESSION_ENDED: HTTPStatus.CONFLICT,
    Code.CURSOR_EXPIRED: HTTPStatus.GONE,
    Code.CURSOR_LOST: HTTPStatus.GONE,
    Code.TOO_LARGE: HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    Code.HEADERS_TOO_LARGE: HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE,
    Code.IDEMPOTENCY_MISMATCH: HTTPStatus.UNPROCESSABLE_ENTITY,
    Code.UNSATISFIABLE: HTTPStatus.UNPROCESSABLE_ENTITY,
    Code.TOO_MANY: HTTPStatus.TOO_MANY_REQUESTS,
    Code.RATE_LIMITED: HTTPStatus.TOO_MANY_REQUESTS,
    Code.INTERNAL: HTTPStatus.INTERNAL_SERVER_ERROR,
    Code.GUEST_ERROR: HTTPStatus.BAD_GATEWAY,
    Code.PORT_UNREACHABLE: HTTPStatus.BAD_GATEWAY,
    Code.UNAVAILABLE: HTTPStatus.SERVICE_UNAVAILABLE,
    Code.DISK_FULL: HTTPStatus.INSUFFICIENT_STORAGE,
}


class RequestError(Exception):
    """A call that cannot be carried out. The message is written for its caller."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.message = message


class NoRoomYet(RequestError):
    """A VM cannot be queued or started until others have ended."""


class VolumeChanged(RequestError):
    """A volume has a newer version than the one that a request builds on."""


class Cause(StrEnum):
    """Why an operation or a sandbox failed."""

    NO_CAPACITY = "no_capacity"
    QUOTA_EXCEEDED = "quota_exceeded"
    TIMED_OUT = "timed_out"
    START_FAILED = "start_failed"
    WORKER_ERROR = "worker_error"
    WORKER_LOST = "worker_lost"
    VM_LOST = "vm_lost"
    HOST_OUT_OF_MEMORY = "host_out_of_memory"
    VMM_EXITED = "vmm_exited"
    GUEST_SHUTDOWN = "guest_shutdown"
    GUEST_PANIC = "guest_panic"
    GUEST_UNRESPONSIVE = "guest_unresponsive"
    HOST_DISK_FULL = "host_disk_full"
    STORE_FULL = "store_full"
    STORE_UNREACHABLE = "store_unreachable"
    SNAPSHOT_DAMAGED = "snapshot_damaged"
    SNAPSHOT_INCOMPATIBLE = "snapshot_incompatible"
    BUILD_FAILED = "build_failed"
    MOUNT_FAILED = "mount_failed"
    REGION_LOST = "region_lost"
    REGION_UNREACHABLE = "region_unreachable"
    REGION_REFUSED = "region_refused"
    NOT_IDLE = "not_idle"
    WRONG_STATE = "wrong_state"
    CANCELED = "canceled"


# The causes of a failed start that pass once other sandboxes have ended.
LACK_OF_ROOM = (
    Cause.NO_CAPACITY,
    Cause.QUOTA_EXCEEDED,
    Cause.HOST_DISK_FULL,
    Cause.HOST_OUT_OF_MEMORY,
)

FAULT: dict[Cause, Fault] = {
    Cause.NO_CAPACITY: "platform",
    Cause.QUOTA_EXCEEDED: "caller",
    Cause.TIMED_OUT: "platform",
    Cause.WORKER_LOST: "platform",
    Cause.START_FAILED: "platform",
    Cause.WORKER_ERROR: "platform",
    Cause.VM_LOST: "platform",
    Cause.HOST_OUT_OF_MEMORY: "platform",
    Cause.VMM_EXITED: "unknown",
    Cause.GUEST_SHUTDOWN: "guest",
    Cause.GUEST_PANIC: "guest",
    Cause.GUEST_UNRESPONSIVE: "guest",
    Cause.HOST_DISK_FULL: "platform",
    Cause.STORE_FULL: "platform",
    Cause.STORE_UNREACHABLE: "platform",
    Cause.SNAPSHOT_DAMAGED: "platform",
    Cause.SNAPSHOT_INCOMPATIBLE: "platform",
    Cause.BUILD_FAILED: "caller",
    Cause.MOUNT_FAILED: "caller",
    Cause.REGION_LOST: "platform",
    Cause.REGION_UNREACHABLE: "platform",
    Cause.REGION_REFUSED: "unknown",
    Cause.NOT_IDLE: "caller",
    Cause.WRONG_STATE: "caller",
    Cause.CANCELED: "caller",
}


class Failed(Exception):
    """A step of an operation failed, for one of the documented causes."""

    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(message)
        self.cause = cause
        self.message = message

"""The commands that more than one kind of resource takes."""

from datetime import datetime, timedelta

from msgspec import Struct

from sandlot_shared.domain.errors import Cause
from sandlot_shared.domain.events import Failure
from sandlot_shared.domain.operations import Pending
from sandlot_shared.protocol.messages import Report
from sandlot_shared.protocol.transfers import Transferred


class Cancel(Struct, frozen=True):
    """An operation that has ended already is left as it is."""

    operation_id: str
    why: Failure | None = None
    """For a build that is not canceled by its caller."""


class Observe(Struct, frozen=True):
    """A worker has reported on a VM."""

    worker_id: str
    report: Report


class ObserveTransfer(Struct, frozen=True):
    """The snapshotter beside this worker has finished a store or a fetch."""

    worker_id: str
    report: Transferred


class Lose(Struct, frozen=True):
    """The worker has been silent for its whole grace period.

    If the resource is then restored elsewhere, that operation gets `operation_id`.
    """

    worker_id: str
    operation_id: str
    is_from_backup: bool = False
    """The record was restored from a backup, so nothing that it has on the worker can come back."""

    @property
    def why(self) -> str:
        if self.is_from_backup:
            return f"the region was restored from a backup, without its worker, {self.worker_id}"
        return f"its worker, {self.worker_id}, has stopped answering"


class Tick(Struct, frozen=True):
    """Act on a timer that is due. An operation that this sets off gets `operation_id`."""

    operation_id: str
    idle_s: float = 0
    """How long the sandbox has had no call. It is 0 unless a heartbeat led to this command."""


class Expire(Struct, frozen=True):
    """End the active operation, if its present stage has taken longer than its limit."""

    timeout_s: float
    transfer_timeout_s: float

    def overdue(self, active: Pending, now: datetime, extra_s: float = 0) -> Failure | None:
        """Why it fails, if it is overdue. `extra_s` is added to a worker's limit."""
        timeout_s, who = self.timeout_s + extra_s, "worker"
        if active.stage in ("store", "fetch"):
            timeout_s, who = self.transfer_timeout_s, "snapshotter"
        elif active.stage == "region":
            timeout_s, who = self.transfer_timeout_s, "other region"
        if active.started_at is None or now < active.started_at + timedelta(seconds=timeout_s):
            return None
        message = f"the {who} did not finish its part of the {active.kind} within {timeout_s:g} s"
        return Failure(Cause.TIMED_OUT, message)

"""The parts of the worker that all of its sandboxes share."""

from dataclasses import dataclass

from sandlot_shared.runtime.activity_buffer import ActivityBuffer
from sandlot_worker.builds.builder import Builder
from sandlot_worker.builds.uploads import Uploads
from sandlot_worker.control.lease import Lease
from sandlot_worker.control.report_sender import ReportSender
from sandlot_worker.egress.controller import EgressController
from sandlot_worker.microvm.vm_host import VmHost
from sandlot_worker.sandboxes.records import RecordStore


@dataclass(frozen=True)
class WorkerContext:
    host: VmHost
    builder: Builder
    uploads: Uploads
    egress: EgressController
    lease: Lease
    activity: ActivityBuffer
    reports: ReportSender
    records: RecordStore
    worker_key: bytes

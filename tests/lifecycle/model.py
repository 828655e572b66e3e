"""Drives the pure lifecycle as the store would, with a clock that the test moves."""

from datetime import UTC, datetime, timedelta
from itertools import count

from sandlot_shared.errors import Cause
from sandlot_shared.events import Capture, Failure, Options, Spec
from sandlot_shared.lifecycle import commands, decide
from sandlot_shared.lifecycle.orders import order_for, transfer_for
from sandlot_shared.lifecycle.views import fold
from sandlot_shared.messages import Report
from sandlot_shared.transfers import Transferred

WORKER = "w1"
TIMEOUT_S = 100
NO_ROOM = commands.GiveUpWaiting(Failure(Cause.NO_CAPACITY, "full"))
CAPTURE = Capture(frozen_ms=1, architecture="x86_64", compatibility="here", platform="qemu 7.2")


class Model:
    def __init__(self, **spec):
        self.now = datetime(2030, 1, 1, tzinfo=UTC)
        self.sandbox = None
        self.history = []
        self.operations = {}
        self._ids = (f"op{number}" for number in count())
        self.creation = next(self._ids)
        spec = Spec(**{"template": "base", "queue_timeout_s": 60} | spec)
        self.apply(commands.Create("sb1", "tn1", spec, self.creation))

    @property
    def order(self):
        return order_for(self.sandbox)

    @property
    def transfer(self):
        return transfer_for(self.sandbox)

    def apply(self, command):
        """The types of the events that follow."""
        events = [(event, self.now) for event in decide(self.sandbox, command, self.now)]
        self.sandbox, touched = fold(self.sandbox, events)
        self.history += events
        self.operations |= touched
        return [event.type for event, _ in events]

    def request(self, kind, **options):
        operation_id = next(self._ids)
        self.apply(commands.Request(kind, operation_id, None, Options(**options)))
        return operation_id

    def report(self, order=None, worker=WORKER, **changes):
        """By default, that the present order has been carried out."""
        order = order or self.order
        fields = {
            "epoch": order.epoch,
            "version": order.version,
            "phase": order.goal,
            "instance": order.instance,
            "capture": CAPTURE if order.capture else None,
        } | changes
        return self.apply(commands.Observe(worker, Report(sandbox_id="sb1", **fields)))

    def place(self):
        if waiting := self.sandbox.waiting:
            self.apply(commands.Place(waiting.id, WORKER))
        return self

    def transferred(self, transfer=None, cause=None):
        transfer = transfer or self.transfer
        report = Transferred(
            direction=transfer.direction,
            sandbox_id="sb1",
            operation_id=transfer.operation_id,
            layer_id=transfer.layer_id,
            failure=Failure(cause, "") if cause else None,
        )
        return self.apply(commands.ObserveTransfer(WORKER, report))

    def stored(self, kind, **options):
        """An operation that captures, carried through. Gives its id."""
        operation_id = self.request(kind, **options)
        self.report()
        self.transferred()
        return operation_id

    def suspended(self):
        self.stored("suspend")
        return self

    def tick(self, idle_s=0):
        return self.apply(commands.Tick(next(self._ids), idle_s))

    def running(self):
        self.place().report(source="boot")
        return self

    def after(self, seconds):
        self.now += timedelta(seconds=seconds)
        return self

    def expire(self):
        return self.apply(commands.Expire(TIMEOUT_S, TIMEOUT_S))

    def outcome(self, operation_id):
        operation = self.operations[operation_id]
        return operation.error.code if operation.error else operation.state

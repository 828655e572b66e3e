"""Which events a command leads to."""

from datetime import datetime
from typing import assert_never

from sandlot_shared import events
from sandlot_shared.events import Event
from sandlot_shared.lifecycle import commands, departures, reports, requests, timers
from sandlot_shared.lifecycle.draft import Draft
from sandlot_shared.lifecycle.state import Sandbox


def decide(sandbox: Sandbox | None, command: commands.Command, now: datetime) -> list[Event]:
    """No events means nothing to do. Raises `Refusal` for what a caller may not ask."""
    if isinstance(command, commands.Create):
        return [] if sandbox else _create(command)
    if sandbox is None:
        return []
    draft = Draft(sandbox, now)
    match command:
        case commands.Request():
            requests.request(draft, command)
        case commands.Update():
            requests.update(draft, command)
        case commands.ChangeTemplate():
            requests.change_template(draft, command)
        case commands.Place():
            _place(draft, command)
        case commands.GiveUpWaiting():
            if sandbox.queue_deadline and (command.at_once or now >= sandbox.queue_deadline):
                draft.fail(command.failure)
        case commands.Observe():
            if command.worker_id == sandbox.worker_id:
                reports.observe(draft, command.report)
        case commands.ObserveTransfer():
            if command.worker_id == sandbox.worker_id:
                reports.observe_transfer(draft, command.report)
        case commands.FinishFork():
            if sandbox.active and sandbox.active.id == command.operation_id:
                draft.succeed(**command.result)
        case commands.Expire():
            timers.expire(draft, command)
        case commands.Tick():
            timers.tick(draft, command)
        case commands.Lose():
            departures.lose(draft, command)
        case commands.Recover():
            departures.recover(draft, command)
        case commands.Move():
            departures.move(draft, command)
        case _:
            assert_never(command)
    requests.start_next(draft)
    return draft.events


def _create(command: commands.Create) -> list[Event]:
    operation_id = command.operation_id
    created: list[Event] = [
        events.SandboxRequested(
            command.sandbox_id, command.tenant_id, command.spec, operation_id=operation_id
        ),
        events.OperationRequested(
            "create", command.traceparent, command.options, operation_id=operation_id
        ),
    ]
    if then := command.then:
        created.append(
            events.OperationRequested(
                then.kind, then.traceparent, then.options, operation_id=then.operation_id
            )
        )
    return created


def _place(draft: Draft, command: commands.Place) -> None:
    """The choice was made for one operation, and may not suit the next."""
    waiting = draft.sandbox.waiting
    if waiting and waiting.id == command.operation_id:
        epoch = draft.sandbox.epoch + 1
        draft.emit(events.SandboxPlaced(command.worker_id, epoch, operation_id=waiting.id))
        draft.emit(events.OperationStarted(operation_id=waiting.id))

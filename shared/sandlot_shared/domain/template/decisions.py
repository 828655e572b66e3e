"""Which events a command leads to in a template's stream."""

from datetime import datetime
from typing import assert_never

from sandlot_shared.domain import events
from sandlot_shared.domain.commands import Cancel, Expire, Lose, Observe, ObserveTransfer
from sandlot_shared.domain.decider import (
    Decision,
    Draft,
    check_operation_bytes,
    check_operation_count,
)
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.domain.placement import GiveUpWaiting, Place
from sandlot_shared.domain.template import builds, commands
from sandlot_shared.domain.template.orders import demand_of
from sandlot_shared.domain.template.state import Template, evolve, options_of
from sandlot_shared.protocol import wire

Command = (
    commands.Build
    | commands.Open
    | commands.FinishCapture
    | commands.Change
    | commands.Untag
    | commands.RemoveVersion
    | Cancel
    | Place
    | GiveUpWaiting
    | Observe
    | ObserveTransfer
    | Lose
    | Expire
)

# A template is one item of a page, with all its versions, and every append rewrites its state.
MAX_VERSIONS = 10_000
MAX_TAGS_IN_ALL = 50_000


def decide(template: Template | None, command: Command, now: datetime) -> Decision:
    """No events means nothing to do. Raises `RequestError` for what a caller may not ask."""
    if template is None:
        if not isinstance(command, commands.Build | commands.Open):
            return []
        operation_id = command.operation_id if isinstance(command, commands.Build) else None
        created = events.TemplateCreated(
            command.template_id, command.tenant_id, command.name, operation_id=operation_id
        )
        return [created, *decide(evolve(None, created, now), command, now)]
    draft = Draft(evolve, template, now)
    match command:
        case commands.Build():
            _request_build(draft, command)
        case commands.Open():
            pass
        case commands.Change():
            _change(draft, command)
        case commands.Untag():
            if version_id := command.snapshot_id or template.tags.get(command.tag):
                draft.emit(
                    events.TemplateChanged(version_id, command.tag, template.pool_size, True)
                )
        case commands.RemoveVersion():
            draft.emit(
                events.TemplateVersionRemoved(
                    command.snapshot_id, operation_id=command.operation_id
                )
            )
        case commands.FinishCapture():
            builds.finish_capture(draft, command)
        case Cancel():
            builds.cancel(draft, command)
        case Place():
            builds.place(draft, command)
        case GiveUpWaiting():
            if command.ends(demand_of(template), now):
                draft.fail(command.failure)
        case Observe():
            builds.observe(draft, command)
        case ObserveTransfer():
            builds.observe_transfer(draft, command)
        case Lose():
            builds.lose(draft, command)
        case Expire():
            builds.expire(draft, command)
        case _:
            assert_never(command)
    builds.start_next(draft)
    return draft.decision


def _request_build(draft: Draft[Template], command: commands.Build) -> None:
    template, called = draft.state, f"template {draft.state.name}"
    check_operation_count(template, called)
    if len(template.versions) + len(template.operations) >= MAX_VERSIONS:
        message = f"a template has at most {MAX_VERSIONS} versions; delete some"
        raise RequestError(Code.TOO_MANY, message)
    _check_tag_count(template, len(command.options.tags))
    draft.emit(
        events.OperationRequested(
            "build", command.traceparent, command.options, operation_id=command.operation_id
        )
    )
    check_operation_bytes(draft.state, called)


def _change(draft: Draft[Template], command: commands.Change) -> None:
    template, tag = draft.state, command.tag
    version = next((each for each in template.versions if each.id == command.snapshot_id), None)
    if version is None and not command.is_foreign:
        raise RequestError(Code.NOT_FOUND, "that version has just been deleted")
    latest_id = command.latest_id or template.tags.get(wire.DEFAULT_TAG)
    is_latest = tag == wire.DEFAULT_TAG or latest_id == command.snapshot_id
    if command.pool_size is not None and not is_latest:
        message = f"pool_size: only the version tagged {wire.DEFAULT_TAG} has a pool"
        raise RequestError(Code.INVALID_REQUEST, message)
    if version and tag and tag not in version.tagged:
        if len(version.tagged) >= wire.MAX_TAGS:
            raise RequestError(Code.TOO_MANY, f"a version can be given {wire.MAX_TAGS} tags")
        _check_tag_count(template, 1)
    pool_size = template.pool_size if command.pool_size is None else command.pool_size
    draft.emit(events.TemplateChanged(command.snapshot_id, tag, pool_size))


def _check_tag_count(template: Template, more: int) -> None:
    given = sum(len(each.tagged) for each in template.versions)
    queued = sum(len(options_of(each).tags) for each in template.operations)
    if given + queued + more > MAX_TAGS_IN_ALL:
        message = f"a template's versions can be given {MAX_TAGS_IN_ALL} tags in all; delete some"
        raise RequestError(Code.TOO_MANY, message)

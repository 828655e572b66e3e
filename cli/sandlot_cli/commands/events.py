"""events: the history, as lines for people or as CloudEvents."""

from typing import Annotated

from cyclopts import Parameter

from sandlot import Client, CloudEvent
from sandlot_cli.commands.operations import Target, find_target
from sandlot_cli.commands.options import (
    Actor,
    EventTypes,
    MetadataFilter,
    Regions,
    find_live_or_deleted,
    flag,
    parse_metadata,
)
from sandlot_cli.errors import CliError
from sandlot_cli.event_summaries import Summarizer
from sandlot_cli.output import plain, print_json

# An operation's other events have the actor of its request, and need not repeat it.
_DECIDED_BY_A_KEY = ("operation.requested", "operation.canceled")


def events(
    sandbox: Annotated[str | None, Parameter(help="Only this sandbox's events.")] = None,
    /,
    *,
    follow: Annotated[bool, flag("Go on with live events.", short="-f")] = False,
    new: Annotated[bool, flag("Follow, and leave out the history.")] = False,
    type: EventTypes = (),
    metadata: MetadataFilter = (),
    operation: Annotated[str | None, Parameter(help="Only this operation's events.")] = None,
    target: Target = None,
    actor: Actor = None,
    cursor: Annotated[str | None, Parameter(help="Start after the event with this cursor.")] = None,
    regions: Regions = None,
    json: Annotated[bool, flag("Print one CloudEvent a line, with all its fields.")] = False,
) -> None:
    if new and (cursor or regions):
        raise CliError("--new does not go with --cursor or --regions")
    cursor = Client.default().event_cursor() if new else cursor
    sandbox_id = None if sandbox is None else find_live_or_deleted(sandbox).id
    printer = EventPrinter(json, names_subject=sandbox is None)
    for event in Client.default().events(
        follow=follow or new,
        sandbox_id=sandbox_id,
        type=type,
        metadata=parse_metadata(metadata),
        operation_id=operation,
        target_id=None if target is None else find_target(target),
        actor=actor,
        cursor=cursor,
        regions=regions,
    ):
        printer.print(event)


class EventPrinter:
    def __init__(self, json: bool, *, names_subject: bool = False) -> None:
        self._json = json
        self._names_subject = names_subject
        self._summarizer = Summarizer()

    def print(self, event: CloudEvent) -> None:
        if self._json:
            print_json(event, one_line=True)
            return
        subject = f"{event.subject}  " if self._names_subject else ""
        head = f"{event.time.astimezone():%Y-%m-%d %H:%M:%S}  {subject}{event.type:<23}  "
        summary = self._summarizer.summarize(event)
        if event.actor and (not event.operationid or event.type in _DECIDED_BY_A_KEY):
            summary += f" (key {event.actor})"
        is_log = event.type == "build.output"
        for line in summary.splitlines() if is_log else [summary]:
            print(plain(head + line).rstrip(), flush=True)

"""Which key each event names as its actor.

An operation remembers the key that requested it, and its events name that key, whichever process
records them and in whichever stream. An event outside any operation names the key whose call is
being decided. So does a cancel, since the requester did not cause it. A timer, a drain or a
failover is no call, and has no key.
"""

from msgspec.structs import replace

from sandlot_shared.domain import events
from sandlot_shared.domain.commands import Lose
from sandlot_shared.domain.decider import Decision, FollowUp, Resource
from sandlot_shared.domain.events import Event

_LOSSES = events.SandboxFailed | events.SandboxUnplaced | events.BuildUnplaced


class Attribution:
    """Names the actors of one command's events, and of its follow-ups' events."""

    def __init__(self, command: object, caller: str | None) -> None:
        self._caller = caller
        self._is_failover = isinstance(command, Lose)
        self._of_operation: dict[str | None, str | None] = {}

    def signed(
        self, before: Resource | None, decision: Decision, requester: str | None
    ) -> list[tuple[Event | FollowUp, str | None]]:
        """Each item with its actor. The operations that the decision requests are `requester`'s.

        A follow-up has the actor of the event before it, and is the requester of what it leads to.
        """
        for pending in before.operations if before else ():
            self._of_operation[pending.id] = pending.actor
        for each in decision:
            if isinstance(each, events.OperationRequested):
                self._of_operation[each.operation_id] = requester
            elif isinstance(each, events.OperationCanceled):
                self._of_operation[each.operation_id] = self._caller
        items: list[tuple[Event | FollowUp, str | None]] = []
        actor = requester
        for each in decision:
            if isinstance(each, events.OperationRequested):
                each, actor = replace(each, actor=requester), requester
            elif self._is_failover and isinstance(each, _LOSSES):
                actor = None
            elif not isinstance(each, FollowUp):
                actor = self._of_operation.get(each.operation_id, self._caller)
            items.append((each, actor))
        return items

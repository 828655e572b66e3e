"""Gives waiting sandboxes a worker, in the order of their requests."""

import tenacity

from sandlot_scheduler.dispatch import Dispatcher
from sandlot_scheduler.isolation import isolated
from sandlot_shared import telemetry
from sandlot_shared.lifecycle import Sandbox, commands
from sandlot_shared.placement import NoRoom, place
from sandlot_shared.store import Store, sandboxes, workers
from sandlot_shared.store.projections import Overbooked


class Placer:
    def __init__(self, store: Store, dispatcher: Dispatcher) -> None:
        self._store = store
        self._dispatcher = dispatcher

    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(Overbooked),
        stop=tenacity.stop_after_attempt(5),
        reraise=True,
    )
    async def place_waiting(self) -> None:
        """One that does not fit lets smaller ones pass, and fails at its deadline."""
        fleet = None
        for sandbox in await sandboxes.waiting(self._store):
            if fleet is None:
                fleet = await workers.list_workers(self._store)
            choice = place(sandbox, fleet)
            if not isinstance(choice, NoRoom):
                await self._apply(sandbox, commands.Place(sandbox.operations[0].id, choice.id))
                fleet = None
            else:
                await self._apply(sandbox, commands.GiveUpWaiting(choice.failure, choice.hopeless))

    async def _apply(self, sandbox: Sandbox, command: commands.Command) -> None:
        waiting = sandbox.operations[0]
        with (
            isolated(sandbox),
            telemetry.span("scheduler.place", waiting.traceparent, operation_id=waiting.id),
        ):
            await self._dispatcher.apply(sandbox, command)

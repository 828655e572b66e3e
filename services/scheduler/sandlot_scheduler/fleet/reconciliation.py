"""Compares a worker's heartbeat with the record, and steps each resource on which they differ."""

from contextlib import suppress

from sandlot_scheduler.controllers.error_boundary import error_boundary
from sandlot_scheduler.controllers.orders import OrderSender
from sandlot_scheduler.controllers.router import Controllers
from sandlot_shared.domain.commands import Observe, Tick
from sandlot_shared.domain.errors import RequestError
from sandlot_shared.domain.id_kinds import kind_of
from sandlot_shared.domain.sandbox import Sandbox, commands
from sandlot_shared.protocol.messages import Heartbeat, Report, dismissal
from sandlot_shared.runtime.ids import Kind, new_id
from sandlot_shared.store import Store
from sandlot_shared.store.projections import sandboxes, templates
from sandlot_shared.store.state import checkpoints


class Reconciler:
    """A VM that a heartbeat lacks is not taken for lost, since the record may be the newer of
    the two. The worker gets the order again, and its answer decides.
    """

    def __init__(self, store: Store, controllers: Controllers, orders: OrderSender) -> None:
        self._store = store
        self._controllers = controllers
        self._orders = orders

    async def reconcile(
        self, worker_id: str, out_of_sync: list[Sandbox], heartbeat: Heartbeat
    ) -> None:
        reports = {report.sandbox_id: report for report in heartbeat.holdings}
        for sandbox in out_of_sync:
            with error_boundary(sandbox.id):
                if sandbox.worker_id == worker_id:
                    await self._reconcile_sandbox(sandbox, worker_id, reports.get(sandbox.id))
                else:  # It has been placed elsewhere since.
                    await self._orders.send_order(
                        worker_id, dismissal(sandbox.id, sandbox.epoch, 0)
                    )
        await self._reconcile_builds(worker_id, reports, heartbeat.starting)

    async def checkpoint_changed(self, worker_id: str, heartbeat: Heartbeat) -> None:
        """No checkpoint is taken while it could not be stored, or the host's disk is short."""
        await checkpoints.record_changes(self._store, worker_id, heartbeat.holdings)
        status = heartbeat.status
        if status.store_error or (status.health and status.health.pressure == "disk"):
            return
        for sandbox_id in await checkpoints.claim_due(self._store, worker_id):
            with error_boundary(sandbox_id):
                await self._controllers.step(sandbox_id, commands.Checkpoint(self._new_id()))

    async def _reconcile_sandbox(
        self, sandbox: Sandbox, worker_id: str, report: Report | None
    ) -> None:
        step = self._controllers.sandboxes.step
        if report:
            observed = commands.Recover(worker_id, report), Observe(worker_id, report)
            # A lost sandbox whose volume has gone to another writer is refused, and stays paused.
            with suppress(RequestError):
                if await step(sandbox, *observed):
                    return
        rank = sandbox.epoch, sandbox.goal_version
        if report is None or report.rank < rank or report.phase != sandbox.goal:
            await step(sandbox, resend=True)
        elif (limit_s := sandbox.spec.timers.idle_timeout_s) and report.idle_s >= limit_s:
            await step(sandbox, Tick(self._new_id(), report.idle_s))

    async def _reconcile_builds(
        self, worker_id: str, reports: dict[str, Report], starting: dict[str, tuple[int, int]]
    ) -> None:
        """Steps the builds that are placed here, and destroys the VMs of all other builds.

        A template remembers only its last VM, so the order for a stray one takes its rank from
        the heartbeat.
        """
        ranks = {vm_id: report.rank for vm_id, report in reports.items()} | starting
        strays = {each for each in ranks if kind_of(each) == Kind.BUILD_VM}
        if ranks:
            strays.update(await sandboxes.retired(self._store, list(ranks)))
        for template in await templates.reserved_on(self._store, worker_id):
            assert template.vm is not None
            strays.discard(template.vm.id)
            report = reports.get(template.vm.id)
            is_answered = report and report.rank >= (template.vm.epoch, template.vm.order_version)
            with error_boundary(template.id):
                if report and is_answered:
                    await self._controllers.templates.step(template, Observe(worker_id, report))
                else:
                    await self._controllers.templates.step(template, resend=True)
        for vm_id in strays:
            epoch, version = ranks[vm_id]
            await self._orders.send_order(worker_id, dismissal(vm_id, epoch, version + 1))

    def _new_id(self) -> str:
        return new_id(Kind.OPERATION, self._store.region)

"""Suspends all running sandboxes before the stack stops, so that they survive until `up`."""

import asyncio
import logging
import time
from collections.abc import Mapping

import asyncpg
import structlog
from tenacity import AsyncRetrying, retry_if_exception_type, wait_fixed

from sandlot_cli.stack.progress import Progress
from sandlot_cli.stack.state.runtime import CRASH_LOOP_DEATHS, Runtime
from sandlot_shared.domain.errors import RequestError
from sandlot_shared.domain.id_kinds import kind_of
from sandlot_shared.domain.sandbox import Sandbox, commands
from sandlot_shared.runtime.ids import Kind, new_id
from sandlot_shared.runtime.settings import ControlSettings, HostSettings, SettingsError, load
from sandlot_shared.store import OUTAGES, Store, open_store
from sandlot_shared.store.log.append import append
from sandlot_shared.store.projections import operations, sandboxes, templates
from sandlot_shared.store.projections.sandboxes import SANDBOXES
from sandlot_shared.store.state import workers
from sandlot_worker.microvm.layout import Layout
from sandlot_worker.microvm.records import MachineFiles

_POLL_S = 0.1
# Time for the supervisor to bring a process back, and for a worker to report again.
_TIMEOUT_S = 15
# Time for the scheduler to hand the capacity that a suspend freed to a sandbox in the queue.
_PLACEMENT_S = 2


class CannotDrain(Exception):
    """The stack cannot suspend anything."""


def suspend_all(runtime: Runtime, host: HostSettings, *, wait_for_builds: bool) -> dict[str, str]:
    """Returns the sandboxes that could not be suspended, each with the reason.

    A build cannot be suspended, so the choice is to wait for its end or to cut it off.
    """
    # Silence the store's log of each failed attempt, since the caller reports failures itself.
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.ERROR))
    try:
        return asyncio.run(_Drain(runtime, host, wait_for_builds).run())
    except (CannotDrain, SettingsError, asyncpg.PostgresError) as error:
        reason = str(error)
    except OUTAGES as error:
        reason = f"the database is not answering: {error}"
    return {each: reason for each in running_vms(host) if kind_of(each) != Kind.BUILD_VM}


class _Drain:
    def __init__(self, runtime: Runtime, host: HostSettings, wait_for_builds: bool) -> None:
        self._waits_for_builds = wait_for_builds
        self._runtime = runtime
        self._host = host
        self._progress = Progress()
        self._worker_id = ""
        self._operation_ids: dict[str, str] = {}
        self._failures: dict[str, str] = {}
        self._deaths_before = roster.early_deaths if (roster := runtime.roster()) else {}
        self._database_heard_at = self._worker_heard_at = time.monotonic()

    async def run(self) -> dict[str, str]:
        plan = {program.name: program.environ for program in self._runtime.plan()}
        if "scheduler" not in plan:
            joined = "this host has only a worker; first run `sandlot leave`"
            raise CannotDrain(joined if plan else "the stack's processes are gone")
        self._worker_id = plan["worker"]["SANDLOT_WORKER_ID"]

        def should_stop(_: object) -> bool:
            silent_s = time.monotonic() - self._database_heard_at
            return silent_s > _TIMEOUT_S or not running_vms(self._host)

        retrying = AsyncRetrying(
            retry=retry_if_exception_type(OUTAGES),
            stop=should_stop,
            wait=wait_fixed(_POLL_S),
            reraise=True,
        )
        await retrying(self._connect_and_drain, plan["scheduler"])
        return self._failures

    async def _connect_and_drain(self, environ: Mapping[str, str]) -> None:
        settings = load(ControlSettings, environ)
        store = await open_store(settings.database_url, settings.region, patience_s=0)
        try:
            await self._drain(store)
        finally:
            await store.close()

    async def _drain(self, store: Store) -> None:
        """Reads the live sandboxes on every pass, since a create or a fork may still add some."""
        busy_at, worker_id = time.monotonic(), self._worker_id
        while True:
            live = {each.id: each for each in await sandboxes.live(store)}
            self._database_heard_at = time.monotonic()
            # Forget the failures of sandboxes that have ended since, which have nothing to lose.
            self._failures = {key: why for key, why in self._failures.items() if key in live}
            ours = (each for each in live.values() if each.reserved_on in (None, worker_id))
            left = [each for each in ours if each.id not in self._failures]
            placed = [each for each in left if each.reserved_on]
            building = await templates.building(store) if self._waits_for_builds else []
            running = [e for e in building if e.running_vm and e.running_vm.worker_id == worker_id]
            if placed or running:
                self._check_processes()
                if await self._is_worker_silent(store):
                    reason = f"its worker, {worker_id}, is silent"
                    self._failures |= {each.id: reason for each in placed}
                    return
                for sandbox in placed:
                    await self._advance(store, sandbox)
                names = ", ".join(sorted({each.name for each in running}))
                self._progress.step(
                    f"Suspending sandboxes: {len(placed)} to go"
                    if placed
                    else f"Waiting for the builds of {names}; --force does not wait"
                )
                busy_at = time.monotonic()
            elif not (left or building) or time.monotonic() - busy_at > _PLACEMENT_S:
                return
            await asyncio.sleep(_POLL_S)

    async def _advance(self, store: Store, sandbox: Sandbox) -> None:
        if operation_id := self._operation_ids.get(sandbox.id):
            if any(each.id == operation_id for each in sandbox.operations):
                return
            ended = await operations.load(store, sandbox.tenant_id, operation_id)
            if ended.state == "failed" and ended.error:
                self._failures[sandbox.id] = f"{ended.error.message} ({ended.error.code})"
                return
        request = commands.Request("suspend", new_id(Kind.OPERATION, store.region))
        try:
            await append(store, SANDBOXES, sandbox.id, request)
        except RequestError as refusal:
            # If it has pending operations, it is being deleted or its queue is full. Both are
            # temporary, so the next pass tries again.
            if not sandbox.operations:
                self._failures[sandbox.id] = refusal.message
        else:
            self._operation_ids[sandbox.id] = request.operation_id

    def _check_processes(self) -> None:
        roster = self._runtime.roster()
        if roster is None:
            raise CannotDrain("the stack's processes are gone")
        for process in roster.processes:
            name = process.name
            if name == "api":
                continue
            if not (process.is_alive() or roster.supervisor.is_alive()):
                raise CannotDrain(f"{name} is not running, and has no supervisor to restart it")
            deaths = roster.early_deaths.get(name, 0) - self._deaths_before.get(name, 0)
            if deaths >= CRASH_LOOP_DEATHS:
                raise CannotDrain(f"{name} keeps dying")

    async def _is_worker_silent(self, store: Store) -> bool:
        """Lets the drain give up early. The scheduler would take minutes to fail each suspend."""
        if any(e.live and e.id == self._worker_id for e in await workers.list_workers(store)):
            self._worker_heard_at = time.monotonic()
        return time.monotonic() - self._worker_heard_at > _TIMEOUT_S


def running_vms(host: HostSettings) -> list[str]:
    """The ids of the sandboxes and builds with a VM on this host. It asks no service."""
    layout = Layout(host)
    found = []
    for files in MachineFiles.all_in(layout) if layout.machines.exists() else ():
        if (sandbox_id := files.sandbox_id()) and (process := files.find_process()):
            process.close()
            found.append(sandbox_id)
    return found

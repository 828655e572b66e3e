"""Suspends every tenant's live sandboxes before the stack stops, so that `up` gives them back."""

import asyncio
import logging
import time
from collections.abc import Iterable, Mapping

import asyncpg
import structlog
from tenacity import AsyncRetrying, retry_if_exception_type, wait_fixed

from sandlot_cli.stack.progress import Progress
from sandlot_cli.stack.runtime import CRASH_LOOP_DEATHS, Runtime
from sandlot_shared.errors import Refusal
from sandlot_shared.ids import Kind, new_id
from sandlot_shared.lifecycle import Sandbox, commands
from sandlot_shared.settings import ControlSettings, HostSettings, SettingsError, load
from sandlot_shared.store import OUTAGES, Store, open_store, sandboxes, streams, workers
from sandlot_worker.machines.layout import Layout
from sandlot_worker.machines.records import MachineFiles

_POLL_S = 0.1
# Time for the supervisor to bring a process back, and for a worker to report again.
_PATIENCE_S = 15
# Time for the scheduler to hand the capacity that a suspend freed to a sandbox in the queue.
_PLACEMENT_S = 2


class Broken(Exception):
    """The stack cannot suspend anything."""


def suspend_all(runtime: Runtime, host: HostSettings) -> dict[str, str]:
    """Returns the sandboxes that stopping the stack would cost their memory, each with why."""
    # The store logs each failed attempt, and a failure is reported here in other words.
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.ERROR))
    try:
        return asyncio.run(_Drain(runtime, host).run())
    except (Broken, SettingsError, asyncpg.PostgresError) as error:
        reason = str(error)
    except OUTAGES as error:
        reason = f"the database is not answering: {error}"
    return dict.fromkeys(with_a_vm(host), reason)


class _Drain:
    def __init__(self, runtime: Runtime, host: HostSettings) -> None:
        self._runtime = runtime
        self._host = host
        self._progress = Progress()
        self._worker_id = ""
        self._operation_ids: dict[str, str] = {}
        self._failures: dict[str, str] = {}
        self._deaths_before = roster.early_deaths if (roster := runtime.roster()) else {}
        self._database_heard_at = self._workers_heard_at = time.monotonic()

    async def run(self) -> dict[str, str]:
        plan = {program.name: program.environ for program in self._runtime.plan()}
        if "scheduler" not in plan:
            joined = "this host has only a worker; first run `sandlot leave`"
            raise Broken(joined if plan else "the stack's processes are gone")
        self._worker_id = plan["worker"]["SANDLOT_WORKER_ID"]

        def is_hopeless(_: object) -> bool:
            silent_s = time.monotonic() - self._database_heard_at
            return silent_s > _PATIENCE_S or not with_a_vm(self._host)

        retrying = AsyncRetrying(
            retry=retry_if_exception_type(OUTAGES),
            stop=is_hopeless,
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
        """Goes by the record, not by a list made at the start: a create or a fork may yet end."""
        busy_at = time.monotonic()
        while True:
            live = {each.id: each for each in await sandboxes.live(store)}
            self._database_heard_at = time.monotonic()
            # One that has since ended by itself has nothing left to lose.
            self._failures = {key: why for key, why in self._failures.items() if key in live}
            ours = (each for each in live.values() if each.reserved_on in (None, self._worker_id))
            left = [each for each in ours if each.id not in self._failures]
            if placed := [each for each in left if each.reserved_on]:
                self._check_processes()
                await self._check_workers(store, placed)
                for sandbox in placed:
                    await self._advance(store, sandbox)
                self._progress.step(f"Suspending sandboxes: {len(placed)} to go")
                busy_at = time.monotonic()
            elif not left or time.monotonic() - busy_at > _PLACEMENT_S:
                return
            await asyncio.sleep(_POLL_S)

    async def _advance(self, store: Store, sandbox: Sandbox) -> None:
        if operation_id := self._operation_ids.get(sandbox.id):
            if any(each.id == operation_id for each in sandbox.operations):
                return
            ended = await sandboxes.operation(store, sandbox.tenant_id, operation_id)
            if ended.state == "failed" and ended.error:
                self._failures[sandbox.id] = f"{ended.error.message} ({ended.error.code})"
                return
        request = commands.Request("suspend", new_id(Kind.OPERATION, store.region))
        try:
            await streams.execute(store, sandbox.id, request)
        except Refusal as refusal:
            # With operations ahead, it is being deleted or its queue is full. Either will pass.
            if not sandbox.operations:
                self._failures[sandbox.id] = refusal.message
        else:
            self._operation_ids[sandbox.id] = request.operation_id

    def _check_processes(self) -> None:
        roster = self._runtime.roster()
        if roster is None:
            raise Broken("the stack's processes are gone")
        for process in roster.processes:
            name = process.name
            if name == "api":
                continue
            if not (process.is_alive() or roster.supervisor.is_alive()):
                raise Broken(f"{name} is not running, and has no supervisor to restart it")
            deaths = roster.early_deaths.get(name, 0) - self._deaths_before.get(name, 0)
            if deaths >= CRASH_LOOP_DEATHS:
                raise Broken(f"{name} keeps dying")

    async def _check_workers(self, store: Store, placed: Iterable[Sandbox]) -> None:
        """Left to the scheduler, a suspend on a silent worker would take minutes to fail."""
        heard = {each.id for each in await workers.list_workers(store) if each.live}
        stranded = [each for each in placed if each.reserved_on not in heard]
        if not stranded:
            self._workers_heard_at = time.monotonic()
        elif time.monotonic() - self._workers_heard_at > _PATIENCE_S:
            for sandbox in stranded:
                self._failures[sandbox.id] = f"its worker, {sandbox.reserved_on}, is silent"


def with_a_vm(host: HostSettings) -> list[str]:
    """The sandboxes whose VMs run on this host, found without the help of any service."""
    layout = Layout(host)
    found = []
    for files in MachineFiles.all_in(layout) if layout.machines.exists() else ():
        if (sandbox_id := files.sandbox_id()) and (process := files.find_process()):
            process.close()
            found.append(sandbox_id)
    return found

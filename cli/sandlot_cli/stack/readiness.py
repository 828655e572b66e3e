"""Waits for a starting stack, and says why if it will not come up."""

import asyncio
from collections.abc import Callable, Mapping
from typing import TypeVar

import asyncpg
import httpx
import msgspec
import nats
from tenacity import RetryCallState, Retrying, retry_if_exception_type, wait_fixed

from sandlot_cli.errors import CliError
from sandlot_cli.stack import logs
from sandlot_cli.stack.data_folder import DataFolder
from sandlot_cli.stack.files import write_file
from sandlot_cli.stack.processes import Process
from sandlot_cli.stack.runtime import CRASH_LOOP_DEATHS, Runtime
from sandlot_shared.bus.connection import tls_context
from sandlot_shared.settings import ControlSettings, ServiceSettings, load
from sandlot_shared.store import OUTAGES, open_store, tenants

T = TypeVar("T")

_OUTSIDE_PATIENCE_S = 10
# Recovery of the database, or the first boot of a guest, on a busy host with an emulated CPU.
_START_PATIENCE_S = 300


class NotYet(Exception):
    pass


class Worker(msgspec.Struct):
    id: str
    vmm: str
    accelerator: str
    choice_reason: str
    pool_ready: int
    pool_target: int


class _Workers(msgspec.Struct):
    items: list[Worker]


class Readiness:
    def __init__(self, folder: DataFolder, runtime: Runtime, supervisor: Process) -> None:
        self._folder = folder
        self._runtime = runtime
        self._supervisor = supervisor
        self._deaths_before = self._early_deaths()

    def api_key(self, environ: Mapping[str, str], outside: bool, given: str | None) -> str:
        """The key from the last run if it still opens the database's tenant, else a new one."""
        settings = load(ControlSettings, environ)
        server = "the database of SANDLOT_DATABASE_URL" if outside else "PostgreSQL"

        def attempt() -> str:
            try:
                return asyncio.run(self._api_key(settings, given))
            except OUTAGES as error:
                raise NotYet(f"cannot reach {server}: {error}") from None
            except (asyncpg.PostgresError, ValueError) as error:
                raise CliError(f"cannot use {server}: {error}") from None

        return self.insist(attempt, _OUTSIDE_PATIENCE_S if outside else _START_PATIENCE_S)

    def worker(self, api: httpx.Client, worker_id: str) -> Worker:
        """This stack's worker, once a create would succeed."""
        return self.insist(lambda: _ready_worker(api, worker_id), _START_PATIENCE_S)

    def warm_worker(self, api: httpx.Client, worker_id: str) -> Worker:
        """Once its pool can serve a create, which also shows that guests run here."""

        def attempt() -> Worker:
            worker = _ready_worker(api, worker_id)
            if worker.pool_target and not worker.pool_ready:
                raise NotYet("the warm pool stays empty")
            return worker

        self.worker(api, worker_id)
        return self.insist(attempt, _START_PATIENCE_S)

    async def _api_key(self, settings: ControlSettings, given: str | None) -> str:
        store = await open_store(settings.database_url, settings.region, patience_s=0)
        try:
            path = self._folder.api_key
            if given and not await tenants.authenticate(store, given):
                raise NotYet("the first region's key has not reached this one")
            if given:
                write_file(path, given)
            elif not (path.exists() and await tenants.authenticate(store, path.read_text())):
                tenant_id = await tenants.ensure_tenant(store, tenants.FIRST_TENANT)
                issued = await tenants.issue_key(store, tenant_id)
                write_file(path, issued.key)
            return path.read_text()
        finally:
            await store.close()

    def insist(self, attempt: Callable[[], T], patience_s: float = _START_PATIENCE_S) -> T:
        def give_up_if_hopeless(state: RetryCallState) -> None:
            if not self._supervisor.is_alive():
                raise self._failure("the supervisor has ended", "supervisor")
            for name, deaths in self._early_deaths().items():
                if deaths - self._deaths_before.get(name, 0) >= CRASH_LOOP_DEATHS:
                    raise self._failure(f"{name} keeps dying as it starts", name)
            if state.outcome and (state.seconds_since_start or 0) > patience_s:
                raise CliError(f"{state.outcome.exception()}. Logs are in {self._folder.logs}")

        return Retrying(
            retry=retry_if_exception_type(NotYet),
            wait=wait_fixed(0.1),
            before_sleep=give_up_if_hopeless,
        )(attempt)

    def _early_deaths(self) -> dict[str, int]:
        roster = self._runtime.roster()
        return roster.early_deaths if roster else {}

    def _failure(self, what: str, name: str) -> CliError:
        log = self._folder.log(name)
        return CliError(f"{what}. The end of {log}:\n{logs.tail(log)}")


def _ready_worker(api: httpx.Client, worker_id: str) -> Worker:
    try:
        for path in ("/readyz", "/v1/workers"):
            response = api.get(path)
            if response.status_code == httpx.codes.UNAUTHORIZED:
                raise CliError("the stack's own API key was revoked; run `sandlot down` first")
            if response.is_error:
                raise NotYet(f"the stack is not ready: {response.text}")
    except httpx.TransportError as error:
        raise NotYet(f"the api does not answer: {error}") from None
    for worker in msgspec.json.decode(response.content, type=_Workers).items:
        if worker.id == worker_id:
            return worker
    raise NotYet("the worker has not reported")


def check_outside_nats(environ: Mapping[str, str], called: str) -> None:
    """The services would wait for it for ever, and say so only in their logs."""
    settings = load(ServiceSettings, environ)
    reasons: list[Exception] = []

    async def note(error: Exception) -> None:
        reasons.append(error)

    async def connect() -> None:
        client = await nats.connect(
            settings.nats_url.split(","),
            user_credentials=settings.nats_credentials_file,
            tls=tls_context(settings),
            max_reconnect_attempts=1,
            error_cb=note,
        )
        await client.close()

    try:
        asyncio.run(asyncio.wait_for(connect(), _OUTSIDE_PATIENCE_S))
    except (nats.errors.Error, OSError, ValueError) as error:
        reason = reasons[-1] if reasons else error
        raise CliError(
            f"cannot use {called} ({str(reason) or 'no answer'}); "
            "check its address and the credentials"
        ) from None

"""Waits for a starting stack, and says why if it will not come up."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TypeVar

import asyncpg
import httpx
import msgspec
import nats
from tenacity import RetryCallState, Retrying, retry_if_exception_type, wait_fixed

from sandlot_cli.errors import CliError
from sandlot_cli.output import warn
from sandlot_cli.stack.configuration import Configuration
from sandlot_cli.stack.host.files import write_file
from sandlot_cli.stack.host.processes import Process
from sandlot_cli.stack.state import logs
from sandlot_cli.stack.state.data_folder import DataFolder
from sandlot_cli.stack.state.runtime import CRASH_LOOP_DEATHS, Runtime
from sandlot_shared.bus.connection import tls_context
from sandlot_shared.runtime import keys
from sandlot_shared.runtime.settings import ControlSettings, ServiceSettings, load
from sandlot_shared.store import OUTAGES, Store, open_store
from sandlot_shared.store.config import rekeying, revocations, tenants

T = TypeVar("T")

_EXTERNAL_TIMEOUT_S = 10
# Recovery of the database, or the first boot of a guest, on a busy host with an emulated CPU.
_START_TIMEOUT_S = 300


class NotReady(Exception):
    """The stack is still starting, so the check is worth repeating."""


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

    def api_key(self, environ: Mapping[str, str], configuration: Configuration) -> str:
        """The API key from the last run if it is still valid, or else a new one."""
        settings = load(ControlSettings, environ)
        external = configuration.external.database_url is not None
        server = "the database of SANDLOT_DATABASE_URL" if external else "PostgreSQL"

        def attempt() -> str:
            try:
                return asyncio.run(self._api_key(settings, configuration))
            except OUTAGES as error:
                raise NotReady(f"cannot reach {server}: {error}") from None
            except (asyncpg.PostgresError, ValueError) as error:
                raise CliError(f"cannot use {server}: {error}") from None

        return self.wait_for(attempt, _EXTERNAL_TIMEOUT_S if external else _START_TIMEOUT_S)

    def worker(self, api: httpx.Client, worker_id: str) -> Worker:
        """Waits until a create would succeed, and returns this stack's worker."""
        return self.wait_for(lambda: _ready_worker(api, worker_id), _START_TIMEOUT_S)

    def warm_worker(self, api: httpx.Client, worker_id: str) -> Worker:
        """Also waits until the worker's pool has a clone, which proves that guests run here."""

        def attempt() -> Worker:
            worker = _ready_worker(api, worker_id)
            # A host that is short of disk or memory fills no pool. Start anyway, so that the
            # operator can free some.
            if worker.pool_target and not worker.pool_ready and not readiness_problem(api):
                raise NotReady("the warm pool stays empty")
            return worker

        self.worker(api, worker_id)
        return self.wait_for(attempt, _START_TIMEOUT_S)

    async def _api_key(self, settings: ControlSettings, configuration: Configuration) -> str:
        store = await open_store(settings.database_url, settings.region, patience_s=0)
        try:
            await self._require_encryption_key(store, configuration)
            await self._require_usable_worker(store)
            path, given = self._folder.api_key, configuration.api_key
            if given and not await tenants.authenticate(store, given):
                raise NotReady("the first region's key has not reached this one")
            if given:
                write_file(path, given)
            elif not (path.exists() and await tenants.authenticate(store, path.read_text())):
                tenant_id = await tenants.ensure_tenant(store, tenants.FIRST_TENANT)
                issued = await tenants.issue_key(store, tenant_id)
                write_file(path, issued.key)
            return path.read_text()
        finally:
            await store.close()

    async def _require_usable_worker(self, store: Store) -> None:
        for program in (each for each in self._runtime.plan() if each.name == "worker"):
            own = program.environ["SANDLOT_WORKER_ID"]
            if (usable := await revocations.usable_worker_id(store, own)) != own:
                raise CliError(f"the worker {own} is revoked; set SANDLOT_WORKER_ID={usable}")

    async def _require_encryption_key(self, store: Store, configuration: Configuration) -> None:
        """Checks the key here, since the services' errors would name only their copies of it."""
        path = configuration.external.encryption_key_file or str(self._folder.encryption_key)
        key = keys.read_key(path)
        if configuration.discards_secrets:
            for holder in await rekeying.discard_secrets(store, key):
                warn(f"erased the sealed values of {holder}")
        await rekeying.require_key(store, key, path)
        # A full disk must not keep the stack from starting, and `admin` then uses the database.
        with suppress(OSError):
            write_file(self._folder.operator_key, keys.first_operator_key(key, store.region))

    def wait_for(self, attempt: Callable[[], T], patience_s: float = _START_TIMEOUT_S) -> T:
        def fail_if_broken(state: RetryCallState) -> None:
            if not self._supervisor.is_alive():
                raise self._failure("the supervisor has ended", "supervisor")
            for name, deaths in self._early_deaths().items():
                if deaths - self._deaths_before.get(name, 0) >= CRASH_LOOP_DEATHS:
                    raise self._failure(f"{name} keeps dying as it starts", name)
            if state.outcome and (state.seconds_since_start or 0) > patience_s:
                raise CliError(f"{state.outcome.exception()}. Logs are in {self._folder.logs}")

        return Retrying(
            retry=retry_if_exception_type(NotReady),
            wait=wait_fixed(0.1),
            before_sleep=fail_if_broken,
        )(attempt)

    def _early_deaths(self) -> dict[str, int]:
        roster = self._runtime.roster()
        return roster.early_deaths if roster else {}

    def _failure(self, what: str, name: str) -> CliError:
        log = self._folder.log(name)
        return CliError(f"{what}. The end of {log}:\n{logs.tail(log)}")


def own_api(url: str, api_key: str | None = None) -> httpx.Client:
    """A client for the address at which this host's own api listens.

    It uses no proxy and checks no certificate: the address is ours, whatever name that is for.
    """
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    return httpx.Client(base_url=url, headers=headers, trust_env=False, verify=False, timeout=10)


def _ready_worker(api: httpx.Client, worker_id: str) -> Worker:
    try:
        for path in ("/readyz?of=services", "/v1/workers"):
            response = api.get(path)
            if response.status_code == httpx.codes.UNAUTHORIZED:
                raise CliError("the stack's own API key was revoked; run `sandlot down` first")
            if response.is_error:
                raise NotReady(f"the stack is not ready: {response.text}")
    except httpx.TransportError as error:
        raise NotReady(f"the api does not answer: {error}") from None
    for worker in msgspec.json.decode(response.content, type=_Workers).items:
        if worker.id == worker_id:
            return worker
    raise NotReady("the worker has not reported")


def readiness_problem(api: httpx.Client) -> str | None:
    """Why the stack is not ready, such as a full disk or a store that is down."""
    try:
        response = api.get("/readyz")
    except httpx.TransportError as error:
        return f"the api does not answer: {error}"
    return str(response.json()["detail"]) if response.is_error else None


def check_external_nats(
    environ: Mapping[str, str], called: str, remedy: str = "check its address and the credentials"
) -> None:
    """Fails if NATS cannot be reached. The services would wait forever, and only log why."""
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

    # When a TLS server hangs up, asyncio warns about how nats-py has set up the stream.
    logging.getLogger("asyncio").setLevel(logging.ERROR)
    try:
        asyncio.run(asyncio.wait_for(connect(), _EXTERNAL_TIMEOUT_S))
    except (nats.errors.Error, OSError, ValueError) as error:
        reason = reasons[-1] if reasons else error
        raise CliError(f"cannot use {called} ({str(reason) or 'no answer'}); {remedy}") from None

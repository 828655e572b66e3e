"""Shuts revoked workers and readers out of the bus."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
import nats
import structlog
from nats.aio.client import Client, RawCredentials

from sandlot_scheduler.delivery.topology import Topology
from sandlot_shared.bus import accounts
from sandlot_shared.bus.connection import REPLY_TIMEOUT_S, Bus, tls_context
from sandlot_shared.bus.subjects import Permissions, snapshotter_name, worker_name
from sandlot_shared.runtime.retries import PeriodicTask
from sandlot_shared.runtime.settings import SchedulerSettings
from sandlot_shared.store import Store
from sandlot_shared.store.config import revocations

log = structlog.get_logger()

_CHECK_EVERY_S = 1.0
_PUSH_EVERY_S = 5.0
_RETRY_AFTER_S = 60.0
# An account's JWT must fit in one message, and each revoked user takes about 100 bytes of it.
_MAX_OWN_USERS = 4000
_MAX_USERS = 8000
_INBOX = "_INBOX_revocations"


class RevokedWorkers:
    """Knows the revoked workers, at most a second late, and deletes their consumers."""

    def __init__(
        self, store: Store, bus: Bus, topology: Topology, on_change: Callable[[], None]
    ) -> None:
        self._store = store
        self._topology = topology
        self._on_change = on_change
        self._revoked: dict[str, None] = {}
        self._without_consumers: set[str] = set()
        # A server that was away may have brought a consumer back.
        bus.on_gap.append(self._without_consumers.clear)
        self.task = PeriodicTask("revoked workers", self._sweep, _CHECK_EVERY_S)

    def __contains__(self, worker_id: str) -> bool:
        return worker_id in self._revoked

    async def load(self) -> None:
        newest_first = dict.fromkeys(await revocations.names(self._store, "worker"))
        if self._revoked != newest_first:
            self._revoked = newest_first
            self._on_change()

    async def _sweep(self) -> None:
        await self.load()
        began = time.monotonic()
        for worker_id in self._revoked:
            if worker_id not in self._without_consumers:
                await self._topology.remove(worker_id)
                self._without_consumers.add(worker_id)
                # A long backlog must not keep a new revocation from being noticed.
                if time.monotonic() > began + _CHECK_EVERY_S:
                    return


class _AccountInfo(msgspec.Struct):
    revoked_user: dict[str, str] = {}


class _InfoReply(msgspec.Struct):
    data: _AccountInfo = msgspec.field(default_factory=_AccountInfo)


class _UpdateReply(msgspec.Struct):
    error: dict[str, object] | None = None


class RevocationLists:
    """Has NATS disconnect and refuse revoked users, by listing them in their account's JWT.

    This needs the account's seed, and a server that trusts the operator which derives from it.
    A server keeps an update only in memory, so the lists are sent again and again.
    """

    def __init__(self, settings: SchedulerSettings, store: Store, bus: Bus) -> None:
        self._settings = settings
        self._store = store
        self._client: Client | None = None
        self._retry_at = 0.0
        self._user_keys: dict[tuple[str, str], str] = {}
        self._task = PeriodicTask("revocation lists", self._push_all, _PUSH_EVERY_S)
        bus.on_gap.append(self.nudge)

    def nudge(self) -> None:
        self._retry_at = 0.0
        self._task.nudge()

    async def run(self) -> None:
        try:
            await self._task.run()
        finally:
            await self._disconnect()

    async def _push_all(self) -> None:
        if time.monotonic() < self._retry_at:
            return
        workers = [
            name(worker_id)
            for worker_id in await revocations.names(self._store, "worker")
            for name in (worker_name, snapshotter_name)
        ]
        readers = await revocations.names(self._store, "reader")
        if not (workers or readers):
            return
        try:
            if not (path := self._settings.nats_account_seed_file):
                raise ValueError("SANDLOT_NATS_ACCOUNT_SEED_FILE is not set")
            seed = Path(path).read_text(errors="replace")
            await self._push(seed, seed, workers)
            await self._push(seed, accounts.tenants_seed(seed), readers)
        except (nats.errors.Error, OSError, ValueError) as error:
            log.warning("NATS may still admit revoked credentials", error=repr(error))
            # A connection that has worked is worth another try at once: its server has gone.
            self._retry_at = 0.0 if self._client else time.monotonic() + _RETRY_AFTER_S
            await self._disconnect()

    async def _push(self, region_seed: str, account_seed: str, names: list[str]) -> None:
        if not names:
            return
        client = await self._connected(region_seed)
        subject = f"$SYS.REQ.ACCOUNT.{accounts.account_key(account_seed)}"
        users = {self._user_key(account_seed, name) for name in names[:_MAX_OWN_USERS]}
        # Regions may share an account, so the list keeps what the others have revoked.
        answer = await client.request(f"{subject}.INFO", timeout=REPLY_TIMEOUT_S)
        others = set(msgspec.json.decode(answer.data, type=_InfoReply).data.revoked_user) - users
        users.update(sorted(others)[: _MAX_USERS - len(users)])
        jwt = accounts.account_jwt(region_seed, account_seed, users).encode()
        answer = await client.request(f"{subject}.CLAIMS.UPDATE", jwt, timeout=REPLY_TIMEOUT_S)
        if error := msgspec.json.decode(answer.data, type=_UpdateReply).error:
            raise ValueError(f"NATS refuses the account's update: {error}")

    def _user_key(self, account_seed: str, name: str) -> str:
        if (account_seed, name) not in self._user_keys:
            key = accounts.revocable_key(account_seed, self._settings.region, name)
            self._user_keys[account_seed, name] = key
        return self._user_keys[account_seed, name]

    async def _connected(self, seed: str) -> Client:
        if self._client is None:
            allowed = Permissions(["$SYS.REQ.ACCOUNT.>"], [f"{_INBOX}.>"])
            credentials = accounts.issue_credentials(accounts.system_seed(seed), "revoker", allowed)
            self._client = await nats.connect(
                self._settings.nats_url.split(","),
                user_credentials=RawCredentials(credentials),
                tls=tls_context(self._settings),
                inbox_prefix=_INBOX,
                max_reconnect_attempts=1,
                error_cb=_log_error,
            )
        return self._client

    async def _disconnect(self) -> None:
        client, self._client = self._client, None
        if client:
            with suppress(OSError, RuntimeError, nats.errors.Error):
                await client.close()


async def _log_error(error: Exception) -> None:
    log.info("NATS error in the system account", error=repr(error))

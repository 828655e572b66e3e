"""The api alone, in the tests' own process, on real PostgreSQL and NATS. Nothing starts a VM."""

import asyncio
import uuid
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from unittest.mock import patch

import httpx
import pytest
from msgspec.structs import replace

from sandlot_api import main
from sandlot_api.http.caller import Backend
from sandlot_cli.stack.host.ports import free_port
from sandlot_shared.bus import subjects
from sandlot_shared.domain.sizes import Size
from sandlot_shared.runtime import keys
from sandlot_shared.runtime.settings import ApiSettings
from sandlot_shared.store.config import tenants
from sandlot_shared.store.log import outbox
from sandlot_shared.store.state import workers
from tests.store.samples import STATUS
from tests.support import DIRECT


@dataclass
class LoneApi:
    port: int
    backend: Backend
    tenant_id: str
    key: str
    http: httpx.AsyncClient

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def open_requests(self):
        return self.backend.loads[self.tenant_id].requests

    async def create(self, **body):
        """Its operation, which stays queued since there is no scheduler."""
        answer = await self.http.post("/v1/sandboxes", json={"queue_timeout_s": 3600, **body})
        assert answer.status_code == 202, answer.text
        return answer.json()

    async def number_events(self):
        await outbox.pending(self.backend.store, 10_000)

    def head(self, line, *headers):
        keyed = (f"Authorization: Bearer {self.key}", f"X-API-Key: {self.key}")
        return "\r\n".join([f"{line} HTTP/1.1", "Host: api", *keyed, *headers, "", ""]).encode()

    @asynccontextmanager
    async def connection(self, sent=b""):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        try:
            writer.write(sent)
            yield reader, writer
        finally:
            writer.transport.abort()


def new_region():
    return f"t{uuid.uuid4().hex[:8]}"


def key_file(folder):
    path = folder / f"{uuid.uuid4().hex}.key"
    keys.write_key(path, keys.new_key())
    return str(path)


@asynccontextmanager
async def lone_api(servers, folder, region=None, database_url=None, **more):
    region, port, made = region or new_region(), free_port(), asyncio.Future()
    settings = ApiSettings(
        region=region,
        nats_url=servers.nats_url,
        nats_credentials_file=servers.credentials(subjects.api_permissions(region)),
        database_url=database_url or servers.new_database(),
        encryption_key_file=key_file(folder),
        listen=f"127.0.0.1:{port}",
        webhook_private_cidrs="127.0.0.0/8",
        **more,
    )

    def noted_backend(*parts, **named):
        made.set_result(Backend(*parts, **named))
        return made.result()

    with patch.object(main, "Backend", noted_backend):
        serving = asyncio.create_task(main.serve(settings))
        await asyncio.wait([made, serving], return_when=asyncio.FIRST_COMPLETED)
    try:
        store = (made.result() if made.done() else serving.result()).store
        # It has room for BuildKit's VM.
        status = replace(STATUS, largest=Size(4, 4096, 16384))
        await workers.record_heartbeat(store, "w1", status, live=True)
        tenant_id = await tenants.ensure_tenant(store, f"of-{region}")
        key = (await tenants.issue_key(store, tenant_id)).key
        headers = {"Authorization": f"Bearer {key}", "X-API-Key": key}
        url = f"http://127.0.0.1:{port}"
        async with httpx.AsyncClient(base_url=url, headers=headers, timeout=120, **DIRECT) as http:
            (await http.get("/healthz")).raise_for_status()
            yield LoneApi(port, made.result(), tenant_id, key, http)
    finally:
        serving.cancel()
        with suppress(asyncio.CancelledError):
            await serving


@pytest.fixture(scope="module")
async def api(servers, tmp_path_factory):
    async with lone_api(servers, tmp_path_factory.mktemp("api")) as started:
        yield started


@pytest.fixture(scope="module")
async def regions(servers, tmp_path_factory):
    """Two apis, both called with a key of the first one's tenant."""
    folder, names = tmp_path_factory.mktemp("regions"), [new_region(), new_region()]
    shared = {
        "regions": ",".join(f"{name}=http://127.0.0.1:1" for name in names),
        "peer_key_file": key_file(folder),
    }
    async with AsyncExitStack() as cleanup:
        near, far = [
            await cleanup.enter_async_context(lone_api(servers, folder, name, **shared))
            for name in names
        ]
        far.tenant_id, far.key, far.http.headers = near.tenant_id, near.key, near.http.headers
        async with asyncio.timeout(120):
            while (await far.http.get("/v1/sandboxes")).status_code != 200:
                await asyncio.sleep(0.1)
        yield near, far

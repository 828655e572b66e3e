"""A client whose sandboxes move between the regions, and keep a copy in the other."""

import asyncio
import time
from contextlib import suppress
from types import MappingProxyType

import httpx

from tests.chaos import location_probe
from tests.chaos.clients.caller import TIMEOUT_S
from tests.chaos.clients.sandboxes import SandboxUser


class Mover(SandboxUser):
    STEPS = MappingProxyType({"write": 6, "read": 3, "move": 4, "suspend": 2, "pause": 1})

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._subscriber = None

    async def run(self, stop):
        while not stop.is_set():
            here, there = (each.region for each in self._random.sample(self._fleets, 2))
            await self._live(stop, region=here, replica_region=there, checkpoint_every_s=10)
            if subscriber := self._subscriber:
                self._subscriber = None
                # The checker finds a stream that stops short.
                with suppress(TimeoutError):
                    await asyncio.wait_for(subscriber, TIMEOUT_S)

    async def delete_relinquished_state(self):
        """A region that was lost keeps, as a snapshot, what the takeover did not have."""
        query = {"type": "sandbox.relinquished", "regions": "all", "limit": 200}
        for event in (await self._call("GET", "/events", params=query)).json()["items"]:
            if snapshot_id := event["data"]["snapshot_id"]:
                await self._operate("DELETE", f"/snapshots/{snapshot_id}")

    async def _use(self, sandbox_id, on_worker_lost, stop):
        seen = self._observed.followed[sandbox_id] = []
        following = self.follow(seen, until="sandbox.deleted", sandbox_id=sandbox_id)
        self._subscriber = asyncio.create_task(following)
        asking = [asyncio.create_task(self._ask_where(sandbox_id, each)) for each in self._fleets]
        try:
            await super()._use(sandbox_id, on_worker_lost, stop)
        finally:
            for each in asking:
                each.cancel()

    async def _snapshot(self, sandbox_id):
        """A suspend stores as much, and leaves no snapshot in a region that the sandbox leaves."""
        await self._suspend(sandbox_id)

    async def _move(self, sandbox_id):
        here = (await self._call("GET", f"/sandboxes/{sandbox_id}")).json()["region"]
        (there,) = (each.region for each in self._fleets if each.region != here)
        await self._operate("POST", f"/sandboxes/{sandbox_id}/move", {"region": there})
        await self._read(sandbox_id)

    async def _ask_where(self, sandbox_id, fleet):
        """Keeps asking one region's apis to run a command, which tells where it ran."""
        options = {"json": {"shell": location_probe.WHERE}, "params": {"wait": 4}, "timeout": 5}
        while True:
            url, began_at = self._random.choice(fleet.urls), time.time()
            with suppress(httpx.TransportError):
                answer = await self._http.post(
                    f"{url}/v1/sandboxes/{sandbox_id}/commands", **options
                )
                if answer.is_success and (address := (answer.json().get("stdout") or "").strip()):
                    self._observed.served.append((sandbox_id, address, began_at, time.time()))
            await asyncio.sleep(2)

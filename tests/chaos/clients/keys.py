"""A client that makes keys and revokes them, each in any region, and tries them in all."""

import asyncio
import time
from contextlib import suppress

import httpx

from tests.chaos.clients.caller import Caller

# The revoked keys that are still tried, in case a region lets one come back.
_RECENT = 4


class KeyUser(Caller):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._keys = {}

    async def run(self, stop):
        async with asyncio.TaskGroup() as tasks:
            for fleet in self._fleets:
                tasks.create_task(self._keep_trying(fleet, stop))
            while not stop.is_set():
                answer = await self._call("POST", "/keys", json={"scopes": ["read"]})
                if answer.status_code == 409:
                    continue  # A retry, whose first answer had the key.
                made = answer.raise_for_status().json()
                self._keys[made["id"]] = made["key"]
                await asyncio.sleep(self._random.uniform(1, 8))
                await self._revoke(made["id"])

    async def try_all(self):
        """Returns the keys that some region has not refused."""
        return [
            f"{key_id} in {fleet.region}"
            for key_id in self._keys
            for fleet in self._fleets
            if await self._try(key_id, fleet) is not False
        ]

    async def _revoke(self, key_id):
        """A region that has not heard of the key yet cannot revoke it."""
        while key_id not in self._observed.revocations:
            fleet = self._random.choice(self._fleets)
            with suppress(httpx.TransportError):
                url = f"{self._random.choice(fleet.urls)}/v1/keys/{key_id}"
                if (await self._http.delete(url)).is_success:
                    self._observed.revocations[key_id] = fleet.region, time.time()
            await asyncio.sleep(0.3)

    async def _keep_trying(self, fleet, stop):
        while not stop.is_set():
            for key_id in list(self._keys)[-_RECENT:]:
                await self._try(key_id, fleet)
            await asyncio.sleep(1)

    async def _try(self, key_id, fleet):
        """Whether the key was accepted, or None for no answer."""
        url, began_at = f"{self._random.choice(fleet.urls)}/v1/sandboxes?limit=1", time.time()
        with suppress(httpx.TransportError):
            headers = {"Authorization": f"Bearer {self._keys[key_id]}"}
            answer = await self._http.get(url, headers=headers, timeout=5)
            if answer.status_code in (200, 401):
                use = key_id, fleet.region, answer.is_success, began_at, time.time()
                self._observed.key_uses.append(use)
                return answer.is_success
        return None

"""Clients that use sandboxes through either api, and note all that they were told."""

import asyncio
import itertools
import json
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, field

import httpx
from httpx_sse import aconnect_sse

from chaos import beacons

_FOLDER = "/dev/shm/written"
_PATIENCE_S = 240
_STEPS = {"write": 8, "read": 5, "pause": 2, "suspend": 4, "snapshot": 2, "fork": 1}


@dataclass
class Notes:
    operations: set = field(default_factory=set)
    """The ids of those that were accepted."""
    writes: list = field(default_factory=list)
    """Sandbox, name, and when it was acknowledged."""
    reads: list = field(default_factory=list)
    """Sandbox, the names found, and when it began and ended."""
    parents: dict = field(default_factory=dict)
    """For a fork's child, its parent and when the fork was asked for."""
    complaints: list = field(default_factory=list)
    streams: list = field(default_factory=list)
    """For each subscriber, the ids of the events that it got."""


class Gone(Exception):
    """The sandbox went with a worker that was destroyed."""


class Client:
    def __init__(self, fleet, http, notes, random):
        self._fleet, self._http, self._notes, self._random = fleet, http, notes, random
        self._names = itertools.count()

    async def run(self, stop):
        while not stop.is_set():
            body = {
                "on_worker_lost": self._random.choice(("fail", "restore")),
                "network": beacons.POLICY,
                "queue_timeout_s": 120,
            }
            created = await self._operate("POST", "/sandboxes", body)
            with suppress(Gone):
                if created["state"] == "succeeded":
                    await self._use(created["sandbox_id"], body["on_worker_lost"], stop)
            await self.delete(created["sandbox_id"])

    async def delete(self, sandbox_id):
        await self._operate("DELETE", f"/sandboxes/{sandbox_id}")
        listed = await self._call("GET", "/snapshots", params={"sandbox_id": sandbox_id})
        for snapshot in listed.json()["items"]:
            await self._operate("DELETE", f"/snapshots/{snapshot['id']}")

    async def subscribe(self):
        self._notes.streams.append(seen := [])
        last = {}
        while True:
            url = f"{self._random.choice(self._fleet.urls)}/v1/events"
            with suppress(httpx.HTTPError):
                async with aconnect_sse(self._http, "GET", url, headers=dict(last)) as source:
                    async for event in source.aiter_sse():
                        if event.data and event.event != "error":
                            seen.append(json.loads(event.data)["id"])
                            last = {"Last-Event-ID": event.id}
            await asyncio.sleep(0.2)

    async def _use(self, sandbox_id, on_worker_lost, stop):
        await self._inside(sandbox_id, "POST", "commands", json={"shell": beacons.SCRIPT})
        await self._write(sandbox_id)
        if on_worker_lost == "restore":
            await self._snapshot(sandbox_id)
        for step in self._random.choices(list(_STEPS), list(_STEPS.values()), k=40):
            await getattr(self, f"_{step}")(sandbox_id)
            await asyncio.sleep(self._random.uniform(0, 1.5))
            if stop.is_set():
                break
        await self._read(sandbox_id)

    async def _write(self, sandbox_id):
        name = str(next(self._names))
        await self._inside(sandbox_id, "PUT", "files", params={"path": f"{_FOLDER}/{name}"})
        self._notes.writes.append((sandbox_id, name, time.time()))

    async def _read(self, sandbox_id):
        began_at = time.time()
        answer = await self._inside(sandbox_id, "GET", "files/list", params={"path": _FOLDER})
        names = {each["name"] for each in answer.json().get("items", ())}
        self._notes.reads.append((sandbox_id, names, began_at, time.time()))

    async def _pause(self, sandbox_id):
        await self._operate("POST", f"/sandboxes/{sandbox_id}/pause")

    async def _suspend(self, sandbox_id):
        await self._operate("POST", f"/sandboxes/{sandbox_id}/suspend")
        await self._read(sandbox_id)

    async def _snapshot(self, sandbox_id):
        await self._operate("POST", f"/sandboxes/{sandbox_id}/snapshots")

    async def _fork(self, sandbox_id):
        asked_at = time.time()
        fork = await self._operate("POST", f"/sandboxes/{sandbox_id}/fork", {"queue_timeout_s": 5})
        result = (fork or {}).get("result") or {"sandbox_ids": [], "errors": []}
        for child in result["sandbox_ids"]:
            self._notes.parents[child] = sandbox_id, asked_at
            with suppress(Gone):
                await self._read(child)
        for child in result["sandbox_ids"] + [each["sandbox_id"] for each in result["errors"]]:
            await self.delete(child)

    async def _inside(self, sandbox_id, method, path, **options):
        """Insists, as the sandbox must come back unless its worker was destroyed."""
        path, deadline = f"/sandboxes/{sandbox_id}/{path}", time.monotonic() + _PATIENCE_S
        while time.monotonic() < deadline:
            answer = await self._call(method, path, **options)
            if answer.is_success or answer.json()["code"] == "file_not_found":
                return answer
            info = (await self._call("GET", f"/sandboxes/{sandbox_id}")).json()
            if info["state"] == "paused":
                await self._operate("POST", f"/sandboxes/{sandbox_id}/wake")
            elif info["state"] == "failed":
                is_destroyed = any(f"{each}," in info["message"] for each in self._fleet.destroyed)
                will_restore = info["on_worker_lost"] == "restore" and info["newest_snapshot_id"]
                if info["cause"] != "worker_lost" or (is_destroyed and not will_restore):
                    raise Gone
            await asyncio.sleep(0.5)
        self._notes.complaints.append(f"{sandbox_id} did not come back: {answer.text}")
        raise Gone

    async def _operate(self, method, path, body=None):
        """None if it is refused."""
        answer = await self._call(method, path, json=body, params={"wait": 5})
        if answer.is_error:
            return None
        operation, deadline = answer.json(), time.monotonic() + 2 * _PATIENCE_S
        self._notes.operations.add(operation["id"])
        while operation["finished_at"] is None and time.monotonic() < deadline:
            path = f"/operations/{operation['id']}"
            operation = (await self._call("GET", path, params={"wait": 5})).json()
        if operation["finished_at"] is None:
            self._notes.complaints.append(f"{operation['id']} outlasted its client's patience")
        return operation

    async def _call(self, method, path, **options):
        headers, deadline = {"Idempotency-Key": uuid.uuid4().hex}, time.monotonic() + _PATIENCE_S
        while time.monotonic() < deadline:
            url = f"{self._random.choice(self._fleet.urls)}/v1{path}"
            with suppress(httpx.TransportError):
                answer = await self._http.request(method, url, headers=headers, **options)
                if answer.status_code == 500:
                    self._notes.complaints.append(f"{method} {path} got a 500")
                elif answer.status_code != 503:
                    return answer
            await asyncio.sleep(0.3)
        raise TimeoutError(f"no api answered {method} {path} within {_PATIENCE_S} s")

"""Calls that are repeated, at any of several apis, until one answers."""

import asyncio
import json
import time
import uuid
from contextlib import suppress

import httpx
from httpx_sse import aconnect_sse

TIMEOUT_S = 300


class Caller:
    def __init__(self, fleets, http, observed, random):
        """It calls the apis of these regions, and no other."""
        self._fleets, self._http, self._observed, self._random = fleets, http, observed, random
        self._urls = [url for each in fleets for url in each.urls]

    async def follow(self, seen, until=None, **params):
        """Adds each event's id to `seen`, up to the first event of the type `until`."""
        last = {}
        while True:
            url, options = f"{self._random.choice(self._urls)}/v1/events", {"params": params}
            with suppress(httpx.HTTPError):
                async with aconnect_sse(
                    self._http, "GET", url, headers=dict(last), **options
                ) as sse:
                    async for message in sse.aiter_sse():
                        if message.data and message.event not in ("error", "region"):
                            seen.append((event := json.loads(message.data))["id"])
                            last = {"Last-Event-ID": message.id}
                            if event["type"] == until:
                                return
            await asyncio.sleep(0.2)

    async def _operate(self, method, path, body=None):
        """Returns the operation once it has ended, or None if the request is refused."""
        return await self._finish(await self._begin(method, path, body, wait=5))

    async def _begin(self, method, path, body=None, **params):
        answer = await self._call(method, path, json=body, params=params)
        if answer.is_error:
            return None
        self._observed.operations.add(answer.json()["id"])
        return answer.json()

    async def _finish(self, operation):
        if operation is None:
            return None
        deadline = time.monotonic() + 2 * TIMEOUT_S
        while operation["finished_at"] is None and time.monotonic() < deadline:
            path = f"/operations/{operation['id']}"
            operation = (
                (await self._call("GET", path, params={"wait": 5})).raise_for_status().json()
            )
        if operation["finished_at"] is None:
            self._observed.errors.append(f"{operation['id']} did not end in time")
        return operation

    async def _call(self, method, path, **options):
        headers, deadline = {"Idempotency-Key": uuid.uuid4().hex}, time.monotonic() + TIMEOUT_S
        answer = None
        while time.monotonic() < deadline:
            url = f"{self._random.choice(self._urls)}/v1{path}"
            with suppress(httpx.TransportError):
                answer = await self._http.request(method, url, headers=headers, **options)
                if answer.status_code == 500:
                    self._observed.errors.append(f"{method} {path} got a 500")
                elif answer.status_code != 503:
                    return answer
            await asyncio.sleep(0.3)
        raise TimeoutError(f"no api answered {method} {path} in time: {answer and answer.text}")

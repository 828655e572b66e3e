"""Any request that the api accepts yields events and orders that the bus carries.

Requests are made up near the limits, of text that grows when it is encoded. A failure names its
seed.
"""

import json
import random
from collections import Counter

import msgspec

from sandlot_shared.bus.sizes import MAX_MESSAGE_BYTES
from sandlot_shared.domain.events import OpaqueEvent
from sandlot_shared.protocol.subscriptions import Place, cloud_event
from sandlot_shared.store.log import history
from tests.api_fixtures import WAIT, succeeded
from tests.bus.conftest import until
from tests.support import count

KIB = 1024
# As JSON these take 1, 2, 2, 6, 2, 3, 3 and 4 bytes. A quote also grows when it is quoted again.
LETTERS = 'a"\\\1é\u2028\ufdfa\U0001f600' + "'"


class Requests:
    """Each method sends one, and gives the answer."""

    def __init__(self, api, seed):
        self._api, self._random = api, random.Random(seed)

    def _near(self, limit):
        return self._random.choice([limit, limit, limit - 1, self._random.randint(1, limit), 1])

    def _text(self, limit, letters=LETTERS):
        return self._random.choice(letters) * self._near(limit)

    def _filling(self, limit_bytes, letters=LETTERS):
        """Text that takes about so many bytes as JSON."""
        letter = self._random.choice(letters)
        return letter * (self._near(limit_bytes) // (len(msgspec.json.encode(letter)) - 2))

    def _metadata(self):
        key, value = self._text(126), self._text(KIB)
        return {f"{number:02}{key}": value for number in range(self._near(64))}

    def _env(self):
        """Events hold the names, and orders the values too."""
        text = self._filling(128 * KIB // 256 - 10)
        name, value = self._random.choice([(text, ""), ("", text)])
        return {f"{number:03}{name}": value for number in range(self._near(256))}

    def _hosts(self, kind):
        # An international label is recorded in its longer, ASCII form.
        label = self._random.choice(["a" * 59, "a" * 59, "\u3316" * 4])
        return [f"{kind}{n}.{'.'.join([label] * 4)}.test" for n in range(self._near(256))]

    def _policy(self):
        allow, user = self._hosts("a"), self._text(128, '"\\\ufdfa\U0001f600')
        inject = [
            {"host": host, "secret": "token", "header": "h" * 128, "basic_user": user}
            for host in allow[:32]
        ]
        lists = {"allow": allow, "deny": self._hosts("d"), "passthrough": self._hosts("p")}
        return lists | {"inject": inject}

    def _their_policy(self):
        allow = self._hosts("a")
        headers = {"X-Token": self._text(8 * KIB, '"a\U0001f600')}
        rules = {host: [{"transform": {"headers": headers}}] for host in allow[: self._near(32)]}
        return {"allowOut": allow, "denyOut": ["0.0.0.0/0"], "rules": rules}

    def _dockerfile(self):
        if self._random.random() < 0.5:
            lines = self._near(200)
            return "FROM base\n" + f"RUN {self._text(128 * KIB // lines - 15)}\n" * lines
        return "FROM base\n#" + self._text(self._near(128 * KIB - 20), "a\1\U0001f600'")

    async def _send(self, method, path, **body):
        content = json.dumps(body, ensure_ascii=False).encode()
        return await self._api.request(method, path, content=content)

    async def create(self, _):
        settings = {"metadata": self._metadata(), "env": self._env(), "network": self._policy()}
        return await self._send("POST", "/v1/sandboxes", **settings)

    async def update(self, box):
        return await self._send("PATCH", f"/v1/sandboxes/{box}", metadata=self._metadata())

    async def change_network(self, box):
        return await self._send("PUT", f"/v1/sandboxes/{box}/network", **self._policy())

    async def fork(self, box):
        """What it leaves out it inherits, so its event can be larger than any body."""
        settings = {"metadata": self._metadata(), "env": self._env(), "network": self._policy()}
        given = dict(self._random.sample(sorted(settings.items()), self._random.randint(0, 3)))
        return await self._send("POST", f"/v1/sandboxes/{box}/fork", count=2, **given)

    async def build(self, _):
        settings = {
            "dockerfile": self._dockerfile(),
            "disk_mib": 2048,
            "args": self._env(),
            "network": self._policy(),
        }
        scripts = {"start": self._text(32 * KIB), "ready": self._text(32 * KIB)}
        return await self._send("POST", "/v1/templates/any/builds", **settings, **scripts)

    async def their_create(self, _):
        settings = {"metadata": self._metadata(), "envVars": self._env()}
        settings["network"] = self._their_policy()
        return await self._send("POST", "/sandboxes", templateID="base", timeout=3600, **settings)

    async def their_change_network(self, box):
        return await self._send("PUT", f"/sandboxes/{box}/network", **self._their_policy())

    async def their_fork(self, box):
        return await self._send("POST", f"/sandboxes/{box}/fork", timeout=3600)

    async def their_build(self, _):
        build_id = (await self._send("POST", "/v3/templates", name="any")).json()["buildID"]
        many = self._near(200)
        text = self._filling(self._random.choice([100, 500, 1020]) * KIB // many)
        kind, args = self._random.choice(
            [
                ("RUN", [text]),
                ("RUN", ["true", text]),
                ("WORKDIR", [text]),
                ("ENV", ["A", f"${text}"]),
            ]
        )
        steps = [{"type": kind, "args": args}] * many
        return await self._send("POST", f"/v2/templates/any/builds/{build_id}", steps=steps)


KINDS = [name for name in vars(Requests) if not name.startswith("_")]
IS_AT_REST = """
    SELECT NOT EXISTS (SELECT FROM operations WHERE document->>'finished_at' IS NULL)
        AND NOT EXISTS (SELECT FROM events WHERE position IS NULL)
        AND (SELECT published_position = numbered_position FROM cell)
"""


async def test_whatever_is_accepted_is_carried(region, store):
    accepted, refused, place, largest_event = Counter(), Counter(), Place(0), 0
    async with region() as running:
        api = running.api
        (await api.put("/v1/secrets/token", json={"value": "x"})).raise_for_status()
        for seed in range(count(8, 200)):
            requests = Requests(api, seed)
            box = succeeded(await api.post("/v1/sandboxes", params=WAIT))["sandbox_id"]
            for kind in KINDS:
                answer = await getattr(requests, kind)(box)
                assert answer.is_success or answer.status_code in (400, 413), (seed, answer.text)
                (accepted if answer.is_success else refused)[kind] += 1
                if answer.is_success and kind == "create":
                    box = succeeded(await api.get(answer.headers["Location"], params=WAIT))
                    box = box["sandbox_id"]
            await until(lambda: store.pool.fetchval(IS_AT_REST))
            scan = await history.scan(store, running.tenant_id, after=place, limit=10_000)
            place = scan.reached
            for stored in scan.events:
                recorded = history.decoded(stored)
                assert not isinstance(recorded.event, OpaqueEvent), seed
                assert recorded.event.type != "operation.failed", (seed, recorded.event)
                size_bytes = len(msgspec.json.encode(cloud_event(stored, store.region)))
                assert size_bytes <= MAX_MESSAGE_BYTES, (seed, recorded.event.type)
                largest_event = max(largest_event, size_bytes)
        largest_order = max(len(msgspec.json.encode(each)) for each in running.worker.orders)
    print(accepted, refused, largest_event, largest_order)
    # Or the requests have stopped coming near the limits.
    assert accepted.keys() == set(KINDS)
    assert refused["build"] and refused["their_build"]
    assert min(largest_event, largest_order) > MAX_MESSAGE_BYTES // 2

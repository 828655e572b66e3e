"""The faults. Each lasts for a while, and then repairs what it broke."""

import asyncio
import itertools
import os
import shutil
import signal
import time
from collections import Counter, deque
from contextlib import ExitStack, contextmanager, suppress

import nats.errors

from sandlot_shared.bus.connection import Bus
from tests.chaos.fleet import GRACE_S
from tests.chaos.hosts import frozen, send

# These outlast a worker's grace period. Each runs alone, since another fault would restart it.
LONG = (
    *("cut_worker_off", "hang_worker", "destroy_worker", "reboot_worker", "stop_all_nats"),
    *("fail_over_postgres", "lose_region"),
)
SHORT = (
    *(f"{verb}_{what}" for verb in ("kill", "freeze") for what in ("api", "scheduler", "nats")),
    *(f"{verb}_{what}" for verb in ("kill", "freeze") for what in ("worker", "snapshotter")),
    *("kill_postgres", "freeze_postgres", "cut_link", "redeliver", "wipe_jetstream"),
    *("fill_disk", "slow_bucket", "fail_bucket", "cut_regions", "jump_clock", "drain_host"),
)
JUMPS_S = (20, 90, 330)
_PAST_GRACE_S = GRACE_S + 12
_LONG_SHARE = 0.06
_BALLAST_STEP = 2**24


def schedule(random, count, kinds=(*SHORT, *LONG)):
    """Every kind once, and then more by chance."""
    long_weight = _LONG_SHARE * len(SHORT) / len(LONG)
    weights = [long_weight if kind in LONG else 1 for kind in kinds]
    drawn = [*kinds, *random.choices(kinds, weights, k=max(count - len(kinds), 0))]
    random.shuffle(drawn)
    return drawn[:count]


class FaultInjector:
    def __init__(self, fleets, replay):
        self.done = Counter()
        self._fleets, self._site, self._replay = fleets, fleets[0].site, replay

    def inject(self, kind, random):
        """Blocks until the fault is over. Concurrent faults must have different targets."""
        verb, _, what = kind.partition("_")
        span_s = random.uniform(0.5, 4)
        if kind in LONG or verb not in ("kill", "freeze"):
            getattr(self, f"_{kind}")(random, span_s)
        elif what in ("worker", "snapshotter"):
            pid = random.choice([e for fleet in self._fleets for e in fleet.workers]).stack.pid(
                what
            )
            with frozen([pid], may_be_gone=True):
                send([pid] * (verb == "kill"), signal.SIGKILL)  # Its supervisor starts another.
                time.sleep(span_s)
        else:
            daemons = [each for fleet in self._fleets for each in fleet.daemons]
            daemon = random.choice([each for each in daemons if each.program.name == what])
            with frozen(daemon.pids, may_be_gone=True) if verb == "freeze" else _dead([daemon]):
                time.sleep(span_s)
        self.done[kind] += 1

    def _cut_link(self, random, span_s):
        host, *others = random.sample(self._site.hosts, len(self._site.hosts))
        with host.cut_from(others[: random.randint(1, len(others))]):
            time.sleep(span_s)

    def _cut_regions(self, _random, span_s):
        with self._regions_apart():
            time.sleep(3 * span_s)

    def _jump_clock(self, random, span_s):
        hosts = self._site.hosts
        seconds = random.choice((-1, 1)) * random.choice(JUMPS_S)
        with self._site.clocks.stepped(
            random.sample(hosts, random.randint(1, len(hosts))), seconds
        ):
            time.sleep(2 + 2 * span_s)

    def _drain_host(self, random, span_s):
        """The drain is undone soon, so that the few slots do not run out."""
        fleet = self._any_fleet(random)
        path = f"/workers/{random.choice(fleet.workers).id}"
        fleet.as_operator("POST", f"{path}/drain")
        time.sleep(3 * span_s)
        fleet.as_operator("POST", f"{path}/undrain")

    def _redeliver(self, random, span_s):
        self._replay(random)
        time.sleep(span_s)

    def _wipe_jetstream(self, random, span_s):
        self._any_fleet(random).wipe_jetstream()
        time.sleep(span_s)

    def _fill_disk(self, random, span_s):
        workers = [e for fleet in self._fleets for e in fleet.workers if e.has_own_datastore]
        with _filled(random.choice(workers).datastore):
            time.sleep(3 * span_s)

    def _slow_bucket(self, _random, span_s):
        proxy = self._site.bucket_proxy
        proxy.uplink_bytes_per_s, proxy.stalls = 10**7 / 8, ["^GET .*/tenants/"]
        time.sleep(3 * span_s)
        proxy.uplink_bytes_per_s, proxy.stalls = None, []

    def _fail_bucket(self, _random, span_s):
        self._site.bucket_proxy.is_refusing = True
        time.sleep(3 * span_s)
        self._site.bucket_proxy.is_refusing = False

    def _cut_worker_off(self, random, _span_s):
        host = _busiest_worker(self._any_fleet(random)).host
        with host.cut_from([each for each in self._site.hosts if each is not host]):
            time.sleep(_PAST_GRACE_S)

    def _hang_worker(self, random, _span_s):
        worker = _busiest_worker(self._any_fleet(random))
        with frozen([worker.stack.pid("worker")], may_be_gone=True):
            time.sleep(_PAST_GRACE_S)

    def _destroy_worker(self, random, _span_s):
        fleet = self._any_fleet(random)
        fleet.destroy(_busiest_worker(fleet))
        fleet.add_worker()

    def _reboot_worker(self, random, _span_s):
        fleet = self._any_fleet(random)
        fleet.reboot(_busiest_worker(fleet))

    def _stop_all_nats(self, random, _span_s):
        with _dead(self._any_fleet(random).nats):
            time.sleep(GRACE_S + 3)

    def _fail_over_postgres(self, _random, _span_s):
        self._fleets[0].database.fail_over()

    def _lose_region(self, random, _span_s):
        """Its VMs live on, and it serves calls again before it can reach the other region."""
        for fleet in self._fleets:
            fleet.wait_until_ready()
        other, lost = self._keeper_first(random)
        with self._regions_apart():
            with _dead(lost.daemons):
                other.as_operator("POST", f"/regions/{lost.region}/lost", {})
                time.sleep(5)
            lost.wait_until_ready()
            time.sleep(6)

    def _keeper_first(self, random):
        """Waits a while for a region to keep a replica, so that there is something to take over."""
        for _ in range(_PAST_GRACE_S):
            fleets = random.sample(self._fleets, 2)
            (peer,) = fleets[0].as_operator("GET", "/regions").json()["items"]
            if peer["replicas"]:
                break
            time.sleep(1)
        return fleets

    def _any_fleet(self, random):
        return random.choices(self._fleets, [len(each.workers) for each in self._fleets])[0]

    @contextmanager
    def _regions_apart(self):
        with ExitStack() as cuts:
            for fleet, other in itertools.permutations(self._fleets):
                for host in fleet.hosts:
                    cuts.enter_context(host.cut_from(other.hosts))
            yield


def _busiest_worker(fleet):
    fleet.wait_until_ready()
    return max(fleet.workers, key=lambda each: len(each.sandbox_ids()))


def target_of(kind):
    return "nats" if "jetstream" in kind else kind.partition("_")[2]


@contextmanager
def _filled(datastore):
    """The ballast is never written, so it takes no room under the datastore's image."""
    ballast = datastore / "ballast"
    try:
        with ballast.open("wb") as file, suppress(OSError):
            for offset in range(0, shutil.disk_usage(datastore).total, _BALLAST_STEP):
                os.posix_fallocate(file.fileno(), offset, _BALLAST_STEP)
        assert shutil.disk_usage(datastore).free < 2**28, "the datastore did not fill"
        yield
    finally:
        ballast.unlink()


@contextmanager
def _dead(daemons):
    for daemon in daemons:
        daemon.kill()
    try:
        yield
    finally:
        for daemon in daemons:
            daemon.start()
        time.sleep(0.5)
        for daemon in daemons:
            daemon.revive()


class MessageReplayer:
    """Keeps orders and reports, to send some again: late, and out of order."""

    def __init__(self, fleet):
        self.redelivered = 0
        self._region = fleet.region
        self._bus = Bus(fleet.settings, "scheduler")
        self._recorded = deque(maxlen=2000)

    async def __aenter__(self):
        async def keep(message):
            if message.reply:
                self._recorded.append((message.subject, message.data))

        self._loop = asyncio.get_running_loop()
        await self._bus.connect()
        for kind in ("orders", "reports", "transfers", "transfer-reports", "activity"):
            await self._bus.client.subscribe(f"sandlot.{self._region}.{kind}.*", cb=keep)
        return self

    async def __aexit__(self, *_):
        await self._bus.close()

    def replay(self, random):
        """Call this from another thread than the event loop's."""

        async def publish():
            recorded = list(self._recorded)
            for subject, data in random.sample(recorded, min(len(recorded), 40)):
                with suppress(nats.errors.Error):
                    await self._bus.client.publish(subject, data)
                    self.redelivered += 1

        asyncio.run_coroutine_threadsafe(publish(), self._loop).result()

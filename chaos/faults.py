"""What is done to the fleet. Each fault lasts for a while, and then mends what it has broken."""

import asyncio
import signal
import time
from collections import Counter, deque
from contextlib import contextmanager, suppress

import nats.errors

from chaos.fleet import GRACE_S, REGION
from chaos.hosts import frozen, send
from sandlot_shared.bus.connection import Bus

# These outlast the grace period. They come alone, since any other would start it over.
LONG = ("cut_worker_off", "hang_worker", "destroy_worker", "stop_all_nats")
SHORT = (
    *(f"{verb}_{what}" for verb in ("kill", "freeze") for what in ("api", "scheduler", "nats")),
    *(f"{verb}_{what}" for verb in ("kill", "freeze") for what in ("worker", "snapshotter")),
    *("kill_postgres", "freeze_postgres", "cut_link", "redeliver", "wipe_jetstream"),
)
_PAST_GRACE_S = GRACE_S + 12
_LONG_SHARE = 0.06


def schedule(random, count, kinds=(*SHORT, *LONG)):
    """Every kind once, and then more by chance."""
    long_weight = _LONG_SHARE * len(SHORT) / len(LONG)
    weights = [long_weight if kind in LONG else 1 for kind in kinds]
    drawn = [*kinds, *random.choices(kinds, weights, k=max(count - len(kinds), 0))]
    random.shuffle(drawn)
    return drawn[:count]


class Faults:
    def __init__(self, fleet, replay):
        self.done = Counter()
        self._fleet, self._replay = fleet, replay

    def inflict(self, kind, random):
        """Blocks until it is over. Two at once must have different targets."""
        verb, _, what = kind.partition("_")
        span_s = random.uniform(0.5, 4)
        if kind in LONG or verb not in ("kill", "freeze"):
            getattr(self, f"_{kind}")(random, span_s)
        elif what in ("worker", "snapshotter"):
            pid = random.choice(self._fleet.workers).stack.pid(what)
            with frozen([pid], may_be_gone=True):
                send([pid] * (verb == "kill"), signal.SIGKILL)  # Its supervisor starts another.
                time.sleep(span_s)
        else:
            daemon = random.choice([e for e in self._fleet.daemons if e.program.name == what])
            with frozen(daemon.pids, may_be_gone=True) if verb == "freeze" else _dead([daemon]):
                time.sleep(span_s)
        self.done[kind] += 1

    def _cut_link(self, random, span_s):
        host, *others = random.sample(self._fleet.hosts, len(self._fleet.hosts))
        with host.cut_from(others[: random.randint(1, len(others))]):
            time.sleep(span_s)

    def _redeliver(self, random, span_s):
        self._replay(random)
        time.sleep(span_s)

    def _wipe_jetstream(self, _random, span_s):
        self._fleet.wipe_jetstream()
        time.sleep(span_s)

    def _busiest_worker(self):
        self._fleet.wait_until_ready()
        return max(self._fleet.workers, key=lambda each: len(each.sandbox_ids()))

    def _cut_worker_off(self, _random, _span_s):
        host = self._busiest_worker().host
        with host.cut_from([each for each in self._fleet.hosts if each is not host]):
            time.sleep(_PAST_GRACE_S)

    def _hang_worker(self, _random, _span_s):
        with frozen([self._busiest_worker().stack.pid("worker")], may_be_gone=True):
            time.sleep(_PAST_GRACE_S)

    def _destroy_worker(self, _random, _span_s):
        self._fleet.destroy(self._busiest_worker())
        self._fleet.add_worker()

    def _stop_all_nats(self, _random, _span_s):
        with _dead(self._fleet.nats):
            time.sleep(GRACE_S + 3)


def target_of(kind):
    return "nats" if "jetstream" in kind else kind.partition("_")[2]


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


class Wiretap:
    """Keeps orders and reports, to send some again: late, and out of order."""

    def __init__(self, fleet):
        self.redelivered = 0
        self._bus = Bus(fleet.settings, "scheduler")
        self._heard = deque(maxlen=2000)

    async def __aenter__(self):
        async def keep(message):
            if message.reply:
                self._heard.append((message.subject, message.data))

        self._loop = asyncio.get_running_loop()
        await self._bus.connect()
        for kind in ("orders", "reports", "transfers", "transfer-reports", "activity"):
            await self._bus.client.subscribe(f"sandlot.{REGION}.{kind}.*", cb=keep)
        return self

    async def __aexit__(self, *_):
        await self._bus.close()

    def replay(self, random):
        """From another thread."""

        async def publish():
            heard = list(self._heard)
            for subject, data in random.sample(heard, min(len(heard), 40)):
                with suppress(nats.errors.Error):
                    await self._bus.client.publish(subject, data)
                    self.redelivered += 1

        asyncio.run_coroutine_threadsafe(publish(), self._loop).result()

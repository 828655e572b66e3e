"""Three regions that pass one sandbox around, with the real deciders.

What the api does around them is written as generators, which yield at each read, message and
commit. The model runs any of them next, for any length of time, or drops it as a crash would.
"""

import random
from datetime import UTC, datetime, timedelta
from itertools import count

from sandlot_shared.domain import copies, events
from sandlot_shared.domain.commands import Expire, Observe, ObserveTransfer
from sandlot_shared.domain.decider import FollowUp
from sandlot_shared.domain.errors import Cause, RequestError
from sandlot_shared.domain.id_kinds import Kind, derived_id, kind_of
from sandlot_shared.domain.ownership import Claim, Offer
from sandlot_shared.domain.placement import Place
from sandlot_shared.domain.replica import decisions as replica_decider
from sandlot_shared.domain.replica import state as replica_state
from sandlot_shared.domain.sandbox import commands, decide, evolve, moves
from sandlot_shared.domain.sandbox.orders import order_for, transfer_for
from sandlot_shared.domain.snapshot.commands import StartCopy
from sandlot_shared.protocol.messages import Report
from sandlot_shared.protocol.transfers import Transferred

NAMES = ("eu", "us", "ap")
BOX = derived_id(Kind.SANDBOX, "eu", "box")
REPLICA = replica_state.replica_id_of(BOX)
CAPTURE = events.Capture(frozen_ms=1, architecture="x86_64", compatibility="", platform="")
FAILURE = events.Failure(Cause.STORE_UNREACHABLE, "")
_STAYS = ("sandbox.arrived", "sandbox.woken")
DECIDERS = {
    Kind.SANDBOX: (decide, evolve),
    Kind.REPLICA: (replica_decider.decide, replica_state.evolve),
}


class Region:
    def __init__(self, name):
        self.name, self.streams, self.log = name, {}, []
        self.keeper = None
        """The row of `replications`: a region and a version."""
        self.is_up, self.lost, self.heard = True, set(), set(NAMES)
        self.vm = None
        """The number of the last write that its VM has."""

    @property
    def box(self):
        return self.streams.get(BOX)

    @property
    def replica(self):
        return self.streams.get(REPLICA)

    @property
    def owns(self):
        return self.box is not None and self.box.departure is None


class Model:
    def __init__(self, seed, is_fenced=True):
        self.random, self.is_fenced = random.Random(seed), is_fenced
        self.regions = {name: Region(name) for name in NAMES}
        self.tasks, self.cuts, self.numbers = [], set(), count(1)
        self.contents, self.written, self.seen = {}, 0, set()
        self.was_lost = None
        spec = events.Spec(template="base", queue_timeout_s=60, metadata={"n": "0"})
        self.metadata = spec.metadata
        self.append(self.regions["eu"], BOX, commands.Create(BOX, "tn", spec, self.new_id()))

    def new_id(self):
        return derived_id(Kind.OPERATION, "eu", str(next(self.numbers)))

    def append(self, region, stream_id, command):
        """Each commit sees another time, up to a day off in either direction."""
        now = datetime(2030, 1, 1, tzinfo=UTC) + timedelta(days=self.random.uniform(-1, 1))
        decider, evolver = DECIDERS[kind_of(stream_id)]
        before, decision = region.box, decider(region.streams.get(stream_id), command, now)
        for each in decision:
            if not isinstance(each, FollowUp):
                state = region.streams[stream_id] = evolver(
                    region.streams.get(stream_id), each, now
                )
                region.log.append((stream_id, state.version, each))
                self._notice(region, each)
        if stream_id == BOX and region.box and _offered(before) != _offered(region.box):
            kept = region.keeper[0] if region.keeper else moves.wanted_in(region.box)
            region.keeper = kept, region.box.version
        for each in decision:
            if isinstance(each, FollowUp) and each.target_id == BOX:
                self.append(region, BOX, each.command)

    def _notice(self, region, event):
        self.seen.add(event.type)
        if isinstance(event, events.SandboxStored):
            self.contents[event.layer.id] = region.vm
        elif isinstance(event, events.ReplicaStored):
            self.contents[event.layer.id] = self.contents[region.replica.copy.source.id]
        elif isinstance(event, events.SandboxCreated):
            region.vm = 0
        elif isinstance(event, events.SandboxWoken) and event.source:
            region.vm = self.contents[region.box.layer.id]
        elif isinstance(event, events.SandboxArrived) and self._is_takeover(event):
            self.seen.add("takeover")
            self.written, self.metadata = self.contents[event.layer.id], event.spec.metadata

    def _is_takeover(self, arrival):
        """One that moves on before it is woken must keep its mark."""
        left = self.regions[arrival.from_region]
        if left.name not in self.regions[arrival.region].lost:
            *_, last_stay = [None, *(e for *_, e in left.log if e.type in _STAYS)]
            assert bool(arrival.loss) == bool(getattr(last_stay, "loss", None))
        return arrival.loss and arrival.version - left.box.version > 1

    def serving(self):
        def is_sure(region):
            keeper = region.keeper and region.keeper[0]
            return not (keeper and self.is_fenced) or keeper in region.heard | region.lost

        return [
            each for each in self.regions.values() if each.is_up and each.owns and is_sure(each)
        ]

    def check(self):
        serving, regions = self.serving(), self.regions.values()
        assert len(serving) <= 1, "two regions serve it"
        for region in serving:
            box = region.box
            assert box.spec.metadata == self.metadata, "a change is lost"
            if box.state in ("running", "suspended"):
                has = region.vm if box.has_vm else self.contents[box.layer.id]
                assert has == self.written, "a write is lost"
        if not self.was_lost:
            assert sum(each.owns for each in regions) <= 1
            assert sum(bool(each.replica and each.replica.original) for each in regions) <= 1
            if not any(each.owns for each in regions):
                last = max((e.box for e in regions if e.box), key=lambda box: box.ownership_epoch)
                replica = self.regions[last.departure.region].replica
                assert self.contents[replica.copy.layer.id] == self.written

    # Callers, workers and snapshotters.

    def call(self):
        if not (serving := self.serving()):
            return
        region, other = serving[0], self.random.choice(NAMES)
        kind = self.random.choice(["write", "label", "replica", *["move"] * 2, "operate", "wake"])
        try:
            if kind == "write":
                if region.box.state == "running" and not region.box.active:
                    self.written = region.vm = next(self.numbers)
            elif kind == "label":
                self.metadata = {"n": str(next(self.numbers))}
                self.append(region, BOX, commands.Update(self.metadata))
            elif kind == "replica":
                wanted = None if other == region.name else other
                self.append(region, BOX, commands.Update(None, replica_region=wanted))
            elif len(region.box.operations) < 2:
                options = events.MoveOptions(region=other) if kind == "move" else events.Options()
                if kind == "operate":
                    kind = self.random.choice(["suspend", "snapshot", "pause"])
                self.append(region, BOX, commands.Request(kind, self.new_id(), None, options))
        except RequestError:
            pass

    def work(self, region, fails=0.0):
        box, replica = region.box, region.replica
        failure = FAILURE if self.random.random() < fails else None
        if box and box.waiting:
            self.append(region, BOX, Place(box.waiting.id, "w"))
        elif box and (transfer := transfer_for(box)):
            self.append(region, BOX, _done(transfer, failure))
        elif box and box.active and box.active.stage == "worker":
            order = order_for(box)
            report = Report(
                sandbox_id=BOX,
                epoch=order.epoch,
                version=order.version,
                phase=order.goal,
                instance=order.instance,
                capture=CAPTURE if order.capture else None,
                source="snapshot",
            )
            self.append(region, BOX, Observe("w", report))
        if replica and replica.waiting:
            self.append(region, REPLICA, StartCopy("w"))
        elif replica and (transfer := copies.transfer_for(replica, replica.copy)):
            self.append(region, REPLICA, _done(transfer, failure))

    # The api. Each yield names the region that acts next.

    def replicate(self, owner):
        if (row := owner.keeper) is None:
            return
        yield owner
        keeper, box = self.regions[row[0]], owner.box
        wanted, is_done = moves.wanted_in(box), not box.departure
        if keeper.name not in owner.lost:
            if not (yield from self.refresh(keeper, owner)):
                return
            yield keeper
            holding, own = replica_state.holding_of(keeper.replica), keeper.box
            yield owner
            if own:
                known = own.departure or own
                self.give_up(owner, Claim(BOX, "tn", known.ownership_epoch, known.region))
                yield owner
            if wanted == keeper.name:
                self.append(owner, BOX, commands.ObserveReplica(keeper.name, holding))
            is_done = not holding.stamp or holding.stamp.ownership_epoch > box.ownership_epoch
        elif wanted == keeper.name:
            why = events.Failure(Cause.REGION_LOST, "")
            self.append(owner, BOX, commands.MissReplica(keeper.name, why))
        if wanted != keeper.name and is_done and owner.keeper == row:
            owner.keeper = wanted and (wanted, row[1])

    def refresh(self, keeper, owner):
        yield keeper
        yield owner
        box = owner.box
        yield owner
        offer = moves.offer_to(box, keeper.name, owner.keeper and owner.keeper[0], 0)
        yield keeper
        if offer:
            if offer.original:
                self.give_up(keeper, Claim(BOX, "tn", offer.stamp.ownership_epoch, owner.name))
                yield keeper
            self.append(keeper, REPLICA, replica_decider.Receive(offer, keeper.name, self.new_id()))
        return offer

    def audit(self, keeper):
        if keeper.replica and keeper.replica.original:
            yield from self.refresh(keeper, self.regions[keeper.replica.original.region])

    def poll(self, asker, other):
        yield other
        other.lost.discard(asker.name)
        yield other
        arrivals = [e for *_, e in other.log if isinstance(e, events.SandboxArrived)]
        for each in arrivals:
            yield asker
            self.give_up(asker, Claim(BOX, "tn", each.ownership_epoch, other.name))
        yield asker
        asker.heard.add(other.name)

    def give_up(self, region, claim):
        if claim.region == region.name:
            return
        self.append(region, BOX, claim)
        if region.replica and region.replica.original:
            offer = Offer(BOX, "tn", events.Stamp(claim.ownership_epoch, 0, 0))
            self.append(region, REPLICA, replica_decider.Receive(offer, region.name, ""))

    def take_over(self, region):
        for name in region.lost:
            self.append(region, REPLICA, replica_decider.TakeOver(name, region.name))

    def start(self, region, work):
        self.tasks.append([work, region, region])

    def advance(self, task):
        """A task ends with either of its regions, or when a message of its is lost."""
        work, starter, at = task
        following = next(work, None) if at.is_up and starter.is_up else None
        if following is None or frozenset((at.name, following.name)) in self.cuts:
            self.tasks.remove(task)
        else:
            task[2] = following

    # The run.

    def step(self):
        pick, roll = self.random.choice, self.random.random()
        region, other = self.random.sample(list(self.regions.values()), 2)
        if roll < 0.02:
            self.fault(region, other)
        elif not region.is_up:
            region.is_up = roll > 0.97
        elif roll < 0.08:
            self.call()
        elif roll < 0.30:
            self.work(region, fails=0.05)
            self.take_over(region)
        elif roll < 0.42:
            self.start(region, self.replicate(region))
        elif roll < 0.45:
            self.start(region, pick([self.poll(region, other), self.audit(region)]))
        elif self.tasks:
            # Mostly the newest, so that others wake up long after they were overtaken.
            self.advance(self.tasks[-1] if roll < 0.85 else pick(self.tasks))

    def fault(self, region, other):
        kind = self.random.choice(["crash", "cut", "heal", "heal", "drop", "expire", "lose"])
        if kind == "lose" and not self.was_lost and region.keeper:
            self.was_lost = region
            for each in self.regions.values():
                each.lost |= {region.name} - {each.name}
        if kind == "crash" or (kind == "lose" and self.was_lost is region):
            region.is_up, region.heard = False, set()
            self.tasks = [each for each in self.tasks if each[1] is not region]
        elif kind == "cut":
            self.cuts.add(frozenset((region.name, other.name)))
        elif kind == "heal":
            self.cuts.clear()
        elif kind == "drop" and self.tasks:
            self.tasks.remove(self.random.choice(self.tasks))
        elif kind == "expire" and region.is_up and region.box and region.box.moving_to:
            self.append(region, BOX, Expire(0, -3 * 86400))

    def settle(self):
        self.cuts.clear()
        regions = list(self.regions.values())
        for region in regions:
            region.is_up = True
        for _ in range(25):
            for region in regions:
                self.work(region)
                self.start(region, self.replicate(region))
                self.start(region, self.audit(region))
                for other in regions:
                    if other is not region:
                        self.start(region, self.poll(region, other))
            while self.tasks:
                self.advance(self.tasks[0])
                self.check()


def _offered(box):
    wanted = moves.wanted_in(box) if box else None
    return wanted and (wanted, moves.original_of(box))


def _done(transfer, failure):
    same = ("direction", "sandbox_id", "operation_id", "layer_id")
    fields = {each: getattr(transfer, each) for each in same}
    return ObserveTransfer("w", Transferred(**fields, failure=failure))

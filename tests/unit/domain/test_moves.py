"""Moves, replicas and takeovers under crashes, cuts, late messages and clocks that jump."""

from collections import Counter

import pytest
from msgspec.structs import replace

from sandlot_shared.domain.sandbox import moves
from tests.support import count
from tests.unit.domain.regions_model import BOX, Model

STEPS = 3000


def run(seed, **options):
    model = Model(seed, **options)
    for _ in range(STEPS):
        model.step()
        model.check()
    model.settle()
    return model


@pytest.mark.soak
def test_one_region_serves_it_whole_and_all_ends_once_the_faults_do():
    seen = set()
    for seed in range(count(60, 3000)):
        model = run(seed)
        regions = model.regions.values()
        (owner,) = (each for each in regions if each.owns)
        assert model.serving() == [owner], seed
        assert not any(state.operations for e in regions for state in e.streams.values()), seed
        keepers = [e for e in regions if e.replica and e.replica.original]
        assert [each.name for each in keepers] == [*filter(None, [moves.wanted_in(owner.box)])], (
            seed
        )
        assert all(each.replica.is_current for each in keepers), seed
        assert not any(each.keeper for each in regions if each is not owner), seed
        versions = Counter(n for e in regions for stream_id, n, _ in e.log if stream_id == BOX)
        assert max(versions.values()) == 1, seed
        seen |= model.seen
    wanted = {"sandbox.moved", "takeover", "sandbox.relinquished", "sandbox.replication_failed"}
    assert wanted <= seen


def test_the_model_fails_if_a_region_that_returns_serves_at_once():
    with pytest.raises(AssertionError, match=r"two regions serve it|is lost"):
        for seed in range(500):
            run(seed, is_fenced=False)


def test_the_model_fails_if_a_move_commits_on_an_older_offer(monkeypatch):
    observe = moves.observe_replica

    def careless(draft, command):
        if stamp := command.holding.stamp:
            holding = replace(command.holding, stamp=replace(stamp, version=draft.state.version))
            observe(draft, replace(command, holding=holding))

    monkeypatch.setattr(moves, "observe_replica", careless)
    with pytest.raises(AssertionError):
        for seed in range(500):
            assert "takeover" not in (model := run(seed)).seen or model.was_lost

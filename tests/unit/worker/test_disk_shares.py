"""Who is stopped inside the reserve."""

import random

import pytest

from sandlot_worker.microvm.gauge import MIB, FairShares, Gauge

RESERVE = 2048 * MIB


def gauge(free_bytes):
    return Gauge(free_bytes, 100 * RESERVE, RESERVE)


@pytest.mark.parametrize("seed", range(10))
def test_any_number_of_fillers_stop_above_the_floor_and_a_small_writer_goes_on(seed):
    chance, shares, free_bytes = random.Random(seed), FairShares(), RESERVE
    rates = {number: chance.randint(1, 20) * MIB for number in range(chance.randint(1, 40))}
    rates["small"] = 4096
    taken = dict.fromkeys(rates, 0)
    while len(taken) > 1:
        for filler in shares.exceeded(gauge(free_bytes), taken):
            del taken[filler]
        for taker in taken:
            taken[taker] += rates[taker]
            free_bytes -= rates[taker]
    assert list(taken) == ["small"]
    assert free_bytes > gauge(0).floor_bytes


def test_room_that_caches_give_up_is_not_the_filler_s_to_take():
    shares = FairShares()
    for free_mib, written_mib, stopped in ((900, 0, []), (2000, 0, []), (1600, 400, ["filler"])):
        assert shares.exceeded(gauge(free_mib * MIB), {"filler": written_mib * MIB}) == stopped


def test_one_that_has_stopped_taking_is_not_blamed_when_the_share_shrinks():
    shares = FairShares()
    for free_mib, written_mib in ((1000, 0), (970, 30), (512, 30)):
        assert shares.exceeded(gauge(free_mib * MIB), {"neighbour": written_mib * MIB}) == []


def test_rewriting_the_same_blocks_is_not_filling():
    shares = FairShares()
    for written_bytes in (0, 10 * RESERVE):
        assert shares.exceeded(gauge(RESERVE // 2), {"database": written_bytes}) == []

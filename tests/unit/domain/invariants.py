"""What must hold of any history."""

import msgspec

from sandlot_shared.domain import events
from sandlot_shared.domain.decider import fold
from sandlot_shared.domain.id_kinds import kind_of
from tests.unit.domain.model import EVOLVE


def assert_replays(streams):
    """The events, and the states, mean the same after a round trip through their stored JSON."""
    histories, operations = {}, {}
    for stream_id, event, at in streams.log:
        histories.setdefault(stream_id, []).append((_round_trip(event, events.Event), at))
    assert histories.keys() == streams.states.keys()
    for stream_id, history in histories.items():
        state, touched = fold(EVOLVE[kind_of(stream_id)], None, history)
        assert state == streams.states[stream_id] == _round_trip(state, type(state))
        assert state.version == len(history)
        operations |= touched
    assert _round_trip(operations, dict) == _round_trip(streams.operations, dict)


def _round_trip(value, kind):
    return msgspec.json.decode(msgspec.json.encode(value), type=kind)

"""All that the checker looks at."""

from collections import defaultdict
from dataclasses import dataclass

from tests.chaos.clients.observations import Observations


@dataclass
class RegionRecord:
    history: list
    """Every `Recorded`, by position."""
    true_times: dict
    """By stream and version. An event's own time is by a clock that may have jumped."""
    live_rows: dict
    rebuilt_rows: dict


@dataclass
class Evidence:
    regions: dict
    observed: Observations
    sightings: list
    hosts: dict
    """By a host's address: its region, and its name, which is its worker's id."""
    slots: int
    leftovers: list
    working_keys: list
    """The keys that a region still accepted at the end."""
    rebooted: dict
    """The sandboxes whose host was rebooted under them."""

    def of_kind(self, kind):
        histories = (each.history for each in self.regions.values())
        return [each for history in histories for each in history if isinstance(each.event, kind)]

    def times_of(self, kind):
        """For each stream: the true time, the event and the region of these events, in order."""
        found = defaultdict(list)
        for name, region in self.regions.items():
            for each in (each for each in region.history if isinstance(each.event, kind)):
                at = region.true_times[each.stream_id, each.version]
                found[each.stream_id].append((at, each.event, name))
        for timed in found.values():
            timed.sort(key=lambda each: each[0])
        return found

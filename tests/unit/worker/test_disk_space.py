"""What the room on a datastore is enough for, by made-up readings."""

import pytest

from sandlot_shared.domain.errors import Failed
from sandlot_shared.runtime.settings import HostSettings
from sandlot_worker.microvm.gauge import Gauge
from sandlot_worker.microvm.layout import Layout
from sandlot_worker.microvm.space import DiskSpace

GIB = 2**30


class MadeUpSpace(DiskSpace):
    free_gib = 10

    def gauge(self):
        return Gauge(self.free_gib * GIB, 100 * GIB, 2 * GIB)


@pytest.fixture
def space(tmp_path):
    return MadeUpSpace(Layout(HostSettings(data_dir=str(tmp_path))))


def test_a_capture_under_way_holds_up_other_captures_but_no_start_or_build(space):
    with space.promised(6 * GIB, is_last_resort=False):
        second = space.promised(6 * GIB, is_last_resort=False)
        with pytest.raises(Failed, match="the snapshot may need"), second:
            pass
        space.free_gib -= 5
        space.require_space_to_start()
        space.require_space()


def test_a_checkpoint_leaves_the_worker_open_where_a_snapshot_need_not(space):
    space.require_space_for_checkpoint(7 * GIB)
    with pytest.raises(Failed, match="a checkpoint may need"):
        space.require_space_for_checkpoint(8 * GIB)
    with space.promised(8 * GIB, is_last_resort=False):
        pass

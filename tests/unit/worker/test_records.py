"""The file in which a worker keeps a sandbox's last order."""

import pytest

from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol.messages import Order, Phase
from sandlot_shared.runtime.settings import SettingsError
from sandlot_worker.sandboxes.records import RecordStore, SandboxRecord


def record(version, goal=Phase.RUNNING, sealed_env=None):
    size = Size()
    return SandboxRecord(
        Order(
            sandbox_id="sb", epoch=1, version=version, goal=goal, size=size, sealed_env=sealed_env
        )
    )


@pytest.fixture
def records(tmp_path):
    return RecordStore(str(tmp_path))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "worker/records/sb.json"


def test_the_last_save_holds_and_the_file_stays_small(records, path):
    for version in range(300):
        records.save(record(version))
        assert list(records.held()) == [record(version)]
        assert path.stat().st_size < 20_000


def test_a_save_that_was_cut_short_costs_neither_the_last_nor_the_next(records, path):
    records.save(record(1))
    records.save(record(2))
    path.write_bytes(path.read_bytes()[:-20])
    assert list(records.held()) == [record(1)]
    records.save(record(3))
    assert list(records.held()) == [record(3)]


@pytest.mark.parametrize("sync", [True, False])
def test_zeros_that_a_power_cut_left_for_a_save_do_not_cost_the_last(records, path, sync):
    records.save(record(1), sync=sync)
    path.write_bytes(path.read_bytes() + bytes(300))
    assert list(records.held()) == [record(1)]


@pytest.mark.parametrize("is_disk_full", [False, True])
def test_a_deleted_sandbox_leaves_no_sealed_variables(records, path, is_disk_full):
    for _ in range(3):
        records.save(record(1, sealed_env=b"secret"))
    if is_disk_full:
        path.with_suffix(".draft").symlink_to("/dev/full")
    assert b"c2VjcmV0" in path.read_bytes()
    records.save(record(2, Phase.GONE))
    records.retire("sb")
    assert records.gone("sb") == record(2, Phase.GONE)
    assert b"c2VjcmV0" not in (path.parent / "gone" / path.name).read_bytes()


def test_a_line_of_a_newer_release_is_not_passed_over(records, path):
    records.save(record(1))
    path.write_bytes(path.read_bytes() + b'\n{"version": 99}')
    with pytest.raises(SettingsError, match="newer"):
        list(records.held())

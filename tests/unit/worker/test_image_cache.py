import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandlot_worker.microvm.architectures import ARCHITECTURES
from sandlot_worker.microvm.guest_image import kernel_arguments
from sandlot_worker.microvm.guest_image.cache import Cache, digest_of


def writing(text):
    return lambda folder: (folder / "file").write_text(text)


def test_racing_builders_build_once(tmp_path):
    builds = []
    with ThreadPoolExecutor(4) as pool:
        entries = set(pool.map(lambda _: Cache(tmp_path).entry("a", "1", builds.append), range(8)))
    assert len(builds) == len(entries) == 1


def test_a_build_keeps_no_other_entry_waiting_and_is_not_pruned_by_it(tmp_path):
    cache = Cache(tmp_path)

    def slow(folder):
        writing("half")(folder)
        assert cache.find("slow", "1") is None
        with ThreadPoolExecutor(1) as pool:
            pool.submit(cache.entry, "quick", "1", writing("x")).result()

    assert (cache.entry("slow", "1", slow) / "file").read_text() == "half"
    assert cache.find("quick", "1") is not None


def test_the_digest_follows_the_content(tmp_path):
    cache = Cache(tmp_path)
    one, same, other = (cache.entry("a", str(n), writing(text)) for n, text in enumerate("xxy"))
    assert digest_of(one) == digest_of(same) != digest_of(other)


def test_a_failed_build_leaves_nothing(tmp_path):
    def fail(folder):
        writing("half")(folder)
        raise RuntimeError

    with pytest.raises(RuntimeError):
        Cache(tmp_path).entry("a", "1", fail)
    assert [path.suffix for path in tmp_path.iterdir()] == [".lock"]


def test_only_entries_that_are_old_and_unused_are_pruned(tmp_path):
    cache = Cache(tmp_path)
    held = cache.entry("a", "1", writing("x"))
    old, recent = (shutil.copytree(held, tmp_path / name) for name in ("a-old", "a-recent"))
    for entry in (held, old):
        os.utime(entry / "digest", (0, 0))
    cache.entry("a", "2", writing("y"))
    assert (held.exists(), recent.exists(), old.exists()) == (True, True, False)


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize("weakening", ["norandmaps", "mitigations=off", "init_on_alloc=0"])
def test_defences_are_off_under_emulation_only(name, weakening):
    assert weakening in kernel_arguments(ARCHITECTURES[name], emulated=True).split()
    assert weakening not in kernel_arguments(ARCHITECTURES[name], emulated=False).split()

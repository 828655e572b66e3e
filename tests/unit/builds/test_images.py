import os

import msgspec
import pytest

from sandlot_worker.builds.cache import StepCache
from sandlot_worker.builds.defaults import ImageConfig


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"Entrypoint": ["enter", "--"], "Cmd": ["serve"]}, ["enter", "--", "serve"]),
        ({"Entrypoint": None, "Cmd": ["bash"], "Volumes": None}, ["bash"]),
        ({"Entrypoint": [""], "Cmd": ["serve", ""]}, ["serve", ""]),
        ({"Entrypoint": "one word"}, ["one word"]),
        (None, []),
    ],
)
def test_the_entrypoint_is_put_together_as_by_docker(settings, expected):
    assert msgspec.convert({"config": settings}, ImageConfig).defaults().entrypoint == expected


def test_saved_boots_and_digests_are_evicted_and_erased(tmp_path):
    cache = StepCache(folder := tmp_path / "cache", max_bytes=2.5 * 2**20)
    for age, key in enumerate(("new", "middle", "old")):
        (draft := tmp_path / key).mkdir()
        (draft / "memory").write_bytes(os.urandom(2**20))
        cache.keep_boot("tenant", key, draft)
        os.utime(cache.boot(key), (0, 100 - age))
    cache.keep_digest("tenant", "tag", "sha256:1")
    cache.keep_digest("other", "their-tag", "sha256:2")
    cache.trim()
    assert [bool(cache.boot(key)) for key in ("new", "middle", "old")] == [True, True, False]

    (restarted := StepCache(folder, max_bytes=2**30)).erase(["tenant"])
    assert {each.stem for each in folder.iterdir()} == {"their-tag"}
    assert (restarted.tenants(), restarted.digest("their-tag")) == (["other"], "sha256:2")

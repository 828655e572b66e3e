import os
import shutil

import pytest

from sandlot_shared.domain.images import parse_image
from sandlot_worker.builds.cache import StepCache


def test_an_images_name_is_never_a_file_or_an_option():
    assert parse_image("team/app") == ("", "team/app", "latest", None)
    assert parse_image("localhost:5000/app:1") == ("localhost:5000", "app", "1", None)
    for wrong in ("dir:/etc", "--help", "", "a b", "App"):
        with pytest.raises(ValueError, match="not an image's name"):
            parse_image(wrong)


def test_the_cache_lets_the_least_recently_used_go(tmp_path):
    cache = StepCache(tmp_path, max_bytes=2.5 * 2**20)
    for age, key in enumerate(("newest", "old", "used", "pinned")):
        (disk := tmp_path / f"{key}.disk").write_bytes(os.urandom(2**20))
        os.utime(disk, (1000 - age, 1000 - age))
    cache.disk("used")
    with cache.pinned("pinned"):
        cache.trim()
    assert {path.stem for path in tmp_path.iterdir()} == {"newest", "used", "pinned"}


def test_the_cache_lets_an_erased_tenants_entries_go(tmp_path, monkeypatch):
    monkeypatch.setattr("sandlot_worker.builds.cache.reflink", shutil.copy)
    (disk := tmp_path / "disk").write_text("private")
    (folder := tmp_path / "steps").mkdir()
    (folder / "unowned.disk").touch()
    cache = StepCache(folder, max_bytes=2**20)
    for tenant_id, key in ("gone", "step"), ("gone", "pinned"), ("stays", "other"):
        cache.keep(tenant_id, key, disk, tmp_path / "draft")
    with cache.pinned("pinned"):
        cache.erase(["gone", ""])
    assert cache.tenants() == ["gone", "stays"]
    (restarted := StepCache(folder, max_bytes=2**20)).erase(["gone"])
    assert restarted.tenants() == ["stays"]
    assert {path.stem for path in folder.iterdir()} == {"other"}

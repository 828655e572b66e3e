import os
import shutil

import pytest

from sandlot_shared.domain.dockerfile import DockerfileError, parse
from sandlot_shared.domain.images import parse_image
from sandlot_shared.domain.recipes import Recipe
from sandlot_worker.builds import plan
from sandlot_worker.builds.cache import StepCache
from sandlot_worker.builds.defaults import Defaults


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "line 1: there is no FROM"),
        ("RUN true", "line 1: FROM must come first"),
        ("FROM a\nRUN a \\\n b\nFROM b", "line 4: a second stage"),
        ("FROM a\r\n\r\nCOPY --from=x a b", "line 3: COPY --from"),
        ("FROM a\nRUN --mount=type=cache true", "line 2: RUN --mount"),
        ("FROM a\nRUN cat <<END\nx\nEND", "line 2: a here-document"),
        ("FROM a\nADD a.tar.gz /", "line 2: ADD of a URL or an archive"),
        ("FROM a\nENV A='b", "line 2: a ' is not closed"),
        ("ARG A=" + "x" * 9000 + "\nARG" + " B=$A" * 15, "line 2: it is too long"),
        ("FROM a\nCOPY a", "line 2: COPY needs"),
        ("FROM a" + "\nRUN true" * 201, "line 202: there are more than 200"),
    ],
    ids=lambda text: text[:30],
)
def test_what_is_not_supported_is_refused_with_its_line(text, complaint):
    with pytest.raises(DockerfileError, match=complaint):
        parse(text, {})


def test_variables_mean_what_they_do_in_docker():
    text = "ARG V=1\nFROM a:$V AS x\nARG V\nENV A=${V}x B='$V' C=${NO:-d}\nENV D two $A\nRUN true"
    image, steps = parse(text, {"V": "2"})
    *_, (_, run) = plan.actions(Recipe(steps=steps), defaults := Defaults(), {"V": "2"})
    assert image == "a:2" and defaults.env == {"A": "2x", "B": "$V", "C": "d", "D": "two 2x"}
    assert run.env == {"V": "2", **defaults.env}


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

"""A template's versions, their tags, and the size of its pool."""

import pytest

from sandlot_shared.domain.errors import RequestError
from sandlot_shared.domain.template import decisions
from sandlot_shared.domain.template.commands import Change, Untag
from sandlot_shared.protocol import wire
from tests.unit.domain.model import TemplateModel


@pytest.mark.parametrize("clock_step_s", [60, 0, -60])
def test_a_tag_means_the_version_that_got_it_last_whatever_the_clock_says(clock_step_s):
    model = TemplateModel()
    first = model.built(tags=("latest", "stable"))
    second = model.after(clock_step_s).built()
    assert model.template.tags == {"latest": second.id, "stable": first.id}
    model.after(clock_step_s).apply(Change(first.id, "latest", None))
    assert model.template.tags == {"latest": first.id, "stable": first.id}


def test_a_deleted_version_goes_with_its_snapshot_and_its_tags_fall_back():
    model = TemplateModel()
    first, second = model.built(), model.built(tags=("latest", "new"))
    assert model.streams.delete_snapshot(second.id) == [
        "operation.requested",
        "template.version_removed",
        "snapshot.deleted",
        "operation.succeeded",
    ]
    assert model.template.tags == {"latest": first.id}
    assert model.streams.layers_in_use == {first.layer.id}
    assert "template.version_removed" not in model.streams.delete_snapshot(second.id)
    with pytest.raises(RequestError, match="deleted"):
        model.apply(Change(second.id, "latest", None))


def test_a_tag_that_is_removed_does_not_fall_back():
    model = TemplateModel()
    model.built(tags=("stable",))
    newest = model.built(tags=("latest", "stable"))
    assert model.apply(Untag("stable")) == ["template.changed"]
    assert model.template.tags == {"latest": newest.id}
    assert model.apply(Untag("stable")) == []


def test_the_pool_size_outlasts_builds_and_ends_with_the_last_version():
    model = TemplateModel()
    first, second = model.built(pool_size=3), model.built()
    model.streams.delete_snapshot(first.id)
    assert model.template.pool_size == 3
    model.streams.delete_snapshot(second.id)
    model.built()
    assert model.template.pool_size == 0


def test_only_the_latest_version_has_a_pool():
    model = TemplateModel()
    older, latest = model.built(), model.built()
    with pytest.raises(RequestError, match="pool_size"):
        model.apply(Change(older.id, None, 2))
    model.apply(Change(latest.id, None, 2))
    assert model.template.pool_size == 2
    model.apply(Change(older.id, "latest", 1))
    assert (model.template.pool_size, model.template.tags) == (1, {"latest": older.id})


def test_a_version_has_a_limit_of_tags_and_can_get_one_of_them_again():
    model = TemplateModel()
    version = model.built(tags=tuple(f"t{number}" for number in range(wire.MAX_TAGS)))
    with pytest.raises(RequestError, match=f"{wire.MAX_TAGS} tags"):
        model.apply(Change(version.id, "another", None))
    assert model.apply(Change(version.id, "t0", None)) == ["template.changed"]


@pytest.mark.parametrize("limit", ["MAX_VERSIONS", "MAX_TAGS_IN_ALL"])
def test_a_templates_limits_count_its_queued_builds(limit, monkeypatch):
    monkeypatch.setattr(decisions, limit, 2)
    model = TemplateModel()
    version = model.built()
    model.build()
    with pytest.raises(RequestError, match="delete some"):
        model.build()
    model.streams.delete_snapshot(version.id)
    assert model.outcome(model.build()) == "queued"

"""A build is an operation on its template. It runs a recipe in a VM, or captures a sandbox."""

import pytest

from sandlot_shared.domain.commands import Lose
from sandlot_shared.domain.errors import Cause, RequestError
from sandlot_shared.domain.events import Failure
from sandlot_shared.domain.operations import MAX_FETCHES, MAX_PENDING_OPERATIONS
from sandlot_shared.domain.placement import Place
from sandlot_shared.domain.recipes import Recipe, Step
from sandlot_shared.domain.sizes import Size
from sandlot_shared.domain.template.orders import demand_of
from sandlot_shared.protocol.messages import Phase
from tests.unit.domain.model import NO_ROOM, RECIPE, TIMEOUT_S, WORKER, Model, TemplateModel

STAGES = ["worker", "fetch", "capture", "store"]
LACKS_LAYER = {"phase": Phase.STOPPED, "lacks_layer": True}
LOSE = Lose(WORKER, "opunused")


def building(stage, **options):
    """A build that has reached this stage on top of an earlier version, and its id."""
    model = TemplateModel()
    build = model.build(origin=model.built().layer, **options)
    model.place()
    if stage == "fetch":
        model.report(**LACKS_LAYER)
    while model.template.active.stage != stage:
        assert model.report()
    return model, build


def assert_left_nothing(model):
    """Only the earlier version remains, and the worker is told to destroy the VM."""
    (version,) = model.streams.snapshots
    assert model.streams.layers_in_use == {version.layer.id}
    assert (model.reservation, model.transfer, model.order.goal) == (None, None, Phase.GONE)


def test_a_build_waits_runs_is_captured_and_adds_a_version():
    model = TemplateModel()
    build = model.build(size=Size(cpus=2), recipe=Recipe(start="serve"))
    assert [e.type for e, _ in model.history] == ["template.created", "operation.requested"]
    assert (model.outcome(build), model.order, model.reservation) == ("queued", None, None)
    assert demand_of(model.template).size.cpus == 2

    assert model.apply(Place(build, WORKER)) == ["build.placed", "operation.started"]
    assert (model.outcome(build), model.order.start.recipe.start) == ("running", "serve")
    assert (model.reservation.worker_id, demand_of(model.template)) == (WORKER, None)
    assert model.report() == ["build.ready"]
    assert model.order.start is None
    assert model.report() == ["build.captured"]
    assert model.transfer.layer_id == model.order.capture
    storing = model.order
    assert model.transferred() == [
        "snapshot.created",
        "template.version_added",
        "operation.succeeded",
    ]

    (version,) = model.streams.snapshots
    assert (version.layer.id, version.size.cpus, version.start) == (storing.capture, 2, "serve")
    assert (version.kind, version.template_id, version.sandbox_id) == ("template", model.id, None)
    assert model.template.tags == {"latest": version.id}
    operation = model.operations[build]
    assert (operation.kind, operation.target_id, operation.sandbox_id) == ("build", model.id, None)
    assert (operation.result["template"], operation.result["version"]) == ("app", version.id)
    assert model.order.rank > storing.rank
    assert_left_nothing(model)
    assert model.streams.states.keys() == {model.id, version.id}, "no sandbox takes part"


def test_builds_run_one_at_a_time_each_in_a_vm_of_its_own():
    model = TemplateModel()
    first, second = model.build(), model.build()
    assert model.apply(Place(second, WORKER)) == []
    old = model.place().order
    assert (model.outcome(first), model.outcome(second)) == ("running", "queued")
    model.finish_build()
    assert model.place().order.sandbox_id != old.sandbox_id
    assert model.report(old) == []


def test_the_wait_for_room_begins_when_a_build_is_first():
    model = TemplateModel()
    model.build()
    second = model.build()
    model.after(RECIPE.timeout_s).finish_build()
    assert model.after(RECIPE.timeout_s - 1).apply(NO_ROOM) == []
    model.after(1).apply(NO_ROOM)
    assert model.outcome(second) == "no_capacity"


def test_a_build_fetches_the_version_that_it_builds_on():
    model, build = building("fetch")
    parent, lacking = model.streams.snapshots[0].layer, model.order
    assert (model.transfer.layer_id, model.transfer.memory) == (parent.id, False)
    assert model.transferred() == ["build.fetched"]
    assert model.order.rank > lacking.rank and model.order.start.layer_id == parent.id
    assert model.report(lacking, **LACKS_LAYER) == []
    model.finish_build()
    assert model.outcome(build) == "succeeded"
    assert model.streams.snapshots[1].layer.family == parent.family


def test_a_layer_that_keeps_being_evicted_is_not_fetched_for_ever():
    model, _ = building("worker")
    for _ in range(MAX_FETCHES):
        assert model.report(**LACKS_LAYER) == ["build.fetching"]
        model.transferred()
    assert model.report(**LACKS_LAYER) == ["operation.failed"]


def test_a_build_keeps_the_layer_of_a_version_that_is_deleted_under_it():
    model, _ = building("worker")
    (parent,) = model.streams.snapshots
    model.streams.delete_snapshot(parent.id)
    assert model.streams.layers_in_use == {parent.layer.id}
    model.finish_build()
    assert parent.layer.id not in model.streams.layers_in_use


@pytest.mark.parametrize("stage", STAGES)
def test_a_failure_at_any_stage_fails_the_build_with_its_cause(stage):
    model, build = building(stage)
    order = model.order
    if model.transfer:
        model.transferred(cause=Cause.STORE_FULL)
    else:
        model.report(failure=Failure(Cause.STORE_FULL, ""))
    assert model.outcome(build) == "store_full" and model.order.rank > order.rank
    assert_left_nothing(model)


@pytest.mark.parametrize(
    ("report", "outcome"),
    [
        ({"phase": Phase.STOPPED}, "vm_lost"),
        ({"phase": Phase.PAUSED, "held": Failure(Cause.HOST_DISK_FULL, "")}, "host_disk_full"),
    ],
)
def test_a_vm_that_ends_or_is_held_fails_the_build(report, outcome):
    model, build = building("worker")
    model.report(**report)
    assert model.outcome(build) == outcome


def test_a_vm_that_ends_after_its_capture_still_gives_a_version():
    model, build = building("store")
    assert model.report(phase=Phase.STOPPED) == []
    model.transferred()
    assert model.outcome(build) == "succeeded"


@pytest.mark.parametrize("stage", STAGES)
def test_each_stage_has_a_deadline_and_the_steps_get_the_recipes_time_too(stage):
    model, build = building(stage)
    limit_s = TIMEOUT_S + (RECIPE.timeout_s if stage == "worker" else 0)
    assert model.after(limit_s - 1).expire() == []
    model.after(1).expire()
    assert model.outcome(build) == "timed_out"
    assert_left_nothing(model)


@pytest.mark.parametrize("stage", STAGES)
def test_a_running_build_can_be_canceled_and_late_answers_change_nothing(stage):
    model, build = building(stage)
    order, transfer = model.order, model.transfer
    assert model.cancel(build) == ["operation.canceled"]
    assert model.order.rank > order.rank and model.order.sandbox_id == order.sandbox_id
    assert model.report(order) == model.cancel(build) == []
    assert not (transfer and model.transferred(transfer))
    assert_left_nothing(model)


def test_canceling_a_queued_build_leaves_the_running_one_alone():
    model, running = building("capture")
    order = model.order
    model.cancel(queued := model.build())
    assert (model.outcome(queued), model.outcome(running)) == ("canceled", "running")
    assert model.order == order


@pytest.mark.parametrize("stranger", [{"epoch": 0}, {"worker": "w2"}, {"sandbox_id": "bdother"}])
def test_a_report_of_another_vm_changes_nothing(stranger):
    assert building("worker")[0].report(phase=Phase.STOPPED, **stranger) == []


@pytest.mark.parametrize("stage", ["worker", "fetch"])
def test_a_build_whose_worker_is_lost_begins_again_elsewhere(stage):
    model, build = building(stage)
    old = model.order
    assert model.apply(Lose("w2", "opunused")) == []
    assert model.after(1000).apply(LOSE) == ["build.unplaced"]
    assert (model.outcome(build), model.reservation, model.apply(NO_ROOM)) == ("queued", None, [])
    assert model.order.goal == Phase.GONE and model.order.rank > old.rank
    assert model.place("w2").order.start and model.order.epoch > old.epoch
    assert model.report(old) == []
    assert model.report(worker="w2") == ["build.ready"]


@pytest.mark.parametrize("stage", ["capture", "store"])
def test_a_build_fails_if_its_worker_is_lost_once_the_capture_has_begun(stage):
    """A second attempt would reuse the id of a layer that the collector may be deleting."""
    model, build = building(stage)
    model.apply(LOSE)
    assert model.outcome(build) == "worker_lost"
    assert_left_nothing(model)


def test_a_build_fails_if_its_upload_is_lost_with_the_worker():
    model, build = building("worker", recipe=Recipe(upload="context"))
    model.apply(LOSE)
    assert model.outcome(build) == "worker_lost"
    assert_left_nothing(model)


@pytest.mark.parametrize(
    ("recipe", "accepted"),
    [(RECIPE, MAX_PENDING_OPERATIONS), (Recipe(steps=(Step(1, "RUN", "x" * 500_000),)), 4)],
)
def test_the_queue_of_builds_is_limited_in_number_and_in_bytes(recipe, accepted):
    model = TemplateModel()
    for _ in range(accepted):
        model.build(recipe=recipe)
    with pytest.raises(RequestError, match="unfinished operations, the limit"):
        model.build(recipe=recipe)


def from_sandbox(sandbox):
    model = TemplateModel(sandbox.streams)
    return model, model.build(sandbox_id=sandbox.id)


def test_a_build_from_a_sandbox_takes_no_capacity_and_leaves_it_no_snapshot():
    sandbox = Model(size=Size(cpus=2)).running()
    model, build = from_sandbox(sandbox)
    assert (model.outcome(build), sandbox.sandbox.active.kind) == ("running", "snapshot")
    assert (model.order, model.reservation, demand_of(model.template)) == (None, None, None)
    sandbox.report()
    assert "template.version_added" in sandbox.transferred()
    (version,) = model.streams.snapshots
    assert (version.layer, version.size.cpus) == (sandbox.sandbox.layer, 2)
    assert (version.kind, version.sandbox_id, sandbox.snapshots) == ("template", sandbox.id, [])
    assert (model.outcome(build), sandbox.sandbox.state) == ("succeeded", "running")


def test_queued_builds_of_a_suspended_sandbox_all_end_when_their_turn_comes():
    sandbox = Model().running().suspended()
    model = TemplateModel(sandbox.streams)
    model.build()
    builds = [model.build(sandbox_id=sandbox.id) for _ in range(MAX_PENDING_OPERATIONS - 1)]
    assert not sandbox.sandbox.operations
    model.finish_build()
    assert {model.outcome(each) for each in builds} == {"succeeded"}
    assert model.template.tags["latest"] == model.operations[builds[-1]].result["version"]


@pytest.mark.parametrize(
    ("end", "outcome"),
    [
        (lambda sandbox: sandbox.request("delete"), "canceled"),
        (lambda sandbox: sandbox.report(phase=Phase.STOPPED), "vm_lost"),
        (lambda sandbox: sandbox.apply(LOSE), "worker_lost"),
        (lambda sandbox: sandbox.after(TIMEOUT_S).expire(), "timed_out"),
    ],
)
def test_a_capture_that_ends_badly_ends_its_build_in_the_same_way(end, outcome):
    sandbox = Model().running()
    model, build = from_sandbox(sandbox)
    end(sandbox)
    assert (model.outcome(build), model.template.versions) == (outcome, ())


def test_a_build_fails_if_its_sandbox_is_deleted_before_its_turn():
    sandbox = Model().running()
    model = TemplateModel(sandbox.streams)
    first, second = model.build(), model.build(sandbox_id=sandbox.id)
    sandbox.request("delete")
    model.finish_build()
    assert (model.outcome(first), model.outcome(second)) == ("succeeded", "wrong_state")


@pytest.mark.parametrize("canceled", ["build", "capture"])
def test_a_build_and_its_queued_capture_are_canceled_together(canceled):
    sandbox = Model().running()
    sandbox.request("pause")
    model, build = from_sandbox(sandbox)
    capture = sandbox.sandbox.operations[1].id
    if canceled == "build":
        model.cancel(build)
    else:
        sandbox.cancel(capture)
    assert (model.outcome(build), model.outcome(capture)) == ("canceled", "canceled")


def test_the_running_capture_of_a_canceled_build_gives_no_version_even_to_the_next_build():
    sandbox = Model().running()
    model, canceled = from_sandbox(sandbox)
    following = model.build(sandbox_id=sandbox.id)
    model.cancel(canceled)
    sandbox.report()
    sandbox.transferred()
    assert (model.outcome(following), model.streams.snapshots) == ("running", [])
    sandbox.report()
    sandbox.transferred()
    assert [each.layer for each in model.streams.snapshots] == [sandbox.sandbox.layer]

"""Whose interval a sandbox's checkpoints follow, and what becomes of them."""

import pytest

from sandlot_api.usecases import specs
from sandlot_shared.domain.sandbox import commands
from sandlot_shared.domain.sandbox.timers import default_checkpoint_interval, due_at
from sandlot_shared.protocol import wire
from tests.unit.domain.model import Model


def created(operators_s=900, **given):
    body = wire.CreateSandbox(**given)
    spec = specs.for_create(body, None, wire.NO_NETWORK)
    return Model(timers=specs.with_default_checkpoints(spec, body, operators_s).timers).running()


def take(model, operation_id="opdefault"):
    if not model.apply(commands.Checkpoint(operation_id)):
        return False
    model.report()
    return bool(model.transferred())


def kinds(model):
    return [each.kind for each in model.snapshots]


def test_the_default_never_fires_by_the_clock_alone():
    model = created(operators_s=60)
    assert default_checkpoint_interval(model.sandbox).total_seconds() == 60
    assert due_at(model.sandbox) is None
    assert take(model)


@pytest.mark.parametrize("given", [{"checkpoint_every_s": None}, {"operators_s": 0}])
def test_the_caller_and_the_operator_can_turn_it_off(given):
    model = created(**given)
    assert model.sandbox.spec.timers.checkpoint_every_s is None
    assert not take(model)


@pytest.mark.parametrize("every_s", [None, 900])
def test_an_interval_that_is_set_later_replaces_it(every_s):
    model = created()
    model.apply(specs.for_update(wire.UpdateSandbox(checkpoints_kept=2)))
    assert take(model)
    model.apply(specs.for_update(wire.UpdateSandbox(checkpoint_every_s=every_s)))
    assert not take(model, "opsecond")
    assert bool(model.after(900).tick()) == bool(every_s)


def test_a_forks_children_inherit_it():
    spec = specs.for_children(wire.ForkSandbox(), created().sandbox, {}, None)
    assert take(Model(timers=spec.timers).running())


@pytest.mark.parametrize("kind", ["suspend", "delete"])
def test_default_checkpoints_roll_and_end_with_the_vm(kind):
    model = created()
    model.stored("snapshot")
    for number in range(5):
        assert take(model, f"opdefault{number}")
    assert kinds(model) == ["manual", *["checkpoint"] * 3]
    model.request(kind)
    model.report()
    if model.transfer:
        model.transferred()
    assert kinds(model) == ["manual"]


@pytest.mark.parametrize(
    ("given", "kind", "outcome"),
    [
        ({}, "pause", "canceled"),
        ({}, "suspend", "running"),
        ({"checkpoint_every_s": 1}, "pause", "running"),
    ],
)
def test_a_slow_default_checkpoint_gives_way_to_what_stores_nothing(given, kind, outcome):
    model = created(**given)
    model.after(1).tick() or model.apply(commands.Checkpoint("opdefault"))
    model.report()
    checkpoint, transfer = model.sandbox.active.id, model.transfer
    behind = model.after(60).request(kind)
    assert model.after(4).tick() == []
    model.after(1).tick()
    assert model.outcome(checkpoint) == outcome
    if outcome == "canceled":
        assert (model.transferred(transfer), model.order.capture) == ([], None)
        model.report()
        assert model.outcome(behind) == "succeeded"


def test_a_new_timeout_does_not_put_off_the_callers_checkpoint():
    model = created(checkpoint_every_s=100)
    model.after(99).apply(specs.for_update(wire.UpdateSandbox(timeout_s=300)))
    assert model.after(1).tick() == ["operation.requested", "operation.started"]

import pytest

from sandlot_api.e2b import steps
from sandlot_shared.domain.errors import Failed
from sandlot_shared.domain.recipes import Recipe, Step
from sandlot_worker.builds import plan
from sandlot_worker.builds.defaults import Defaults


def variables_after(*names_and_values):
    theirs = [steps.TheirStep(type="ENV", args=list(names_and_values))]
    done, defaults = steps.translate(theirs, needs_account=False), Defaults()
    list(plan.actions(Recipe(steps=tuple(done.steps)), defaults, done.values))
    return defaults.env


def test_a_variable_can_use_earlier_ones():
    env = variables_after("A", "1", "B", "$A${A}$NO ${NO:-d$A} ${A:+set} $", "PATH", "/own:$PATH")
    assert env == {"A": "1", "B": "11 d1 set $", "PATH": f"/own:{plan.USUAL_PATH}"}


def test_variables_cannot_grow_without_bound():
    with pytest.raises(Failed, match="line 1: the variables hold over"):
        variables_after("A", "x" * 50_000, "B", "$A" * 50_000)


def test_a_step_that_an_older_release_stored_asks_for_a_new_build():
    with pytest.raises(Failed, match="build again"):
        list(plan.actions(Recipe(steps=(Step(2, "COPY", "a b"),)), Defaults(), {}))

import pytest

from sandlot_worker.builds.finish import next_probe_delay


@pytest.mark.parametrize(
    ("probe_s", "left_s", "rest_s"),
    [(0.01, 100, 0.5), (0.25, 100, 2.25), (30, 100, 5), (30, 4, 2), (30, 0.1, 0.5)],
)
def test_a_slow_probe_runs_less_often_until_the_deadline_is_near(probe_s, left_s, rest_s):
    assert next_probe_delay(probe_s, left_s) == rest_s

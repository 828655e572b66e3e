import subprocess

import pytest

from bench.samples import Samples, alternating
from scripts import past_commits


def test_a_missed_target_is_reported_and_only_a_failed_call_fails_the_run(capsys):
    samples = Samples()
    samples.add("subject", 20)
    samples.add("baseline", 10)
    samples.compare("subject", "baseline", at_most=1.5)
    samples.report()
    assert capsys.readouterr().out.split()[-3:] == ["2.00", "1.5", "MISSED"]
    assert not samples.has_failures

    with samples.timing("create", "create + true") as lap:
        lap()
        raise OSError("the command failed")
    assert samples.has_failures
    assert (len(samples.values("create")), samples.values("create + true")) == (1, [])


def test_subjects_take_turns_to_go_first():
    assert "".join(alternating("ab", rounds=3)) == "abbaab"


def test_a_clone_without_the_release_gets_advice(tmp_path, monkeypatch):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    monkeypatch.setattr(past_commits, "_REPOSITORY", tmp_path)
    with (
        pytest.raises(past_commits.CommitMissing, match=r"2079db9.*git fetch --unshallow"),
        past_commits.python_at(past_commits.RELEASED),
    ):
        pass

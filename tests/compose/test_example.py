import subprocess
import sys

import pytest

from tests.sandbox_io.test_examples import EXAMPLES


@pytest.mark.soak_only
def test_an_evaluation_runs_in_ten_forks_with_a_database_each(cli, redis):
    command = [sys.executable, EXAMPLES / "database_sidecar/evaluate.py"]
    printed = subprocess.check_output(
        command, env=cli.environment | {"REDIS_IMAGE": redis}, text=True
    )
    assert [line.rpartition(": ")[2] for line in printed.splitlines()] == [
        *["passed"] * 4,
        *["failed"] * 6,
    ]

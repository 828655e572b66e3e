import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
ENDINGS = {
    "edit_repository": "(failures=1)\nmeanwhile: suspended\nafter: OK\nAdd them up\nAdd prices\n",
    "evaluate_forks": "adds: 4 of 4\nsquares: 2 of 4\ncrashes: 0 of 4\n",
    "serve_web_app": "<h1>Hello from a sandbox</h1>\n",
}


@pytest.mark.parametrize("name", ENDINGS)
def test_an_example_runs(cli, name):
    command = [sys.executable, EXAMPLES / f"{name}.py"]
    assert subprocess.check_output(command, env=cli.environment, text=True).endswith(ENDINGS[name])

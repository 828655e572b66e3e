import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from scripts.tools import ensure_tool

EXAMPLES = Path(__file__).parents[2] / "examples"
ENDINGS = {
    "edit_repository": "(failures=1)\nmeanwhile: suspended\nafter: OK\nAdd them up\nAdd prices\n",
    "evaluate_forks": "adds: 4 of 4\nsquares: 2 of 4\ncrashes: 0 of 4\n",
    "serve_web_app": "<h1>Hello from a sandbox</h1>\n",
    "share_dataset": "base: 3\naccountant: 16\n",
}


@pytest.mark.parametrize("name", ENDINGS)
def test_an_example_runs(cli, name):
    command = [sys.executable, EXAMPLES / f"{name}.py"]
    assert subprocess.check_output(command, env=cli.environment, text=True).endswith(ENDINGS[name])


def test_the_typescript_example_runs_and_its_types_catch_mistakes(cli, tmp_path):
    leftovers = shutil.ignore_patterns("node_modules", "package-lock.json", "sandlot.d.ts")
    folder = shutil.copytree(EXAMPLES / "typescript", tmp_path / "example", ignore=leftovers)
    environment = cli.environment | {"PATH": f"{ensure_tool('node').parent}:{os.environ['PATH']}"}

    def npm(*arguments):
        command = ["npm", "--silent", *arguments]
        return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)

    for step in (("install", "--no-audit", "--no-fund"), ("run", "generate"), ("start",)):
        done = npm(*step)
        assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.splitlines() == [
        *("fork 0: exited with 0, 40", "fork 1: exited with 0, 42", "uploaded 18 bytes")
    ]
    wrong = (folder / "main.ts").read_text()
    wrong = wrong.replace("count: 2", 'count: "2"').replace("data.size_bytes", "data.exit_code")
    (folder / "wrong.ts").write_text(wrong)
    errors = [line for line in npm("run", "check").stdout.splitlines() if ": error " in line]
    assert [line.partition("(")[0] for line in errors] == ["wrong.ts", "wrong.ts"], errors

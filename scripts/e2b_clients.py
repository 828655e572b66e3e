"""Installs E2B's clients for the tests and benchmarks, each apart, into Sandlot's cache folder.

Those without a version here are the newest at that time. Delete their folders to take newer ones.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from scripts.tools import ensure_tool, prefix_of

_PYTHON_CLIENTS = {
    "baseline": ["e2b==2.21.1"],
    # It tells a killed sandbox from a timeout only if its connection breaks.
    "middle": ["e2b==2.45.1"],
    "newest": ["e2b", "e2b-code-interpreter"],
}
_NODE_CLIENTS = {"javascript": "e2b", "cli": "@e2b/cli"}
_INSTALLED = "installed"


def python_of(client: str) -> Path:
    return _installed(client) / "bin" / "python"


def node_modules() -> Path:
    return _installed("javascript") / "node_modules"


def cli_script() -> Path:
    return _installed("cli") / "node_modules" / ".bin" / "e2b"


def _installed(client: str) -> Path:
    folder = prefix_of(f"e2b-{client}")
    if not (folder / _INSTALLED).exists():
        print(f"Installing E2B's {client} client into {folder}", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        if client in _PYTHON_CLIENTS:
            subprocess.run([sys.executable, "-m", "venv", folder], check=True)
            pip = [folder / "bin/pip", "install", "--quiet", "--disable-pip-version-check"]
            subprocess.run([*pip, *_PYTHON_CLIENTS[client]], check=True)
        else:
            path = f"{ensure_tool('node').parent}:{os.environ['PATH']}"
            npm = ["npm", "install", "--silent", "--no-audit", "--no-fund", "--prefix", folder]
            subprocess.run(
                [*npm, _NODE_CLIENTS[client]], check=True, env=os.environ | {"PATH": path}
            )
        (folder / _INSTALLED).touch()
    return folder


if __name__ == "__main__":
    for name in sys.argv[1:] or [*_PYTHON_CLIENTS, *_NODE_CLIENTS]:
        _installed(name)

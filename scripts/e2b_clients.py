"""Installs E2B's SDKs for the tests and benchmarks, each apart, into Sandlot's cache folder.

All but the baseline are the newest at that time. Delete their folders to take newer ones.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from scripts.tools import ensure_tool, prefix_of

_PYTHON_CLIENTS = {"baseline": ["e2b==2.21.1"], "newest": ["e2b", "e2b-code-interpreter"]}
_INSTALLED = "installed"


def python_of(client: str) -> Path:
    return _installed(client) / "bin" / "python"


def node_modules() -> Path:
    return _installed("javascript") / "node_modules"


def _installed(client: str) -> Path:
    folder = prefix_of(f"e2b-{client}")
    if not (folder / _INSTALLED).exists():
        print(f"Installing E2B's {client} SDK into {folder}", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        if client in _PYTHON_CLIENTS:
            subprocess.run([sys.executable, "-m", "venv", folder], check=True)
            pip = [folder / "bin/pip", "install", "--quiet", "--disable-pip-version-check"]
            subprocess.run([*pip, *_PYTHON_CLIENTS[client]], check=True)
        else:
            path = f"{ensure_tool('node').parent}:{os.environ['PATH']}"
            npm = ["npm", "install", "--silent", "--no-audit", "--no-fund", "--prefix", folder]
            subprocess.run([*npm, "e2b"], check=True, env=os.environ | {"PATH": path})
        (folder / _INSTALLED).touch()
    return folder


if __name__ == "__main__":
    for name in sys.argv[1:] or [*_PYTHON_CLIENTS, "javascript"]:
        _installed(name)

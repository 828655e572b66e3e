"""Runs an earlier commit's code from this repository's history, for upgrade tests and `bench`."""

import subprocess
import sysconfig
import tempfile
import tomllib
import venv
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

RELEASED = "2079db9"

_REPOSITORY = Path(__file__).resolve().parents[1]


class CommitMissing(Exception):
    pass


@contextmanager
def python_at(commit: str) -> Iterator[str]:
    """A Python that has that commit's packages and today's dependencies. Run it with `-P`."""
    source = _archive(commit)
    with tempfile.TemporaryDirectory(prefix="sandlot-commit-") as name:
        # The api and the scheduler run as other users.
        (folder := Path(name)).chmod(0o755)
        subprocess.run(["tar", "-x", "-C", folder], input=source, check=True)
        project = tomllib.loads((folder / "pyproject.toml").read_text())
        packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
        paths = [*((folder / each).parent for each in packages), sysconfig.get_path("purelib")]
        venv.create(folder / "venv", symlinks=True)
        (site,) = folder.glob("venv/lib/*/site-packages")
        (site / "commit.pth").write_text("\n".join(map(str, paths)))
        python = str(folder / "venv/bin/python")
        for package in (Path(each).name for each in packages):
            where = f"import {package}; print({package}.__file__)"
            assert subprocess.check_output([python, "-P", "-c", where], text=True).startswith(name)
        yield python


def _archive(commit: str) -> bytes:
    git = ["git", "-c", f"safe.directory={_REPOSITORY}", "-C", str(_REPOSITORY)]
    advice = "It needs git and a clone with full history; in a shallow one, `git fetch --unshallow`"
    try:
        return subprocess.run([*git, "archive", commit], capture_output=True, check=True).stdout
    except FileNotFoundError:
        why = "git is not installed"
    except subprocess.CalledProcessError as error:
        why = error.stderr.decode(errors="replace").strip()
    raise CommitMissing(f"cannot read the commit {commit} ({why}). {advice}")

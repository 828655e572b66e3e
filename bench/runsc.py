"""A baseline: gVisor running `true` in the base template's own files."""

import json
import subprocess
import uuid
from pathlib import Path


class Runsc:
    def __init__(self, folder: Path, root_disk: Path) -> None:
        self._folder = folder
        (folder / "rootfs").mkdir(parents=True)
        self._call("debugfs", "-R", "rdump / rootfs", str(root_disk))
        self._call("runsc", "spec")
        config = json.loads((folder / "config.json").read_text())
        config["process"]["args"] = ["/bin/true"]
        (folder / "config.json").write_text(json.dumps(config))

    def run_true(self) -> None:
        options = ("--network=none", "--ignore-cgroups", f"--root={self._folder / 'state'}")
        self._call("runsc", *options, "run", uuid.uuid4().hex)

    def _call(self, *argv: str) -> None:
        subprocess.run(
            argv, cwd=self._folder, check=True, capture_output=True, stdin=subprocess.DEVNULL
        )

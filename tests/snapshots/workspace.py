"""A sandbox whose state is in all the places that a snapshot could miss."""

import shutil

from tests.api_fixtures import WAIT
from tests.support import files_under

# The count is in its memory alone. The journal stays open, and is never synced.
_COUNTER = """
mkfifo ask tell
( count=0; exec 3> journal
  while read -r step < ask; do
    if [ "$step" = 1 ]; then count=$((count + 1)); echo $count >&3; fi
    echo $count > tell
  done ) > /dev/null 2>&1 &
"""


class Workspace:
    def __init__(self, api, sandbox_id=None, count=0, **body):
        self.api, self.count = api, count
        self.id = sandbox_id or api.create(**body)
        if sandbox_id is None:
            api.output(self.id, _COUNTER)

    def advance(self):
        """Checks that all so far is there, and adds to it."""
        self.count += 1
        seen = self.api.output(self.id, "echo 1 > ask; cat tell journal", timeout_s=60).split()
        assert seen == [str(number) for number in (self.count, *range(1, self.count + 1))]

    def do(self, verb, **body):
        return self.api.do(verb, self.id, **body)["result"]

    def attempt(self, verb, **body):
        """The operation, however it ends."""
        answer = self.api.post(f"/v1/sandboxes/{self.id}/{verb}", params=WAIT, json=body)
        assert answer.status_code == 200, answer.text
        return answer.json()

    def copy(self, sandbox_id):
        return Workspace(self.api, sandbox_id, self.count)

    @property
    def state(self):
        return self.api.info(self.id)["state"]


def stored_files(stack):
    """Sizes by path."""
    return files_under(stack.data_dir / "snapshots/tenants")


def cached_layers(stack):
    return list(stack.data_dir.glob("worker/volume/shelf/ly*"))


def empty_layer_cache(stack, pattern="*"):
    """The next restore is as on a worker that has never seen the sandbox or its base."""
    for folder in stack.data_dir.glob(f"worker/volume/shelf/{pattern}"):
        shutil.rmtree(folder, ignore_errors=True)

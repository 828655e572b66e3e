"""An S3 server that seems to be far away, and a guest with changes to put in it."""

import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from bench.stack import Stack
from sandlot import Sandbox
from tests.chaos.bucket_proxy import BucketProxy
from tests.s3_fixtures import S3Server

DELAY_S = 0.02
# Random bytes are slow under emulation, so a block of them is repeated. It is longer than a chunk,
# and no multiple of a page, so chunks neither compress nor equal each other.
_CHANGE = """
head -c 4194305 /dev/urandom > /dev/shm/block
for _ in $(seq {blocks}); do cat /dev/shm/block; done > /dev/shm/changed
"""


@contextmanager
def distant_bucket() -> Iterator[dict[str, str]]:
    """Yields the variables that point a stack at it."""
    proxy = BucketProxy()
    proxy.delay_s = DELAY_S
    # A short path, since the server keeps its sockets there.
    with (
        tempfile.TemporaryDirectory(prefix="sandlot-s3-", dir="/var/tmp") as folder,
        closing(S3Server(Path(folder))) as server,
    ):
        server.start()
        with proxy.serving(server.endpoint) as endpoint:
            endpoints = dict.fromkeys(("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"), endpoint)
            yield server.new_bucket() | endpoints


def roomy_sandbox(stack: Stack) -> Sandbox:
    """It has room for a change of 1 GiB, and no timer stores any of that."""
    timers = {"idle_timeout_s": None, "checkpoint_every_s": None}
    return Sandbox.create(client=stack.client, memory_mib=4096, **timers)


def change_memory(box: Sandbox, size_mib: int) -> None:
    box.run(_CHANGE.format(blocks=size_mib // 4), check=True, timeout_s=900)

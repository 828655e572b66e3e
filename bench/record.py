"""A command's round trip with a record, beside the same without one."""

import time

from bench.samples import Samples, alternating
from bench.stack import Stack
from sandlot import Sandbox

# A worker sends its reports a little later. Commands run in blocks with a rest between them, so
# that this work slows only the side that caused it.
_BLOCK = 40
_REST_S = 0.5


def measure(samples: Samples, stack: Stack, rounds: int) -> None:
    with (
        Sandbox.create(client=stack.client, record=True) as recorded,
        Sandbox.create(client=stack.client, record=False) as plain,
    ):
        stack.wait_for_pool()
        boxes = {"command, recorded": recorded, "command, not recorded": plain}
        blocks = max(rounds // 3, 1)
        for name in alternating(boxes, blocks):
            for _ in range(_BLOCK):
                with samples.timing(name) as lap:
                    boxes[name].run(["echo", "hello"], check=True)
                    lap()
            time.sleep(_REST_S)
        assert [each.stdout for each in recorded.logs()] == ["hello\n"] * blocks * _BLOCK
    samples.compare(*boxes, at_most=1.1)

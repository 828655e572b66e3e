"""The headline: a create from a tenant's template until its first command returns, beside `base`.

The template has a pool and a running server, the create has variables and an allowlist, and the
stack has two schedulers. The create from `base` has default options, on the same stack.
"""

from bench.samples import Samples, alternating
from bench.stack import Stack
from sandlot import Sandbox

TEMPLATE = "template"
BASE = "base"

_POOL_SIZE = 4
_DOCKERFILE = """
FROM base
ENV APP_MODE=production
WORKDIR /app
RUN echo hello > index.html
"""
_CREATES = {
    BASE: {},
    TEMPLATE: {
        "template": "app",
        "env": {"TASK_ID": "1234", "SERVICE_TOKEN": "x" * 40},
        "network": {"allow": ["allowed.test", "*.wild.test"]},
    },
}
# Enough for each scheduler to have opened its connections and prepared its statements.
_UNTIMED_ROUNDS = 3


def measure(samples: Samples, stack: Stack, rounds: int) -> None:
    with stack.second_scheduler():
        stack.client.templates.build(
            "app",
            dockerfile=_DOCKERFILE,
            start="python3 -m http.server 8000",
            ready="curl -f localhost:8000",
            pool_size=_POOL_SIZE,
        )
        for name in alternating(_CREATES, _UNTIMED_ROUNDS):
            _time_create(Samples(), stack, name)
        for name in alternating(_CREATES, rounds):
            _time_create(samples, stack, name)
    samples.compare(f"{TEMPLATE}: create", f"{BASE}: create")
    samples.compare(f"{TEMPLATE}: create + true", f"{BASE}: create + true", at_most=1.5)


def _time_create(samples: Samples, stack: Stack, name: str) -> None:
    stack.wait_for_pool(template_clones=_POOL_SIZE)
    with (
        samples.timing(f"{name}: create", f"{name}: create + true") as lap,
        Sandbox.create(client=stack.client, **_CREATES[name]) as box,
    ):
        assert box.source == "warm_pool", box.source
        lap()
        box.run(["true"], check=True)
        lap()

"""What the design costs by itself: its hops and commits, with no logic and no VM."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import tenacity

from bench.servers import Servers

Pass = Callable[[str], None]

_WARM_UPS = 30


@contextmanager
def skeleton(folder: Path) -> Iterator[Pass]:
    """Yields a function that sends a `create`, a `pause` or a `command` all the way."""
    with ExitStack() as cleanup:
        servers = Servers(folder, cleanup)
        for role in ("scheduler", "worker", "api"):
            program = Path(__file__).with_name("services.py")
            servers.add_python(role, str(program), role, str(folder / "link"))
            servers.start(role, cleanup)
        http = cleanup.enter_context(httpx.Client(base_url=servers.url, trust_env=False))

        def send(kind: str) -> None:
            http.post(f"/{kind}").raise_for_status()

        patiently = tenacity.Retrying(
            wait=tenacity.wait_fixed(0.2), stop=tenacity.stop_after_delay(60)
        )
        for _ in range(_WARM_UPS):
            patiently(send, "create")
            patiently(send, "command")
        yield send

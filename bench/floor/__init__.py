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
        # As the SDK does, it goes without httpx's client.
        transport = cleanup.enter_context(httpx.HTTPTransport())

        def send(kind: str) -> None:
            url, limits = f"{servers.url}/{kind}", {"timeout": httpx.Timeout(5).as_dict()}
            answer = transport.handle_request(httpx.Request("POST", url, extensions=limits))
            answer.read()
            assert answer.is_success, answer

        patiently = tenacity.Retrying(
            wait=tenacity.wait_fixed(0.2), stop=tenacity.stop_after_delay(60)
        )
        for _ in range(_WARM_UPS):
            patiently(send, "create")
            patiently(send, "command")
        yield send

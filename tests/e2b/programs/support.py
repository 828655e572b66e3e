"""For programs that run under one of E2B's Python SDKs, and not under pytest."""

import inspect
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from importlib.metadata import version

IS_BASELINE = version("e2b") == "2.21.1"


async def got(result):
    """Lets one program drive the sync and the async SDK."""
    return await result if inspect.isawaitable(result) else result


@contextmanager
def raises(kind, mentions=""):
    try:
        yield
    except kind as error:
        assert mentions in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__}")


def fetch(url, data=None, **headers):
    """To loopback, as a browser does for any name under `localhost`."""
    _, _, host, path = f"{url}/".split("/", 3) if url.count("/") == 2 else url.split("/", 3)
    headers = {"Host": host, **{name.replace("_", "-"): value for name, value in headers.items()}}
    request = urllib.request.Request(f"http://127.0.0.1:{host.split(':')[1]}/{path}", data, headers)
    try:
        with urllib.request.urlopen(request, timeout=100) as answer:
            return answer.status, answer.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()


async def until(condition):
    for _ in range(600):
        if result := await got(condition()):
            return result
        time.sleep(0.1)
    raise AssertionError("it never came about")

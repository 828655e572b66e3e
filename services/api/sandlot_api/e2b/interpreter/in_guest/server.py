"""Serves E2B's code interpreter from IPython kernels. It runs in the guest, on Debian's Python."""

import asyncio
import base64
import json
import os
import sys
import uuid
from contextlib import suppress
from typing import Any

from aiohttp import web
from kernels import Context

HOME = os.path.expanduser("~")
_DEFAULT = "default"
_KEEP_ALIVE_S = 5
_WARM_UP = """
import gc
gc.disable()  # Collections would slow these imports, and find almost nothing.
import io, matplotlib.pyplot, numpy, pandas
pandas.DataFrame({"a": [1]}).plot().figure.savefig(io.BytesIO())
matplotlib.pyplot.close("all")
gc.enable()
del gc, io, matplotlib, numpy, pandas
"""

routes = web.RouteTableDef()
contexts: dict[str, Context] = {}


@routes.post("/execute")
async def execute(request: web.Request) -> web.StreamResponse:
    body = await _body(request)
    if not isinstance(body.get("code"), str):
        raise web.HTTPBadRequest(text="code must be a string")
    if body.get("context_id") and body.get("language"):
        raise web.HTTPBadRequest(text="give a context or a language, not both")
    if not body.get("context_id") and _DEFAULT not in contexts:
        contexts[_DEFAULT] = Context(_DEFAULT, HOME)
    context = _context(body.get("context_id") or _DEFAULT)
    variables = {
        "sandbox": json.loads(base64.b64decode(request.headers.get("X-Sandbox-Variables", "e30="))),
        "cell": body.get("env_vars") or {},
    }
    response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
    await response.prepare(request)

    async def send(line: dict[str, Any]) -> None:
        with suppress(ConnectionError):
            await response.write(json.dumps(line).encode() + b"\n")

    def is_abandoned() -> bool:
        return request.transport is None or request.transport.is_closing()

    # A task of its own, which goes on to interrupt the code if aiohttp cancels this handler.
    running = asyncio.create_task(context.execute(body["code"], variables, send, is_abandoned))
    while not (await asyncio.wait([running], timeout=_KEEP_ALIVE_S))[0]:
        await send({"type": "keepalive"})
    running.result()
    await send({"type": "end_of_execution"})
    return response


@routes.post("/contexts")
async def create_context(request: web.Request) -> web.Response:
    cwd = (await _body(request)).get("cwd") or HOME
    try:
        os.makedirs(cwd, exist_ok=True)
    except (OSError, TypeError, ValueError) as error:
        raise web.HTTPBadRequest(text=f"cwd: {error}") from None
    context = Context(str(uuid.uuid4()), cwd)
    contexts[context.id] = context
    await asyncio.shield(context.restart())
    return web.json_response(_described(context))


@routes.get("/contexts")
async def list_contexts(_: web.Request) -> web.Response:
    return web.json_response([_described(each) for each in contexts.values()])


@routes.post("/contexts/{id}/restart")
async def restart_context(request: web.Request) -> web.Response:
    await asyncio.shield(_context(request.match_info["id"]).restart())
    return web.Response(status=204)


@routes.delete("/contexts/{id}")
async def remove_context(request: web.Request) -> web.Response:
    await asyncio.shield(contexts.pop(_context(request.match_info["id"]).id).stop())
    return web.Response(status=204)


async def _body(request: web.Request) -> dict[str, Any]:
    try:
        body = dict(await request.json())
    except (ValueError, TypeError):
        raise web.HTTPBadRequest(text="the body must be a JSON object") from None
    if (language := body.get("language") or "python") != "python":
        raise web.HTTPNotImplemented(text=f"Sandlot does not support the language {language}")
    return body


def _context(context_id: str) -> Context:
    if context_id not in contexts:
        raise web.HTTPNotFound(text=f"there is no context {context_id}")
    return contexts[context_id]


def _described(context: Context) -> dict[str, str]:
    return {"id": context.id, "language": "python", "cwd": context.cwd}


async def main(port: int) -> None:
    """Listens only once the default kernel is warm, so that the template is saved that way."""

    async def fail_on_error(line: dict[str, Any]) -> None:
        if line["type"] == "error":
            sys.exit(line["traceback"] or line["value"])

    contexts[_DEFAULT] = Context(_DEFAULT, HOME)
    await contexts[_DEFAULT].execute(_WARM_UP, {}, fail_on_error, lambda: False, counts=False)
    app = web.Application(client_max_size=64 * 1024**2)
    app.add_routes(routes)
    runner = web.AppRunner(app, access_log=None, max_field_size=256 * 1024)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    await asyncio.Event().wait()


asyncio.run(main(int(sys.argv[1])))

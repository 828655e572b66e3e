"""The template `code-interpreter-v1`. Each tenant's is built when it is first asked for."""

import base64
import stat
from functools import partial
from importlib.resources import files

import msgspec

from sandlot_api import inside, operations, templating
from sandlot_api.caller import Backend, Caller
from sandlot_api.e2b import contexts, views
from sandlot_api.e2b.errors import E2bError
from sandlot_shared import calls, wire
from sandlot_shared.store import sandboxes, templates, variables

TEMPLATE = "code-interpreter-v1"
PORT = 49999

_FOLDER = "/opt/interpreter"
_FILES = ("server.py", "kernels.py", "launcher.py", "startup.py")
_BUILD = wire.BuildTemplate(
    dockerfile=f"FROM base-science\nCOPY . {_FOLDER}",
    upload="context",
    start=f"exec python3 {_FOLDER}/server.py {PORT}",
    ready=f"ss -Htln sport = :{PORT} | grep -q .",
    ready_timeout_s=900,
    memory_mib=1024,
)
# Within the minute for which a client waits.
_PATIENCE_S = 45


async def ensure_if_meant(caller: Caller, reference: str) -> None:
    store, tenant_id = caller.store, caller.tenant_id
    if reference != TEMPLATE or await templates.describe(store, tenant_id, name=TEMPLATE):
        return
    last = next(iter(await sandboxes.builders(store, tenant_id, TEMPLATE, limit=1)), None)
    under_way = [each.id for each in last.operations if each.kind == "snapshot"] if last else []
    if not under_way and await templates.describe(store, tenant_id, name=TEMPLATE):
        return  # It has ended this very moment.
    if not under_way:
        # Callers who come together find the same last builder, and so share one build.
        claim = caller.claim(f"{TEMPLATE} after {last.id if last else 'none'}")
        plan = partial(templating.plan_build, caller, TEMPLATE, _BUILD)
        begun = await operations.submit_once(caller, plan, None, claim)
        contexts.send_later(caller, begun.sandbox_id, _context())
        under_way = [begun.id]
    build = await operations.get(caller, under_way[0], _PATIENCE_S)
    if build.error:
        raise E2bError(500, f"{TEMPLATE} could not be built: {build.error.message}")
    if build.finished_at is None:
        how = f"`sandlot events --follow {build.sandbox_id}` shows how far it is"
        message = f"{TEMPLATE} is being built for its first use; try again in a few minutes ({how})"
        raise E2bError(503, message, retry_after_s=20)


async def variables_header(backend: Backend, sandbox_id: str) -> tuple[bytes, bytes]:
    """The server was started by the build, so it knows nothing of the sandbox that it is in."""
    sandbox = await sandboxes.load(backend.store, sandbox_id)
    env = await variables.load_env(backend.store, backend.encryption_key, sandbox_id)
    encoded = base64.b64encode(msgspec.json.encode(env | views.variables(sandbox)))
    return b"x-sandbox-variables", encoded


async def _context() -> inside.Answers:
    for name in _FILES:
        content = files(__name__).joinpath("in_guest", name).read_bytes()
        yield calls.Entry(name.encode(), stat.S_IFREG | 0o644, len(content), 0)
        yield calls.Chunk(content)
    yield calls.Done()

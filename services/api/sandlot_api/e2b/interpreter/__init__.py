"""The template `code-interpreter-v1`. Each tenant's is built when it is first asked for."""

import base64
import stat
from functools import partial
from importlib.resources import files

import msgspec

from sandlot_api import sandbox_client
from sandlot_api.e2b import contexts, views
from sandlot_api.e2b.errors import E2bError
from sandlot_api.http.caller import Backend, Caller
from sandlot_api.usecases import operations, template_requests
from sandlot_shared.domain.egress.ceiling import INTERPRETER_PORT
from sandlot_shared.protocol import calls, wire
from sandlot_shared.store.projections import sandboxes
from sandlot_shared.store.projections.templates import TEMPLATES
from sandlot_shared.store.state import variables

TEMPLATE = "code-interpreter-v1"
PORT = INTERPRETER_PORT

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
# Shorter than the minute for which E2B's clients wait.
_BUILD_WAIT_S = 45


async def ensure_template(caller: Caller, reference: str) -> None:
    """If the reference is the interpreter's template, builds it unless the tenant has it."""
    if reference != TEMPLATE:
        return
    template = await TEMPLATES.load(caller.store, template_requests.id_of(caller, TEMPLATE))
    if template and template.versions:
        return
    under_way = [each.id for each in template.operations] if template else []
    if not under_way:
        # Concurrent callers read the same version of the stream, and so share one build.
        claim = caller.claim(f"{TEMPLATE} at {template.version if template else 0}")
        plan = partial(template_requests.build, caller, TEMPLATE, _BUILD)
        begun = await operations.submit_once(caller, plan, None, claim)
        contexts.send_later(caller, begun.id, _context())
        under_way = [begun.id]
    build = await operations.get(caller, under_way[0], _BUILD_WAIT_S)
    if build.error:
        raise E2bError(500, f"{TEMPLATE} could not be built: {build.error.message}")
    if build.finished_at is None:
        how = f"`sandlot events --follow --operation {build.id}` shows how far it is"
        message = f"{TEMPLATE} is being built for its first use; try again in a few minutes ({how})"
        raise E2bError(503, message, retry_after_s=20)


async def variables_header(backend: Backend, sandbox_id: str) -> tuple[bytes, bytes]:
    """The sandbox's variables, which the interpreter lacks because the build started it."""
    sandbox = await sandboxes.load(backend.store, sandbox_id)
    env = await variables.load_env(backend.store, backend.encryption_key, sandbox_id)
    encoded = base64.b64encode(msgspec.json.encode(env | views.variables(sandbox)))
    return b"x-sandbox-variables", encoded


async def _context() -> sandbox_client.Answers:
    for name in _FILES:
        content = files(__name__).joinpath("in_guest", name).read_bytes()
        yield calls.Entry(name.encode(), stat.S_IFREG | 0o644, len(content), 0)
        yield calls.Chunk(content)
    yield calls.Done()

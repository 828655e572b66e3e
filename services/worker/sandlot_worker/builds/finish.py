"""The end of every build: writes the defaults, runs `start`, and waits until it is ready."""

import asyncio
import posixpath
import stat
import time
from contextlib import suppress
from signal import SIGKILL

import msgspec
from msgspec.structs import replace

from sandlot_guest.protocol import DEFAULTS_FILE, DEFAULTS_FORMAT, pack_defaults
from sandlot_shared.domain.errors import Cause, Failed, RequestError
from sandlot_shared.protocol import calls
from sandlot_shared.runtime.ids import Kind, new_id
from sandlot_worker.builds.defaults import Defaults
from sandlot_worker.builds.entrypoint import ENTRYPOINT_FILE, Entrypoint
from sandlot_worker.builds.guest import Guest, follow
from sandlot_worker.builds.job import BuildJob

_MIN_PROBE_DELAY_S, _MAX_PROBE_DELAY_S = 0.5, 5
# The `ready` probe competes with `start` for the CPU. Resting nine times as long as a probe took
# keeps it to about a tenth.
_DELAY_PER_PROBE_TIME = 9


async def finish(job: BuildJob, defaults: Defaults) -> None:
    """Without `ready`, the entrypoint is left to each create, which gives it its variables."""
    recipe = job.recipe
    entrypoint = Entrypoint.of(defaults) if recipe.entrypoint and not recipe.start else Entrypoint()
    await _set_defaults(job.guest, defaults, recipe.start, entrypoint)
    if recipe.start or recipe.ready:
        job.begin("starting")
        command_id, command = new_id(Kind.COMMAND, job.services.region), None
        if recipe.start:
            command = calls.StartCommand(command_id, "", shell=recipe.start)
        elif entrypoint.argv:
            command = entrypoint.command(command_id, {})
        await _start(job, command, recipe.ready, recipe.ready_timeout_s)


async def read_parent_defaults(guest: Guest) -> Defaults:
    """Reads the defaults of the parent template, whose disk this VM booted.

    Also kills the parent's start command, which the boot has started.
    """
    with suppress(RequestError):
        await guest.call(calls.SignalCommand("template", int(SIGKILL)))
    content = (await guest.read(DEFAULTS_FILE)).removeprefix(DEFAULTS_FORMAT)
    user, workdir, _, *variables = [*content.decode(errors="replace").split("\0"), "", ""]
    pairs = (each.partition("=") for each in variables if each)
    return Defaults(user, workdir, {name: value for name, _, value in pairs})


async def _set_defaults(
    guest: Guest, defaults: Defaults, start: str | None, entrypoint: Entrypoint
) -> None:
    """Writes the files that the agent and later workers read, and makes the image's folders."""
    variables = [f"{name}={value}" for name, value in defaults.env.items()]
    fields = [defaults.user, defaults.workdir, start or "", *variables]
    content = pack_defaults([field.replace("\0", "").encode() for field in fields])
    files = {DEFAULTS_FILE: content, ENTRYPOINT_FILE: msgspec.json.encode(entrypoint)}
    pieces: list[bytes | calls.Entry] = []
    for path, data in files.items():
        pieces += (calls.Entry(path[1:], stat.S_IFREG | 0o644, len(data), time.time()), data)
    await guest.write_tree(iter(pieces))
    if defaults.workdir:
        await guest.make_folder(defaults.workdir, defaults.user or "root")
    for volume in defaults.volumes:
        await guest.make_folder(posixpath.normpath(f"/{volume.lstrip('/')}"), "root")
    # Make one call as the default user, so that an unknown user fails the build and not every
    # later command.
    await guest.call(calls.StatFile(b"/"))


async def _start(
    job: BuildJob, start: calls.StartCommand | None, ready: str | None, timeout_s: float
) -> None:
    """Runs the start command, and returns once `ready` succeeds. `start` keeps running."""
    assert job.machine is not None
    guest, starting = job.guest, None
    what = "the start command" if job.recipe.start else "the image's entrypoint"
    if start:
        await anext(answers := job.machine.agent.call(replace(start, attach=True)))
        starting = asyncio.create_task(follow(answers, job.log))
    try:
        async with asyncio.timeout(timeout_s):
            deadline, delay_s = time.monotonic() + timeout_s, _MIN_PROBE_DELAY_S
            while True:
                await asyncio.sleep(delay_s)
                began_at = time.monotonic()
                is_ready = not ready or (await guest.run(None, shell=ready)).exit_code == 0
                if starting and starting.done() and (code := starting.result().exit_code):
                    raise Failed(Cause.BUILD_FAILED, f"{what} exited with {code}")
                if is_ready:
                    return
                now = time.monotonic()
                delay_s = next_probe_delay(probe_s=now - began_at, left_s=deadline - now)
    except TimeoutError:
        raise Failed(Cause.BUILD_FAILED, f"it was not ready within {timeout_s:g} s") from None
    finally:
        if starting:
            starting.cancel()
            await asyncio.gather(starting, return_exceptions=True)


def next_probe_delay(probe_s: float, left_s: float) -> float:
    """The time until the next probe. It shrinks near the deadline, so a late success is seen."""
    return max(
        _MIN_PROBE_DELAY_S, min(_DELAY_PER_PROBE_TIME * probe_s, _MAX_PROBE_DELAY_S, left_s / 2)
    )

"""Brings a Compose project up in a VM of the `docker` template, which is then saved as it runs.

Compose reads the project in the guest. The worker learns only the names of the images, which it
fetches as it does for a Dockerfile, so no password enters the guest.
"""

import json
import secrets
import shlex
from contextlib import aclosing
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from sandlot_shared.domain.errors import Cause, Failed
from sandlot_shared.domain.images import parse_image
from sandlot_shared.domain.registry_logins import images_in, only_registry
from sandlot_shared.protocol import calls
from sandlot_worker.builds import dockerfile_text, from_image
from sandlot_worker.builds.builder_vm import ENGINE, has_end_marker
from sandlot_worker.builds.buildkit_output import BuildkitOutput, StepFailure
from sandlot_worker.builds.defaults import Defaults
from sandlot_worker.builds.image_relay import MAX_IMAGES, python_command, run_with_images
from sandlot_worker.builds.job import BuildJob
from sandlot_worker.microvm.guest_image.contents import BOOT_SCRIPT

PROJECT = "/home/user/project"

# These two are as in `in_guest/compose.py`.
_COMPOSE = "/usr/libexec/docker/cli-plugins/docker-compose"
_MODEL = "/etc/sandlot/compose/compose.json"
_DOCKER_BOOT_SCRIPT = f"{BOOT_SCRIPT}-docker"
_MAX_RESULT_BYTES = 256 * 1024
_MAX_DOCKERFILES = 64
# Compose leaves the script's cgroup, so it goes on if the boot stops waiting.
_BOOT = """#!/bin/sh
set -e
{start_docker}
{{ echo 0 >/sys/fs/cgroup/daemons/cgroup.procs; exec env -i PATH=/usr/bin HOME=/root {start}
}} >>/var/log/compose.log 2>&1 &
wait $!
"""


class _Needs(Struct):
    folder: str
    images: Annotated[dict[str, str], Meta(max_length=MAX_IMAGES)]
    """Each image to fetch, and the name under which Docker is to have it."""
    has_builds: bool
    dockerfiles: Annotated[list[str], Meta(max_length=_MAX_DOCKERFILES)]


class _Image(Struct, rename="pascal"):
    id: str = ""
    architecture: str = ""


async def build(job: BuildJob, context: Path | None) -> Defaults:
    assert context is not None
    try:
        return await _ComposeBuild(job).run(context)
    except msgspec.DecodeError as error:
        raise Failed(Cause.BUILD_FAILED, f"the project passes a limit: {error}") from None


class _ComposeBuild:
    def __init__(self, job: BuildJob) -> None:
        self._job = job
        self._arguments = job.arguments()
        self._output = BuildkitOutput(job.log, self._arguments, ())
        # The texts of the services' Dockerfiles, by the paths of the copies that Compose reads.
        self._dockerfiles: dict[str, str] = {}

    async def run(self, context: Path) -> Defaults:
        job, file = self._job, self._job.recipe.compose
        assert file is not None
        if not has_end_marker(context):
            raise Failed(Cause.BUILD_FAILED, "the context is not a tar archive, or is cut short")
        host = job.services.host
        await job.use(await host.start_built_in("docker", job.order.size, job.log.write_line))
        job.step = "unpacking the context"
        unpack = f"mkdir {PROJECT}; tar --extract --same-permissions --warning=none -C {PROJECT}"
        await job.guest.feed(unpack, context, user="user")

        job.begin("reading the Compose file")
        needs = msgspec.json.decode(await self._drive("resolve", PROJECT, file), type=_Needs)
        await self._read_dockerfiles(needs.dockerfiles)
        self._choose_registry([*needs.images])
        for name, tag in needs.images.items():
            await self._provide(name, tag)
        if needs.has_builds:
            await self._build_images(needs.folder)

        job.begin("starting the services")
        running = await self._drive("up", needs.folder, str(job.recipe.ready_timeout_s))
        job.step = "saving the project"
        await self._start_at_boot(running.split())
        # A sandbox of another size boots from the disk alone. Firecracker's disk cannot discard.
        await job.guest.shell("sync; fstrim / || :")
        job.step = ""
        return Defaults(workdir=needs.folder)

    async def _drive(self, *arguments: str) -> str:
        """Runs `in_guest/compose.py`, and returns its result."""
        assert self._job.machine is not None
        call = calls.StartCommand(
            f"build-{secrets.token_hex(8)}",
            "",
            argv=[*python_command("compose.py"), *arguments],
            user="root",
            env=self._arguments,
            attach=True,
        )
        printed = b""
        async with aclosing(self._job.machine.agent.call(call)) as answers:
            while not isinstance(answer := await anext(answers), calls.Exit):
                if isinstance(answer, calls.Output) and answer.stream == "stderr":
                    self._output.write(answer.data)
                elif isinstance(answer, calls.Output):
                    printed = (printed + answer.data)[:_MAX_RESULT_BYTES]
        result = printed.decode(errors="replace").replace("\0", "").strip()
        if answer.exit_code != 0:
            why = self._output.masked(result)[:1000] or f"it ended with {answer.exit_code}"
            raise Failed(Cause.BUILD_FAILED, why)
        return result

    async def _read_dockerfiles(self, paths: list[str]) -> None:
        for path in paths:
            text = (await self._job.guest.read(path.encode())).decode(errors="surrogateescape")
            self._dockerfiles[path] = dockerfile_text.prepared(text)

    def _choose_registry(self, images: list[str]) -> None:
        job = self._job
        if job.recipe.registry_user and not job.recipe.registry:
            for text in self._dockerfiles.values():
                images += images_in(text, self._arguments)
            if not (registry := only_registry(images)):
                raise Failed(Cause.BUILD_FAILED, "registry: name the one that the login is for")
            job.recipe = replace(job.recipe, registry=registry)

    async def _provide(self, name: str, tag: str | None = None) -> str:
        """Puts an image into dockerd, unless a service has brought it. Returns its id."""
        job, step = self._job, self._job.step
        job.step = f"the image {name}"
        if not (image := await self._inspect(tag or name)).id:
            try:
                registry = parse_image(name).registry
            except ValueError as error:
                raise Failed(Cause.BUILD_FAILED, str(error)) from None
            archive = await from_image.archive_of(job, name if registry else f"docker.io/{name}")
            image = await self._inspect(await self._load(archive))
            if image.architecture != (ours := job.services.host.image.architecture.debian_name):
                raise Failed(Cause.BUILD_FAILED, f"it is for {image.architecture[:20]}, not {ours}")
            if "@" not in (tag := tag or name):
                script = f'{ENGINE} -X POST -G --data-urlencode "repo=$2" "docker/images/$1/tag"'
                await job.guest.shell(script, image.id, tag)
        job.step = step
        return image.id

    async def _inspect(self, name: str) -> _Image:
        """An image that dockerd lacks has no id."""
        script = f'{ENGINE} --no-fail-with-body "docker/images/$1/json"'
        answer = await self._job.guest.shell(script, quote(name, safe="/:@"))
        return msgspec.json.decode(answer, type=_Image)

    async def _load(self, archive: Path) -> str:
        script = (
            f"{ENGINE} -H Content-Type:application/x-tar -X POST -T - docker/images/load?quiet=1"
        )
        answer = (await self._job.guest.feed(script, archive)).decode(errors="replace")
        _, found, rest = answer.partition("Loaded image ID: ")
        if "no space left on device" in answer:
            raise Failed(Cause.BUILD_FAILED, "it is larger than the disk; give a larger disk_mib")
        if not found:
            raise Failed(Cause.BUILD_FAILED, f"Docker refuses it: {json.dumps(answer[-500:])}")
        return rest.partition("\\n")[0]

    async def _build_images(self, folder: str) -> None:
        job = self._job
        job.begin("building the services' images")
        self._use_newest_syntax()
        failure = await self._run_buildkit(folder)
        if failure and self._use_newest_syntax(failure.why):
            failure = await self._run_buildkit(folder)
        if failure:
            job.step = failure.step or job.step
            job.log.set_tail(failure.output)
            raise Failed(Cause.BUILD_FAILED, failure.why)

    def _use_newest_syntax(self, error: str = "") -> bool:
        """Gives it to the Dockerfiles that need it. Returns whether there were any."""
        newer = {
            path: f"# syntax={dockerfile_text.NEWEST_SYNTAX}\n{text}"
            for path, text in self._dockerfiles.items()
            if dockerfile_text.needs_newest_syntax(text, error)
        }
        self._dockerfiles |= newer
        return bool(newer)

    async def _run_buildkit(self, folder: str) -> StepFailure | None:
        job = self._job
        await job.guest.write_files(
            {
                path: text.encode(errors="surrogateescape")
                for path, text in self._dockerfiles.items()
            }
        )
        argv = [
            _COMPOSE,
            "--progress=plain",
            "--file",
            _MODEL,
            "--project-directory",
            folder,
            "build",
        ]
        env = self._arguments | {"BUILDX_GIT_INFO": "0"}
        end = await run_with_images(job, argv, self._provide, self._output.write, env)
        # An error of Compose's own, such as a missing context, is its last line.
        last_line = job.log.tail.strip().rpartition("\n")[2]
        return None if end.exit_code == 0 else self._output.failure(last_line)

    async def _start_at_boot(self, services: list[str]) -> None:
        """A service that has finished is left out, because what it did is on the disk."""
        if not services:
            return
        options = ("--wait", "--no-deps", "--no-recreate", "--no-build", "--pull=never")
        start = shlex.join([_COMPOSE, "--file", _MODEL, "up", *options, "--", *services])
        script = _BOOT.format(start_docker=_DOCKER_BOOT_SCRIPT, start=start)
        install = (
            f"mv {BOOT_SCRIPT} {_DOCKER_BOOT_SCRIPT}; cat >{BOOT_SCRIPT}; chmod +x {BOOT_SCRIPT}"
        )
        await self._job.guest.shell(install, stdin=script.encode())

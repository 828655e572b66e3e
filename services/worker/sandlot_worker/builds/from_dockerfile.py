"""Builds a Dockerfile with BuildKit in one VM, and boots the result in another.

The template's disk is a reflink of the disk of its last stage's image, with the new layers written
into it. So neither VM ever copies that image.
"""

import hashlib
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from sandlot_shared.domain.errors import Cause, Failed
from sandlot_shared.domain.images import parse_image
from sandlot_shared.domain.recipes import SECRET_PREFIX
from sandlot_shared.protocol.wire import NEEDS_CONTEXT
from sandlot_shared.runtime.files import reflink
from sandlot_worker.builds import dockerfile_text, from_built_in, from_image, stub_images
from sandlot_worker.builds.builder_vm import CONTEXT, FILES, BuilderVm, has_end_marker
from sandlot_worker.builds.buildkit_output import BuildkitOutput, StepFailure
from sandlot_worker.builds.defaults import Defaults, ImageConfig
from sandlot_worker.builds.dockerfile_text import NEWEST_SYNTAX
from sandlot_worker.builds.image_relay import run_with_images
from sandlot_worker.builds.job import BuildJob, FirstDisk
from sandlot_worker.builds.plan import USUAL_PATH
from sandlot_worker.microvm.host.blocking import in_thread

# Called directly, because the `docker` command would first start it once more to ask its version.
_BUILDX = "/usr/libexec/docker/cli-plugins/docker-buildx"
_CONFIGS = "/var/lib/docker/image/overlay2/imagedb/content/sha256"
_EMPTY_LAYER = f"sha256:{hashlib.sha256(bytes(1024)).hexdigest()}"
# The steps on a built-in template get these, as its sandboxes' commands do.
_BUILT_IN_ENV = {"PATH": f"/home/user/.local/bin:{USUAL_PATH}", "LANG": "C.UTF-8"}


class _Source(NamedTuple):
    """An image or a built-in template that BuildKit has asked for."""

    disk: FirstDisk
    stub: stub_images.Stub


class _Settings(Struct):
    config: dict[str, Any] | None = None


class _HistoryEntry(Struct):
    created_by: str = ""
    empty_layer: bool = False


class _Rootfs(Struct):
    diff_ids: list[str] | None = None


class _Built(ImageConfig, kw_only=True):
    rootfs: _Rootfs
    history: list[_HistoryEntry] | None = None

    @property
    def layers(self) -> list[str]:
        return self.rootfs.diff_ids or []

    def new_workdirs(self) -> list[str]:
        steps = [each.created_by for each in self.history or () if not each.empty_layer]
        return [
            step.removeprefix("WORKDIR ")
            for step, layer in zip(steps, self.layers, strict=False)
            if step.startswith("WORKDIR /") and layer != _EMPTY_LAYER
        ]


async def build(job: BuildJob, context: Path | None) -> Defaults:
    try:
        return await _DockerfileBuild(job, context).run()
    except msgspec.DecodeError as error:
        raise Failed(Cause.BUILD_FAILED, f"an image's config cannot be read: {error}") from None


class _DockerfileBuild:
    def __init__(self, job: BuildJob, context: Path | None) -> None:
        self._job, self._context = job, context
        given = job.arguments()
        self._arguments = {k: v for k, v in given.items() if not k.startswith(SECRET_PREFIX)}
        self._secrets = {
            k.removeprefix(SECRET_PREFIX): v for k, v in given.items() if k not in self._arguments
        }
        self._output = BuildkitOutput(job.log, self._arguments, self._secrets.values())
        self._sources: dict[str, _Source] = {}
        self._vm: BuilderVm

    async def run(self) -> Defaults:
        job = self._job
        if self._context and not has_end_marker(self._context):
            raise Failed(Cause.BUILD_FAILED, "the context is not a tar archive, or is cut short")
        self._vm = vm = await BuilderVm.start(job)
        job.step = "unpacking the context"
        await vm.unpack_context(self._context)
        image_id = await self._run_buildkit()

        job.begin("writing the template's disk")
        config = await job.guest.output("cat", f"{_CONFIGS}/{image_id.removeprefix('sha256:')}")
        built = msgspec.json.decode(config, type=_Built)
        # A stage that starts from `scratch` has no stub under it.
        source = next(
            (
                each
                for each in self._sources.values()
                if [each.stub.layer_digest] == built.layers[:1]
            ),
            None,
        )
        folders = await stub_images.layer_folders(job, image_id)
        try:
            layers = await vm.export_layers(folders[bool(source) :])
        except Failed:
            await self._stop()
            raise
        await self._stop()
        first = source.disk if source else await from_image.empty_disk(job)
        assert first.path is not None
        await in_thread(reflink, first.path, disk := job.scratch / "template")
        await from_image.apply_layers(job, disk, layers)
        inherited = first.built_in.inheritance if first.built_in else None
        await job.use(await job.services.host.start_for_build(job.order.size, disk, inherited))
        job.step = ""
        return await self._on_built_in(built) if first.built_in else built.defaults()

    async def _run_buildkit(self) -> str:
        """Returns the id of the image."""
        job = self._job
        text = dockerfile_text.prepared(job.recipe.dockerfile or "")
        failure = None
        if not (is_newer := dockerfile_text.needs_newest_syntax(text)):
            failure = await self._solve(text)
        if is_newer or (failure and dockerfile_text.needs_newest_syntax(text, failure.why)):
            job.log.write_line(
                f"It uses what the built-in syntax lacks, so it gets {NEWEST_SYNTAX}"
            )
            try:
                failure = await self._solve(text, f"--build-arg=BUILDKIT_SYNTAX={NEWEST_SYNTAX}")
            except Failed as error:
                if not failure:
                    raise
                failure = failure._replace(output=f"{job.step}: {error.message}")
        if failure:
            await self._stop()
            job.step = failure.step
            job.log.set_tail(failure.output)
            raise Failed(Cause.BUILD_FAILED, failure.why)
        return (await job.guest.output("cat", f"{FILES}/id")).decode(errors="replace")

    async def _solve(self, dockerfile: str, *flags: str) -> StepFailure | None:
        job, recipe = self._job, self._job.recipe
        secrets = {name: f"{FILES}/secret-{number}" for number, name in enumerate(self._secrets)}
        await job.guest.write_files(
            {
                f"{FILES}/Dockerfile": dockerfile.encode(),
                # The client has applied the right ignore file. This one hides the context's.
                f"{FILES}/Dockerfile.dockerignore": b"#\n",
                **{path: self._secrets[name].encode() for name, path in secrets.items()},
            }
        )
        command = [
            *(_BUILDX, "build", "--progress=plain", "--allow=network.host", *flags),
            *(f"--file={FILES}/Dockerfile", f"--iidfile={FILES}/id"),
            *(f"--build-arg={name}={value}" for name, value in self._arguments.items()),
            *(f"--secret=id={name},src={path}" for name, path in secrets.items()),
            *([f"--target={recipe.target}"] if recipe.target else []),
            *([] if recipe.use_cache else ["--no-cache"]),
            f"{CONTEXT}/files",
        ]
        env = {"DOCKER_CONFIG": f"{FILES}/docker", "BUILDX_GIT_INFO": "0"}
        job.step = ""
        end = await run_with_images(job, command, self._provide, self._on_output, env)
        return None if end.exit_code == 0 else self._output.failure()

    def _on_output(self, data: bytes) -> None:
        self._output.write(data)
        if self._output.read_the_context and not self._context:
            self._job.log.set_tail("")
            raise Failed(Cause.BUILD_FAILED, NEEDS_CONTEXT)

    async def _provide(self, name: str) -> str:
        job = self._job
        job.step = f"FROM {name}"
        job.log.set_tail("")
        text = job.recipe.dockerfile or ""
        if built_in := dockerfile_text.built_in_meant(name, text, self._arguments):
            disk = await from_built_in.first_disk(job, built_in)
            settings = {"Env": [f"{name}={value}" for name, value in _BUILT_IN_ENV.items()]}
        else:
            try:
                parse_image(name)
            except ValueError as error:
                raise Failed(Cause.BUILD_FAILED, str(error)) from None
            disk = await from_image.first_disk(job, name)
            settings = msgspec.json.decode(disk.defaults.image_config, type=_Settings).config or {}
        if disk.key not in self._sources:
            assert disk.path is not None
            stub = await stub_images.load(job, self._vm, disk.key, disk.path, settings)
            self._sources[disk.key] = _Source(disk, stub)
        job.step = ""
        return self._sources[disk.key].stub.image_id

    async def _stop(self) -> None:
        """After a failure too, the finished steps are kept for the next attempt."""
        # BuildKit stores each build's log in its cache.
        await self._vm.stop(keep_cache=not self._output.showed_a_secret)

    async def _on_built_in(self, built: _Built) -> Defaults:
        """Without a USER, commands run as `user`, who then owns each folder that WORKDIR made."""
        defaults = built.defaults()
        defaults.env = {k: v for k, v in defaults.env.items() if _BUILT_IN_ENV.get(k) != v}
        if not (built.config and built.config.user):
            defaults.user = ""
            if folders := built.new_workdirs():
                chown = ["chown", "--no-dereference", "--from=root", "user:", *folders]
                # A later step may have removed the folder, or the user.
                await self._job.guest.run(None, argv=chown, user="root")
        return defaults

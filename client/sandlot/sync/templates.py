"""A tenant's templates."""

import builtins
from typing import Unpack

from sandlot._local_files import LocalPath
from sandlot.aio.commands import OnText
from sandlot.aio.templates import AsyncTemplates
from sandlot.options import BuildOptions, OnProgress
from sandlot.sync.run_sync import run_sync
from sandlot_shared.protocol.wire import BuiltInTemplateInfo, TemplateInfo


class Templates:
    def __init__(self, aio: AsyncTemplates) -> None:
        self._aio = aio

    def build(
        self,
        name: str,
        context: LocalPath | None = None,
        *,
        file: LocalPath | None = None,
        compose: LocalPath | None = None,
        archive: LocalPath | None = None,
        on_log: OnText | None = None,
        on_progress: OnProgress | None = None,
        **options: Unpack[BuildOptions],
    ) -> str:
        """From a folder with a Dockerfile, an `image`, a `docker save` archive or a `sandbox_id`.

        `file` is the path of another Dockerfile. With `compose`, the folder is a Compose project,
        which is saved running: give the path of its file, or of the folder that has one.

        Returns `name:version`. A build that fails changes nothing, and one that is interrupted is
        canceled. Builds of one template run one at a time, and `on_log` is told of a wait.
        """
        return run_sync(
            self._aio.build(
                name,
                context,
                file=file,
                compose=compose,
                archive=archive,
                on_log=on_log,
                on_progress=on_progress,
                **options,
            )
        )

    def list(self) -> builtins.list[TemplateInfo]:
        return run_sync(self._aio.list())

    def built_in(self) -> builtins.list[BuiltInTemplateInfo]:
        return run_sync(self._aio.built_in())

    def get(self, name: str) -> TemplateInfo:
        return run_sync(self._aio.get(name))

    def tag(self, reference: str, tag: str) -> TemplateInfo:
        """Moves the tag to the version that `name`, `name:tag` or `name:version` means."""
        return run_sync(self._aio.tag(reference, tag))

    def set_pool(self, name: str, size: int) -> TemplateInfo:
        """How many clones of the latest version each worker keeps ready."""
        return run_sync(self._aio.set_pool(name, size))

    def delete(self, reference: str) -> None:
        """Deletes all versions (`name`) or one (`name:tag`). Their sandboxes keep running."""
        run_sync(self._aio.delete(reference))

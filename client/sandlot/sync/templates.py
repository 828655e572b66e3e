"""A tenant's templates."""

import builtins
from typing import Unpack

from sandlot._local_files import LocalPath
from sandlot.aio.commands import OnText
from sandlot.aio.templates import AsyncTemplates
from sandlot.options import BuildOptions, OnProgress
from sandlot.sync.driving import drive
from sandlot_shared.wire import TemplateInfo


class Templates:
    def __init__(self, twin: AsyncTemplates) -> None:
        self._twin = twin

    def build(
        self,
        name: str,
        context: LocalPath | None = None,
        *,
        archive: LocalPath | None = None,
        on_log: OnText | None = None,
        on_progress: OnProgress | None = None,
        **options: Unpack[BuildOptions],
    ) -> str:
        """From a folder with a Dockerfile, an `image`, a `docker save` archive or a `sandbox_id`.

        Returns `name:version`. A build that fails changes nothing, and one that is interrupted is
        canceled.
        """
        return drive(
            self._twin.build(
                name, context, archive=archive, on_log=on_log, on_progress=on_progress, **options
            )
        )

    def list(self) -> builtins.list[TemplateInfo]:
        return drive(self._twin.list())

    def get(self, name: str) -> TemplateInfo:
        return drive(self._twin.get(name))

    def tag(self, reference: str, tag: str) -> TemplateInfo:
        """Moves the tag to the version that `name`, `name:tag` or `name:version` means."""
        return drive(self._twin.tag(reference, tag))

    def set_pool(self, name: str, size: int) -> TemplateInfo:
        """How many clones of the latest version each worker keeps ready."""
        return drive(self._twin.set_pool(name, size))

    def delete(self, reference: str) -> None:
        """With `name` every version, and with `name:tag` one. Their sandboxes carry on."""
        drive(self._twin.delete(reference))

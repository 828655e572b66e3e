"""What a template's commands inherit from its image and its steps."""

from msgspec import Struct, field


class Defaults(Struct):
    """The user, folder and variables of a template's commands. Empty means the agent's default."""

    user: str = ""
    workdir: str = ""
    env: dict[str, str] = field(default_factory=dict)
    entrypoint: list[str] = field(default_factory=list)
    """The arguments of ENTRYPOINT, and then those of CMD."""
    volumes: list[str] = field(default_factory=list)
    image_config: bytes = b""
    """The JSON that an image's defaults came from, for a Dockerfile that builds on it."""


class _Settings(Struct, rename="pascal"):
    env: list[str] | None = None
    user: str | None = None
    working_dir: str | None = None
    entrypoint: list[str] | str | None = None
    cmd: list[str] | str | None = None
    volumes: dict[str, object] | None = None


class ImageConfig(Struct):
    """An OCI image's configuration, as its JSON has it."""

    architecture: str = ""
    config: _Settings | None = None

    def defaults(self) -> Defaults:
        settings = self.config or _Settings()
        pairs = (each.partition("=") for each in settings.env or ())
        entrypoint = _words(settings.entrypoint)
        return Defaults(
            user=settings.user or "root",
            workdir=settings.working_dir or "",
            env={name: value for name, _, value in pairs if name},
            # `ENTRYPOINT [""]` is the usual way to undo that of the parent image.
            entrypoint=entrypoint * (entrypoint != [""]) + _words(settings.cmd),
            volumes=list(settings.volumes or ()),
        )


def _words(value: list[str] | str | None) -> list[str]:
    """Docker also takes a single string, as one argument."""
    return [value] if isinstance(value, str) else value or []

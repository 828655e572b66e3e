"""How a template is built. A recipe is stored in an event: add fields only with defaults."""

from typing import Literal

from msgspec import Struct

from sandlot_shared.domain.sizes import Size

BuiltIn = Literal["base", "dev", "docker", "science", "base-science"]

# As JSON. With the largest policy and variables, its event and its order still fit the bus.
MAX_RECIPE_BYTES = 512 * 1024
# A build's secrets are sealed together with its arguments, whose names can hold no `=`.
SECRET_PREFIX = "secret="

_BUILDKIT_MEMORY_MIB = 512


class Step(Struct, frozen=True, omit_defaults=True):
    """A step of one of E2B's builds, which runs without BuildKit."""

    line: int
    instruction: str
    text: str
    """The script of a RUN. Of any other step, it is only shown in the log."""
    user: str = ""
    folder: str = ""
    """If given, `user` and `folder` replace the current ones for this step alone."""
    args: tuple[str, ...] = ()


class Recipe(Struct, frozen=True, kw_only=True, omit_defaults=True):
    image: str | None = None
    """The build starts from `built_in` only if it has no image, no uploaded one and no parent."""
    built_in: BuiltIn = "base"
    upload: Literal["context", "image"] | None = None
    steps: tuple[Step, ...] = ()
    steps_user: str = "root"
    steps_folder: str = "/"
    """The user and the folder of the steps, until a USER or a WORKDIR sets another."""
    start: str | None = None
    ready: str | None = None
    ready_timeout_s: float = 120
    entrypoint: bool = False
    """Whether the image's ENTRYPOINT and CMD run, where there is no `start`."""
    registry_user: str | None = None
    registry_secret: str | None = None
    use_cache: bool = True
    timeout_s: float = 3600
    dockerfile: str | None = None
    target: str | None = None
    registry: str | None = None
    """Of a Dockerfile's registries, the one that gets the login."""
    compose: str | None = None
    """The path in the context of a Compose file, or of the folder that has one."""


def builder_size(size: Size) -> Size:
    """What BuildKit's VM takes to build a template of this size.

    One `disk_mib` is for the context, one for the cache and one for the new layers.
    """
    return Size(size.cpus, size.memory_mib + _BUILDKIT_MEMORY_MIB, 3 * size.disk_mib)


def reserved_size(recipe: Recipe | None, size: Size) -> Size:
    """BuildKit's VM ends before the template's starts, so the larger one is all that counts."""
    return builder_size(size) if recipe and recipe.dockerfile is not None else size

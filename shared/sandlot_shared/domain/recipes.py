"""How a template is built. A recipe is stored in an event: add fields only with defaults."""

from typing import Literal

from msgspec import Struct

BuiltIn = Literal["base", "dev", "docker", "science", "base-science"]

# As JSON. With the largest policy and variables, its event and its order still fit the bus.
MAX_RECIPE_BYTES = 512 * 1024


class Step(Struct, frozen=True):
    """An instruction of a Dockerfile. Its variables are expanded on the worker."""

    line: int
    instruction: str
    text: str
    user: str = ""
    folder: str = ""
    """If given, `user` and `folder` replace the current ones for this step alone."""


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

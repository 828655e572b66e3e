"""How a template is built. A recipe is stored in an event: add fields only with defaults."""

from typing import Literal

from msgspec import Struct

BuiltIn = Literal["base", "base-science"]


class Step(Struct, frozen=True):
    """An instruction of a Dockerfile. Its variables are expanded on the worker."""

    line: int
    instruction: str
    text: str
    user: str = ""
    folder: str = ""
    """Each, if given, holds for this step in place of the current one."""


class Recipe(Struct, frozen=True, kw_only=True, omit_defaults=True):
    image: str | None = None
    """Without it, an uploaded image or a layer in its order, the build starts from `built_in`."""
    built_in: BuiltIn = "base"
    upload: Literal["context", "image"] | None = None
    steps: tuple[Step, ...] = ()
    steps_user: str = "root"
    steps_folder: str = "/"
    """Each holds for the steps until a USER or a WORKDIR is in force."""
    start: str | None = None
    ready: str | None = None
    ready_timeout_s: float = 120
    registry_user: str | None = None
    registry_secret: str | None = None
    use_cache: bool = True
    timeout_s: float = 3600

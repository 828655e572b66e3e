"""How a template is built. A recipe is stored in an event: add fields only with defaults."""

from typing import Literal

from msgspec import Struct


class Step(Struct, frozen=True):
    """An instruction of a Dockerfile. Its variables are expanded on the worker."""

    line: int
    instruction: str
    text: str


class Recipe(Struct, frozen=True, kw_only=True, omit_defaults=True):
    image: str | None = None
    """Without it or an uploaded image, the build starts from the `base` template."""
    upload: Literal["context", "image"] | None = None
    steps: tuple[Step, ...] = ()
    start: str | None = None
    ready: str | None = None
    ready_timeout_s: float = 120
    registry_user: str | None = None
    registry_secret: str | None = None
    use_cache: bool = True
    timeout_s: float = 3600

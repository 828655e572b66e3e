"""What a template's commands inherit from its image and its steps."""

from msgspec import Struct, field


class Defaults(Struct):
    """The user, folder and variables of a template's commands. Empty means the agent's default."""

    user: str = ""
    workdir: str = ""
    env: dict[str, str] = field(default_factory=dict)

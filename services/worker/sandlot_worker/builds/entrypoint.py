"""An image's ENTRYPOINT and CMD. A build writes them to the disk, and a worker starts them."""

import msgspec
from msgspec import Struct

from sandlot_shared.protocol import calls
from sandlot_worker.builds.defaults import Defaults
from sandlot_worker.builds.guest import Guest

ENTRYPOINT_FILE = b"/etc/sandlot/entrypoint"


class Entrypoint(Struct, frozen=True):
    """The content of `ENTRYPOINT_FILE`, as JSON. The user and the variables are the template's."""

    argv: list[str] = []
    cwd: str | None = None

    @classmethod
    def of(cls, defaults: Defaults) -> "Entrypoint":
        # Without a WORKDIR, a container starts in the root, and other commands in the user's home.
        return cls(defaults.entrypoint, None if defaults.workdir else "/")

    @classmethod
    async def read(cls, guest: Guest) -> "Entrypoint":
        """A disk without a valid file has none, and so `argv` is empty."""
        try:
            return msgspec.json.decode(await guest.read(ENTRYPOINT_FILE), type=cls)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return cls()

    def command(self, command_id: str, env: dict[str, str]) -> calls.StartCommand:
        return calls.StartCommand(command_id, "", argv=self.argv, cwd=self.cwd, env=env)

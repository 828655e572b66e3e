"""File calls on one file system: a sandbox's, a container's or a volume's."""

from dataclasses import dataclass
from typing import cast

from msgspec.structs import replace

from sandlot_api.http.caller import Caller
from sandlot_api.sandbox_client import client
from sandlot_api.sandbox_client.connection import Answers, Upload
from sandlot_shared.protocol import calls


@dataclass(frozen=True)
class FileSystem:
    caller: Caller
    sandbox: str
    options: calls.FileOptions
    """They replace those of each call."""

    async def size_mib(self) -> int:
        spec, drive = (await self.caller.sandbox(self.sandbox)).spec, self.options.drive
        return spec.size.disk_mib if drive is None else spec.volumes[drive].size_mib

    async def call(self, call: calls.FileCall) -> Answers:
        return await client.call(self.caller, self.sandbox, self._here(call))

    async def send(self, call: calls.FileCall) -> None:
        await client.send(self.caller, self.sandbox, self._here(call))

    async def entries(self, call: calls.FileCall) -> list[calls.Entry]:
        return await client.collect(self.caller, self.sandbox, self._here(call), calls.Entry)

    async def upload(self, call: calls.FileCall, pieces: Upload) -> calls.FileEnd:
        return await client.upload(self.caller, self.sandbox, self._here(call), pieces)

    def _here(self, call: calls.FileCall) -> calls.Call:
        return cast(calls.Call, replace(call, options=self.options))

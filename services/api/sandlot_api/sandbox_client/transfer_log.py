"""Turns each upload and download into an event of its sandbox's activity.

The event goes into a buffer, so a transfer never waits for the database.
"""

from collections.abc import AsyncIterator
from contextlib import aclosing

from sandlot_api.http.caller import Caller
from sandlot_api.sandbox_client.connection import Answers, Upload
from sandlot_shared.domain.errors import RequestError
from sandlot_shared.domain.events import FileTransferred, TransferOutcome
from sandlot_shared.protocol import calls

TransferCall = calls.ReadFile | calls.WriteFile | calls.ReadTree | calls.WriteTree


class TransferLog:
    """Counts one transfer's bytes as they pass, and records its first outcome."""

    def __init__(self, caller: Caller, sandbox_id: str, request: TransferCall) -> None:
        self._caller = caller
        self._sandbox_id = sandbox_id
        self._request = request
        self._size_bytes = 0
        self._has_ended = False

    async def sent(self, upload: Upload) -> AsyncIterator[bytes | calls.Entry]:
        try:
            async for piece in upload:
                if isinstance(piece, bytes):
                    self._size_bytes += len(piece)
                yield piece
        except Exception as error:
            self.stop(error)
            raise

    async def received(self, answers: Answers) -> Answers:
        """The first answer only says that the guest accepted the call."""
        try:
            async with aclosing(answers):
                yield await anext(answers)
                async for answer in answers:
                    if isinstance(answer, calls.Chunk):
                        self._size_bytes += len(answer.data)
                    elif isinstance(answer, calls.FileEnd | calls.Done):
                        self._end("succeeded")
                    yield answer
        except BaseException as error:
            self.stop(error)
            raise

    def stop(self, error: BaseException) -> None:
        if isinstance(error, RequestError):
            self._end("failed", error.code.value)
        else:
            self._end("interrupted")

    def _end(self, outcome: TransferOutcome, code: str | None = None) -> None:
        if self._has_ended:
            return
        self._has_ended, request = True, self._request
        is_upload = isinstance(request, calls.WriteFile | calls.WriteTree)
        event = FileTransferred(
            direction="upload" if is_upload else "download",
            kind="archive" if isinstance(request, calls.ReadTree | calls.WriteTree) else "file",
            size_bytes=self._size_bytes,
            outcome=outcome,
            code=code,
        )
        self._caller.backend.activity.add_rate_limited(self._sandbox_id, event, self._caller.key_id)

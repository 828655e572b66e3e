"""Reads a cell: its output as for any command, and then its results.

The kernel ends a cell's stdout and stderr with a summary of its results and of its error, so that
the record and `sandlot attach` show them. A reader of the cell gets those as values instead, so the
summaries are taken out again here.
"""

from collections.abc import Iterator
from contextlib import aclosing

import msgspec
from msgspec.structs import replace

from sandlot_api.http.caller import Caller
from sandlot_api.sandbox_client import client
from sandlot_api.sandbox_client.connection import Answers
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.protocol import calls, wire

_HEADINGS: dict[calls.OutputStream, bytes] = {"stdout": b"[result]\n", "stderr": b"[error]\n"}
_MAX_SUMMARY_BYTES = 64 * 1024


class CellReport(wire.CellResults, kw_only=True):
    """What the kernel writes about a cell."""

    truncated: bool = False
    summaries: dict[calls.OutputStream, str] = {}


class SummaryFilter:
    """Holds back the output that may be a summary, until the report says what that was.

    So code that prints a heading itself only delays its output.
    """

    def __init__(self, stream: calls.OutputStream) -> None:
        self._heading = _HEADINGS[stream]
        self._held = calls.Output(stream, 0, b"")

    def add(self, output: calls.Output) -> Iterator[calls.Output]:
        data = self._held.data + output.data
        self._held = replace(output, offset=output.offset - len(self._held.data), data=data)
        cut = data.find(self._heading, -_MAX_SUMMARY_BYTES)
        if cut < 0:
            cut = data.rfind(self._heading[:1], -len(self._heading))
            cut = cut if cut >= 0 and self._heading.startswith(data[cut:]) else len(data)
        return self._release(cut)

    def finish(self, summary: bytes = b"") -> Iterator[calls.Output]:
        if (start := self._held.data.rfind(summary)) >= 0:
            yield from self._release(start)
            self._take(len(summary))
        yield from self._release(len(self._held.data))

    def _release(self, size_bytes: int) -> Iterator[calls.Output]:
        return iter([self._take(size_bytes)] if size_bytes else [])

    def _take(self, size_bytes: int) -> calls.Output:
        held = self._held
        self._held = replace(held, offset=held.offset + size_bytes, data=held.data[size_bytes:])
        return replace(held, data=held.data[:size_bytes])


class CellReader:
    """`results` is set before `answers` yields the exit."""

    def __init__(self, caller: Caller, sandbox_id: str, cell_id: str) -> None:
        self.results = wire.CellResults()
        self._caller, self._sandbox_id, self._cell_id = caller, sandbox_id, cell_id

    async def open(self, call: calls.StartCommand | calls.AttachCommand) -> Answers:
        """As `sandbox_client.call`."""
        answers = self._answers(await client.call(self._caller, self._sandbox_id, call))
        # Start the generator, so that closing it also closes the link.
        await anext(answers)
        return answers

    async def _answers(self, answers: Answers) -> Answers:
        filters = {stream: SummaryFilter(stream) for stream in _HEADINGS}
        async with aclosing(answers):
            yield calls.Done()
            while isinstance(answer := await anext(answers), calls.Output | calls.Gap):
                if isinstance(answer, calls.Output):
                    for output in filters[answer.stream].add(answer):
                        yield output
                else:
                    for output in filters[answer.stream].finish():
                        yield output
                    yield answer
        if isinstance(answer, calls.Exit):
            report = await self._report(answer)
            for stream, each in filters.items():
                for output in each.finish(report.summaries.get(stream, "").encode()):
                    yield output
            self.results = wire.CellResults(
                results=report.results,
                error=report.error or _error_of(answer),
                execution_count=report.execution_count,
            )
            answer = replace(answer, truncated=answer.truncated or report.truncated)
        yield answer

    async def _report(self, end: calls.Exit) -> CellReport:
        if end.truncated or end.outcome == "sandbox_lost":
            return CellReport()
        read = calls.ReadCellReport(self._cell_id)
        chunks = await client.collect(self._caller, self._sandbox_id, read, calls.Chunk)
        try:
            return msgspec.json.decode(b"".join(each.data for each in chunks), type=CellReport)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            message = f"the cell has run, but its results cannot be read: {error}"
            raise RequestError(Code.GUEST_ERROR, message[:1024]) from None


def _error_of(end: calls.Exit) -> wire.CellError | None:
    """For a cell without an exception, so that its `error` alone tells whether it succeeded."""
    if (end.outcome, end.exit_code) == ("exited", 0):
        return None
    return wire.CellError("Stopped", f"the cell ended as {end.outcome}")

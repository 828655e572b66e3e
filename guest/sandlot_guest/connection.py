"""One connection from the host: frames in, frames out, and the call that is under way."""

import os
import sys
from collections.abc import Callable
from select import EPOLLIN, EPOLLOUT

from sandlot_guest import errors, protocol
from sandlot_guest.errors import RequestError
from sandlot_guest.loop import Loop
from sandlot_guest.protocol import HEADER

DONE_FRAME = protocol.frame(protocol.DONE)

_scratch = memoryview(bytearray(protocol.MAX_DATA_BYTES))


class Exchange:
    """A call that goes on after its request has been handled."""

    def on_frame(self, kind: int, payload: bytes) -> None:
        raise RequestError(errors.INVALID_REQUEST, "this connection is busy with another call")

    def on_writable(self) -> None:
        """Called when the connection has written everything that was queued."""

    def release(self) -> None:
        """Called once, however the call ends."""


class Connection:
    def __init__(
        self,
        loop: Loop,
        fd: int,
        on_request: Callable[["Connection", int, bytes], None],
        on_close: Callable[["Connection"], object],
    ) -> None:
        self.exchange: Exchange | None = None
        self.loop = loop
        self._fd = fd
        self._on_request = on_request
        self._on_close = on_close
        self._inbox = bytearray()
        self._outbox = bytearray()
        self._wants_writable = False
        self._input_events = self._events = EPOLLIN
        self._closed = False
        loop.watch(fd, EPOLLIN, self._on_ready)

    @property
    def blocked(self) -> bool:
        return bool(self._outbox)

    def send(self, frames: bytes) -> None:
        """Writes or queues frames. A broken connection is closed only on the loop's next turn."""
        if not self._outbox:
            try:
                sent = os.write(self._fd, frames)
            except OSError:
                sent = 0
            if sent == len(frames):
                return
            frames = frames[sent:]
        self._outbox += frames
        self.call_when_writable()

    def call_when_writable(self) -> None:
        self._wants_writable = True
        self._watch(self._input_events | EPOLLOUT)

    def hold_input(self, held: bool) -> None:
        """Pauses or resumes reading. Frames that were already read are still dispatched."""
        self._input_events = 0 if held else EPOLLIN
        self._watch(self._input_events | self._events & EPOLLOUT)

    def finish(self, frames: bytes) -> None:
        """End the call with its last frames."""
        self.send(frames)
        self._release()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self.loop.unwatch(self._fd)
            os.close(self._fd)
            self._on_close(self)
            self._release()

    def _release(self) -> None:
        exchange, self.exchange = self.exchange, None
        if exchange:
            exchange.release()

    def _watch(self, events: int) -> None:
        if events != self._events and not self._closed:
            self._events = events
            self.loop.watch(self._fd, events, self._on_ready)

    def _on_ready(self, events: int) -> None:
        try:
            if events & ~EPOLLOUT:
                self._receive()
            if events & EPOLLOUT and not self._closed:
                self._flush()
        except BlockingIOError:
            pass
        except OSError:
            self.close()

    def _flush(self) -> None:
        if self._outbox:
            del self._outbox[: os.write(self._fd, self._outbox)]
        if not self._outbox:
            self._wants_writable = False
            if self.exchange:
                self._answering_errors(self.exchange.on_writable)
            if not self._wants_writable:
                self._watch(self._input_events)

    def _receive(self) -> None:
        count = os.readv(self._fd, (_scratch,))
        if count == 0:
            self.close()
            return
        inbox = self._inbox
        inbox += _scratch[:count]
        while len(inbox) >= HEADER.size and not self._closed:
            size, _, kind = HEADER.unpack_from(inbox)
            end = HEADER.size + size
            if size > protocol.MAX_REQUEST_BYTES:
                self.close()
            if len(inbox) < end:
                return
            payload = bytes(memoryview(inbox)[HEADER.size : end])
            del inbox[:end]
            if self.exchange:
                self._answering_errors(self.exchange.on_frame, kind, payload)
            # Ignore the remaining frames of an upload that was refused midway.
            elif kind not in (protocol.CHUNK, protocol.ENTRY, protocol.DONE):
                self._answering_errors(self._on_request, self, kind, payload)

    def _answering_errors(self, step: Callable[..., None], *arguments: object) -> None:
        try:
            step(*arguments)
        except RequestError as failure:
            self.refuse(failure.code, failure.message)
        except Exception as error:
            sys.excepthook(*sys.exc_info())
            self.refuse(errors.GUEST_ERROR, f"the agent failed: {error!r}"[:1024])

    def refuse(self, code: bytes, message: str) -> None:
        # Release first, so that a failed upload's file is gone before the host hears of the
        # failure.
        self._release()
        self.send(protocol.frame(protocol.REFUSED, code + b"\0" + message.encode(errors="replace")))

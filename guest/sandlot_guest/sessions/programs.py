"""What a session can run, a shell or a Python kernel, and the lines that drive each.

The program reads lines on its standard input, and reports on a FIFO of its own. So nothing that a
command prints can pass for a report, and no command's text, however broken, can swallow a line.

    run line      The program reports `begun`, and runs the script in a command's folder.
    status line   The program reports the line's serial number and the last exit code.
    interrupt     A signal. The program gives the command up, and a shell reports `stopped`.

A status line is sent only after `begun` or `stopped`, because a shell that gives a command up also
drops whatever input it has read ahead.
"""

import os
import signal

FOLDER = b"/dev/sandlot"
KERNEL_SCRIPT = FOLDER + b"/kernel.py"


def quote(word: bytes) -> bytes:
    return b"'" + word.replace(b"'", b"'\\''") + b"'"


class Shell:
    """An interactive shell, since only that kind outlives a syntax error or an interrupt.

    `\\command` gets past the user's aliases and functions. Traps hide their own `set -x` trace.
    """

    # Bash ignores a SIGINT if the program that it waits for does not die of it. So the interrupt is
    # another signal, whose trap raises SIGINT once that program has gone.
    interrupt = signal.SIGRTMAX

    def __init__(self, reports: bytes) -> None:
        self._reports = reports
        self._is_bash = os.access(b"/bin/bash", os.X_OK)
        self.argv = [b"/bin/bash", b"--norc", b"--noediting", b"+H", b"+o", b"history", b"-i"]
        if not self._is_bash:
            # Naming the input bypasses BusyBox's line editor, which takes a signal for its end.
            self.argv = [b"/bin/sh", b"-i", b"/proc/self/fd/0"]

    def first_lines(self) -> bytes:
        lines = b"exec >/dev/null 2>&1\n"
        on_interrupt = self._give_up(b"")
        if self._is_bash:
            # After `set -e`, a failure gives up the command before bash can exit.
            on_failure = rb"\command : $?; [[ $- = *e* && $BASHPID = $$ ]] && { %b; }"
            lines += b"set -E; %b\n" % _trap(on_failure % self._give_up(b"$_"), b"ERR")
            # The interrupt may run inside that trap, and giving up from there would disable it for
            # good. So it returns first, and gives up from the trap for that return.
            on_return = _trap(rb"\command trap - RETURN; " + on_interrupt, b"RETURN")
            may_be_nested = b"[[ $? != 0 && $- = *e* && ${BASH_SOURCE-} ]]"
            postpone = rb"if %b; then %b; \command return; fi; " % (may_be_nested, on_return)
            on_interrupt = postpone + on_interrupt
            # Bash reads this file for any other command, but not when it is interactive.
            lines += b'if [[ -f ${BASH_ENV-} ]]; then . "$BASH_ENV" </dev/null; fi\n'
        return lines + _trap(on_interrupt, b"%d" % self.interrupt) + b"\n"

    def run_line(self, folder: bytes, last_exit_code: int) -> bytes:
        # The shell undoes the redirections afterwards, and with them any `exec >file`.
        steps = [self._report(b"begun"), rb"\command . @/script >>@/stdout 2>>@/stderr"]
        if last_exit_code:
            steps.insert(1, rb"(\command exit %d) && \command :" % last_exit_code)
        return (b"{ %b; } <@/stdin\n" % b"; ".join(steps)).replace(b"@", folder)

    def status_line(self, serial: int) -> bytes:
        return self._report(b"%d $?" % serial) + b"\n"

    def _report(self, words: bytes) -> bytes:
        return rb'\command echo "%b" >>%b' % (words, self._reports)

    def _give_up(self, exit_code: bytes) -> bytes:
        report = self._report(b"stopped " + exit_code)
        return report + rb"; \command trap - INT; \command kill -INT $$; \command :"


class Kernel:
    """`in_sandbox/kernel.py`, on the sandbox's own Python."""

    interrupt = signal.SIGINT

    def __init__(self, reports: bytes) -> None:
        self.argv = [b"python3", b"-u", KERNEL_SCRIPT, reports]

    def first_lines(self) -> bytes:
        return b""

    def run_line(self, folder: bytes, last_exit_code: int) -> bytes:
        return b"run %b\n" % folder

    def status_line(self, serial: int) -> bytes:
        return b"status %d\n" % serial


def _trap(action: bytes, condition: bytes) -> bytes:
    return rb"\command trap %b %b" % (quote(b"{ %b; } 2>/dev/null" % action), condition)

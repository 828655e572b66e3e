"""Keeps this process's wall clock ahead of the true one by the seconds in a file."""

import sys
import threading
import time
from pathlib import Path


def follow(path):
    # time-machine would import pytest, which doubles the time that a service takes to start.
    sys.modules["pytest"] = None
    import time_machine

    traveller = time_machine.travel(time.time(), tick=True).start()
    # The travel starts to tick when the clock is first read.
    time.time()

    def keep_up():
        offset_s = 0
        while True:
            wanted_s = int(Path(path).read_text())
            traveller.shift(wanted_s - offset_s)
            offset_s = wanted_s
            time.sleep(0.3)

    threading.Thread(target=keep_up, daemon=True).start()

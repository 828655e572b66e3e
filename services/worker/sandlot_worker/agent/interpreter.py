"""Starts the default kernel before `science` is saved, so that a sandbox's first cell is quick."""

from sandlot_shared.domain.errors import Cause, Failed
from sandlot_shared.protocol import calls, wire
from sandlot_worker.agent.client import AgentClient

TEMPLATE = "science"
# Generous, since it takes an emulated guest on a crowded host minutes.
_TIMEOUT_S = 900
# It leaves the modules loaded, and no trace of itself in the context.
_CELL = """
import gc
gc.disable()  # Collections would slow these imports, and find almost nothing.
import io, matplotlib.pyplot, numpy, pandas
frame = pandas.DataFrame({"a": [1]})
get_ipython().display_formatter.format(frame)
frame.plot().figure.savefig(io.BytesIO())
matplotlib.pyplot.close("all")
get_ipython().reset()
get_ipython().execution_count = 0
import gc
gc.freeze()
gc.enable()
del gc
"""


async def warm_up(agent: AgentClient) -> None:
    cell = calls.StartCommand(
        id="warm-up",
        fingerprint="",
        shell=_CELL,
        session=wire.DEFAULT_CONTEXT,
        is_cell=True,
        timeout_s=_TIMEOUT_S,
        attach=True,
    )
    *answers, end = [answer async for answer in agent.call(cell)]
    if end != calls.Exit("exited", 0):
        output = b"".join(each.data for each in answers if isinstance(each, calls.Output))
        tail = output[-2000:].decode(errors="replace")
        raise Failed(Cause.START_FAILED, f"the interpreter did not start ({end}): {tail}")

"""The options that set a sandbox's timers."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, cast

from cyclopts import Group, Parameter

from sandlot.options import TimerOptions
from sandlot_cli.errors import CliError
from sandlot_shared.protocol.wire import TimerAction

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_OFF = "off"
_GROUP = Group("Timers (a TIME is 90, 90s, 15m, 6h, 2d or off)", sort_key=1)


def _option(summary: str, metavar: str | None = None) -> Any:
    return Parameter(help=summary, metavar=metavar, group=_GROUP)


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Timers:
    idle_timeout: Annotated[
        str | None, _option("How long it may be idle; 6h for a new one.", "TIME")
    ] = None
    on_idle: Annotated[TimerAction | None, _option("What then; suspend for a new one.")] = None
    # Not --timeout, which in `run` is the command's timeout.
    sandbox_timeout: Annotated[
        str | None, _option("A hard deadline. Time suspended does not count.", "TIME")
    ] = None
    on_timeout: Annotated[TimerAction | None, _option("What then; delete for a new one.")] = None
    timeout_keeps_memory: Annotated[
        bool | None, _option("Whether a suspend at the deadline stores memory.")
    ] = None
    auto_wake: Annotated[bool | None, _option("Whether a command or a copy wakes it.")] = None
    checkpoint_every: Annotated[
        str | None, _option("Take rolling snapshots; 15m after a change for a new one.", "TIME")
    ] = None
    checkpoints_kept: Annotated[int | None, _option("How many; 3 for a new one.", "N")] = None
    replica_region: Annotated[
        str | None, _option("Copy each checkpoint and suspend to this region, or off.", "REGION")
    ] = None

    def options(self) -> TimerOptions:
        """Only the options that were given, since None would turn a timer off."""
        plain = {
            "on_idle": self.on_idle,
            "on_timeout": self.on_timeout,
            "timeout_keeps_memory": self.timeout_keeps_memory,
            "auto_wake": self.auto_wake,
            "checkpoints_kept": self.checkpoints_kept,
        }
        given: dict[str, object] = {key: value for key, value in plain.items() if value is not None}
        for key, option, text in (
            ("idle_timeout_s", "--idle-timeout", self.idle_timeout),
            ("timeout_s", "--sandbox-timeout", self.sandbox_timeout),
            ("checkpoint_every_s", "--checkpoint-every", self.checkpoint_every),
        ):
            if text is not None:
                given[key] = parse_time(option, text)
        if region := self.replica_region:
            given["replica_region"] = None if region == _OFF else region
        return cast(TimerOptions, given)


NO_TIMERS = Timers()


def parse_time(option: str, text: str) -> float | None:
    """In seconds, or None for `off`."""
    if text == _OFF:
        return None
    unit = _UNIT_SECONDS.get(text[-1:])
    try:
        seconds = float(text[:-1]) * unit if unit else float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise CliError(f"{option} {text}: write a time such as 90, 15m, 6h or 2d, or {_OFF}")
    return seconds

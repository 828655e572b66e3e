"""What a chaos run changes inside the services. It puts this folder on their PYTHONPATH.

The product has no switch for any of it.
"""

import os
import sys

_SERVICE = sys.orig_argv[-1].removeprefix("sandlot_")

if _SERVICE in ("api", "scheduler", "worker", "snapshotter"):
    import chaos_clock
    import chaos_sabotage

    chaos_clock.follow(os.environ["SANDLOT_CHAOS_CLOCK"])
    if safeguard := os.environ.get("SANDLOT_CHAOS_WITHOUT"):
        chaos_sabotage.switch_off(safeguard, _SERVICE)

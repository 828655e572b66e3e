"""The bodies of the HTTP API. The SDK imports this package, so it needs msgspec alone.

Answers hold whatever may gain a value as a plain string: an old client must read a newer server.
"""

# ruff: noqa: F403
from sandlot_shared.wire.base import *
from sandlot_shared.wire.fleet import *
from sandlot_shared.wire.history import *
from sandlot_shared.wire.inside import *
from sandlot_shared.wire.network import *
from sandlot_shared.wire.sandboxes import *
from sandlot_shared.wire.templates import *

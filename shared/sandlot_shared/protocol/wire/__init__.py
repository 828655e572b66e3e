"""The bodies of the HTTP API. The SDK imports this package, so it needs msgspec alone.

Answers hold whatever may gain a value as a plain string: an old client must read a newer server.
"""

# ruff: noqa: F403
from sandlot_shared.protocol.wire.admin import *
from sandlot_shared.protocol.wire.base import *
from sandlot_shared.protocol.wire.erasure import *
from sandlot_shared.protocol.wire.fleet import *
from sandlot_shared.protocol.wire.history import *
from sandlot_shared.protocol.wire.inside import *
from sandlot_shared.protocol.wire.keys import *
from sandlot_shared.protocol.wire.network import *
from sandlot_shared.protocol.wire.operations import *
from sandlot_shared.protocol.wire.sandboxes import *
from sandlot_shared.protocol.wire.sessions import *
from sandlot_shared.protocol.wire.templates import *
from sandlot_shared.protocol.wire.volumes import *

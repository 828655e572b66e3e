"""The events of all streams. They are stored for good, so add a field only with a default."""

# ruff: noqa: F403
from sandlot_shared.domain.events.activity import *
from sandlot_shared.domain.events.base import *
from sandlot_shared.domain.events.batch import *
from sandlot_shared.domain.events.config import *
from sandlot_shared.domain.events.operations import *
from sandlot_shared.domain.events.recorded import *
from sandlot_shared.domain.events.regions import *
from sandlot_shared.domain.events.sandbox import *
from sandlot_shared.domain.events.snapshot import *
from sandlot_shared.domain.events.template import *
from sandlot_shared.domain.events.values import *
from sandlot_shared.domain.events.volume import *

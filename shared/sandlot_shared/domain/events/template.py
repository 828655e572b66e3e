"""The events of a template's stream."""

from sandlot_shared.domain.events.base import BaseEvent
from sandlot_shared.domain.events.values import Capture


class TemplateCreated(BaseEvent, frozen=True, tag="template.created"):
    """The first build or change of this name in the region. It opens the template's history."""

    template_id: str
    tenant_id: str
    name: str


class TemplateVersionAdded(BaseEvent, frozen=True, tag="template.version_added"):
    """A build has succeeded. Its tags now mean this version."""

    snapshot_id: str
    tags: tuple[str, ...]
    pool_size: int


class TemplateChanged(BaseEvent, frozen=True, tag="template.changed"):
    """A version got a tag, or the pool a new size. With `untags`, all versions lose the tag."""

    snapshot_id: str
    tag: str | None
    pool_size: int
    untags: bool = False


class TemplateVersionRemoved(BaseEvent, frozen=True, tag="template.version_removed"):
    """Its snapshot is deleted. Each of its tags goes back to the version that had it before."""

    snapshot_id: str


class BuildPlaced(BaseEvent, frozen=True, tag="build.placed"):
    """The build's VM has a worker, and capacity there."""

    worker_id: str
    epoch: int


class BuildUnplaced(BaseEvent, frozen=True, tag="build.unplaced"):
    """The build's worker was lost, so it waits for another and then begins again."""


class BuildFetching(BaseEvent, frozen=True, tag="build.fetching"):
    """Its worker lacks the version on which it builds, and fetches it."""


class BuildFetched(BaseEvent, frozen=True, tag="build.fetched"):
    """Its worker has that version."""


class BuildReady(BaseEvent, frozen=True, tag="build.ready"):
    """Its steps have run, and its ready check has passed."""


class BuildCaptured(BaseEvent, frozen=True, tag="build.captured"):
    """The memory and disk of its VM are saved on its worker."""

    capture: Capture


TemplateEvent = (
    TemplateCreated
    | TemplateVersionAdded
    | TemplateChanged
    | TemplateVersionRemoved
    | BuildPlaced
    | BuildUnplaced
    | BuildFetching
    | BuildFetched
    | BuildReady
    | BuildCaptured
)

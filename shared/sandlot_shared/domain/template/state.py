"""The state of a template's stream, and how each event changes it."""

from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from sandlot_shared.domain import events
from sandlot_shared.domain.decider import LayerUse, Resource
from sandlot_shared.domain.events import BuildOptions
from sandlot_shared.domain.id_kinds import Kind, sibling_id
from sandlot_shared.domain.operations import Pending


class Version(Struct, frozen=True):
    id: str
    tagged: dict[str, int]
    """Each tag that it was given, with the stream's version at that moment."""


class BuildVm(Struct, frozen=True):
    """The VM of one build. `epoch` and `order_version` rank its orders, as a sandbox's do."""

    id: str
    worker_id: str
    epoch: int
    order_version: int


class Template(Resource, frozen=True, kw_only=True):
    name: str
    versions: tuple[Version, ...] = ()
    """Oldest first."""
    pool_size: int = 0
    vm: BuildVm | None = None
    """Of the last build that was placed. It stays after the end, for the order that destroys it."""

    @property
    def tags(self) -> dict[str, str]:
        """The id of the version that each tag means: the one that got it last."""
        given = [(at, tag, each.id) for each in self.versions for tag, at in each.tagged.items()]
        return {tag: version_id for _, tag, version_id in sorted(given)}

    @property
    def running_vm(self) -> BuildVm | None:
        """The VM of the active build. Only this one takes capacity."""
        return self.vm if self.active and self.active.stage != "sandbox" else None

    @property
    def layer_uses(self) -> dict[str, LayerUse]:
        uses = [LayerUse.of(each.origin) for each in self.operations if each.origin]
        if self.active and self.active.stage in ("capture", "store"):
            uses.append(LayerUse(self.active.layer_id, family_of(self.active), stored=False))
        return {use.id: use for use in uses}


def options_of(build: Pending) -> BuildOptions:
    assert isinstance(build.options, BuildOptions), "a template's operations are all builds"
    return build.options


def vm_id_of(operation_id: str) -> str:
    """The id by which a worker knows the build's VM, and under which its `args` are stored."""
    return sibling_id(Kind.BUILD_VM, operation_id)


def family_of(build: Pending) -> str:
    return build.origin.family if build.origin else vm_id_of(build.id)


def evolve(template: Template | None, event: events.Event, at: datetime) -> Template:
    if isinstance(event, events.TemplateCreated):
        return Template(id=event.template_id, tenant_id=event.tenant_id, name=event.name, version=1)
    assert template is not None, "a stream opens with template.created"
    template = replace(template, version=template.version + 1)
    match event:
        case events.TemplateVersionAdded():
            added = Version(event.snapshot_id, dict.fromkeys(event.tags, template.version))
            versions = (*template.versions, added)
            return replace(template, versions=versions, pool_size=event.pool_size)
        case events.TemplateChanged():
            versions = tuple(_changed(each, event, template.version) for each in template.versions)
            return replace(template, versions=versions, pool_size=event.pool_size)
        case events.TemplateVersionRemoved():
            versions = tuple(each for each in template.versions if each.id != event.snapshot_id)
            return replace(
                template, versions=versions, pool_size=template.pool_size if versions else 0
            )
        case events.BuildPlaced():
            vm_id = vm_id_of(template.operations[0].id)
            return replace(
                template, vm=BuildVm(vm_id, event.worker_id, event.epoch, template.version)
            )
        case events.BuildUnplaced():
            return _new_order(template).with_first(
                started_at=None, stage="worker", fetches=0, requeued_at=at
            )
        case events.BuildFetching():
            fetches = template.operations[0].fetches + 1
            return template.with_first(started_at=at, stage="fetch", fetches=fetches)
        case events.BuildFetched():
            return _new_order(template).with_first(started_at=at, stage="worker")
        case events.BuildReady():
            return _new_order(template).with_first(started_at=at, stage="capture")
        case events.BuildCaptured():
            return template.with_first(started_at=at, stage="store", capture=event.capture)
        case events.OperationRequested():
            return template.with_requested(event, at)
        case events.OperationStarted():
            captures_sandbox = options_of(template.operations[0]).sandbox_id is not None
            return template.with_first(
                started_at=at, stage="sandbox" if captures_sandbox else "worker"
            )
        case events.OperationSucceeded() | events.OperationFailed() | events.OperationCanceled():
            return _ended(template, event.operation_id, at)
    raise ValueError(f"{event.type} does not belong in a template's stream")


def _changed(version: Version, event: events.TemplateChanged, stream_version: int) -> Version:
    if event.untags:
        return Version(version.id, {t: at for t, at in version.tagged.items() if t != event.tag})
    if event.tag and version.id == event.snapshot_id:
        return Version(version.id, version.tagged | {event.tag: stream_version})
    return version


def _ended(template: Template, operation_id: str, at: datetime) -> Template:
    if template.operations[0].id != operation_id:
        return template.without(operation_id)
    rest = _new_order(template).without(operation_id)
    # The next build's wait for a worker begins now, however long it stood behind this one.
    return rest.with_first(requeued_at=at) if rest.operations else rest


def _new_order(template: Template) -> Template:
    """Raises the rank of the order for the build's VM, which makes the controller send it."""
    if vm := template.running_vm:
        return replace(template, vm=replace(vm, order_version=template.version))
    return template

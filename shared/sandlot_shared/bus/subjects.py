"""The names of subjects, streams and consumers, and who may use which."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Subjects:
    region: str

    def event(self, type: str = ">") -> str:
        return f"sandlot.{self.region}.events.{type}"

    def stored_event(self, type: str = ">") -> str:
        """JetStream repeats each event here once it has stored it."""
        return f"sandlot.{self.region}.stored.{type}"

    def orders(self, worker_id: str = "*") -> str:
        return f"sandlot.{self.region}.orders.{worker_id}"

    def reports(self, worker_id: str = "*") -> str:
        return f"sandlot.{self.region}.reports.{worker_id}"

    def transfers(self, worker_id: str = "*") -> str:
        """Orders for the snapshotter beside a worker."""
        return f"sandlot.{self.region}.transfers.{worker_id}"

    def transfer_reports(self, worker_id: str = "*") -> str:
        return f"sandlot.{self.region}.transfer-reports.{worker_id}"

    def activity(self, worker_id: str = "*") -> str:
        return f"sandlot.{self.region}.activity.{worker_id}"

    def secrets(self, worker_id: str = "*") -> str:
        """A worker asks with a sandbox's id, and gets its secrets sealed to the worker's key."""
        return f"sandlot.{self.region}.secrets.{worker_id}"

    def heartbeats(self, worker_id: str = "*") -> str:
        return f"sandlot.{self.region}.heartbeats.{worker_id}"

    @property
    def ping(self) -> str:
        """A scheduler answers here once it has started."""
        return f"sandlot.{self.region}.ping"

    @property
    def peer_questions(self) -> str:
        """Only what lies under `peers` crosses to other regions."""
        return f"sandlot.{self.region}.peers.questions"

    def peer_answers(self, asker: str = ">") -> str:
        return f"sandlot.{self.region}.peers.answers.{asker}"

    def tenant_events(self, token: str, rest: str = ">") -> str:
        """In the tenants' account. `rest` is the event's subject and then its type."""
        return f"sandlot.{self.region}.tenants.{token}.{rest}"

    def tenant_stream(self, reader: str) -> str:
        """`reader` is the tenant's id, and a new name after each revocation."""
        return f"sandlot-{self.region}-tenant-{reader}"

    def inbox(self, client: str) -> str:
        return f"_INBOX_{self.region}_{client}"

    @property
    def event_stream(self) -> str:
        return f"sandlot-{self.region}-events"

    @property
    def order_stream(self) -> str:
        return f"sandlot-{self.region}-orders"

    @property
    def report_stream(self) -> str:
        return f"sandlot-{self.region}-reports"

    @property
    def activity_stream(self) -> str:
        return f"sandlot-{self.region}-activity"

    @property
    def transfer_stream(self) -> str:
        return f"sandlot-{self.region}-transfers"

    @property
    def transfer_report_stream(self) -> str:
        return f"sandlot-{self.region}-transfer-reports"


SCHEDULER = "scheduler"
# The event stream's consumers and the type that each takes. NATS 2.9 allows one filter for each.
EVENT_CONSUMERS = {SCHEDULER: "operation.requested", f"{SCHEDULER}-cancels": "operation.canceled"}
API = "api"
_PEER_SUBJECTS = "sandlot.*.peers.>"


def worker_name(worker_id: str) -> str:
    """The name of a worker's consumer and of its inbox."""
    return f"worker-{worker_id}"


def snapshotter_name(worker_id: str) -> str:
    return f"snapshotter-{worker_id}"


def sender(subject: str) -> str:
    """The worker behind a report or a heartbeat. NATS lets it publish only under its own id."""
    return subject.rpartition(".")[2]


@dataclass(frozen=True)
class Permissions:
    publish: list[str]
    subscribe: list[str]


def api_permissions(region: str) -> Permissions:
    subjects = Subjects(region)
    return Permissions(
        publish=[subjects.event(), subjects.ping, _PEER_SUBJECTS],
        subscribe=[
            *(subjects.stored_event(), f"{subjects.inbox(API)}.>"),
            *(subjects.peer_questions, subjects.peer_answers()),
        ],
    )


def leaf_permissions() -> Permissions:
    """For the leaf-node link from one region's NATS to another's."""
    return Permissions(publish=[_PEER_SUBJECTS], subscribe=[_PEER_SUBJECTS])


def scheduler_permissions(region: str) -> Permissions:
    # A scheduler replies to every worker's inbox, and no narrower wildcard matches those.
    return Permissions(
        publish=[">"],
        subscribe=[f"sandlot.{region}.>", f"{Subjects(region).inbox(SCHEDULER)}.>"],
    )


def tenant_permissions(region: str, reader: str) -> Permissions:
    """A tenant may read its own stream, through consumers that it creates."""
    subjects = Subjects(region)
    stream = subjects.tenant_stream(reader)
    verbs = ("CREATE", "DURABLE.CREATE", "INFO", "DELETE", "MSG.NEXT")
    return Permissions(
        publish=[
            *(f"$JS.API.CONSUMER.{verb}.{stream}.>" for verb in verbs),
            *(f"$JS.API.CONSUMER.{verb}.{stream}" for verb in ("CREATE", "LIST", "NAMES")),
            *(f"$JS.API.STREAM.INFO.{stream}", f"$JS.ACK.{stream}.>", f"$JS.FC.{stream}.>"),
        ],
        subscribe=[f"{subjects.inbox(reader)}.>"],
    )


def worker_permissions(region: str, worker_id: str) -> Permissions:
    subjects = Subjects(region)
    kinds = (subjects.reports, subjects.heartbeats, subjects.activity, subjects.secrets)
    own = [subject(worker_id) for subject in kinds]
    return _consumer_permissions(subjects, worker_name(worker_id), subjects.order_stream, own)


def snapshotter_permissions(region: str, worker_id: str) -> Permissions:
    subjects = Subjects(region)
    own = [subjects.transfer_reports(worker_id)]
    return _consumer_permissions(
        subjects, snapshotter_name(worker_id), subjects.transfer_stream, own
    )


def _consumer_permissions(
    subjects: Subjects, name: str, stream: str, own: list[str]
) -> Permissions:
    """The holder may publish to `own` and pull from its consumer, but can create no consumer."""
    return Permissions(
        publish=[*own, f"$JS.API.CONSUMER.MSG.NEXT.{stream}.{name}", f"$JS.ACK.{stream}.{name}.>"],
        subscribe=[f"{subjects.inbox(name)}.>"],
    )

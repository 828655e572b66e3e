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

    def expected(self, worker_id: str) -> str:
        """Hints of orders to come. No stream keeps them."""
        return f"sandlot.{self.region}.expected.{worker_id}"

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
    def appended(self) -> str:
        """Tells the relay that there are new events."""
        return f"sandlot.{self.region}.appended"

    @property
    def ping(self) -> str:
        """A scheduler answers here once it is at work."""
        return f"sandlot.{self.region}.ping"

    @property
    def peer_questions(self) -> str:
        """Only what lies under `peers` crosses to other regions."""
        return f"sandlot.{self.region}.peers.questions"

    def peer_answers(self, asker: str = ">") -> str:
        return f"sandlot.{self.region}.peers.answers.{asker}"

    def tenant_events(self, token: str, rest: str = ">") -> str:
        """In the tenants' account. The rest is the sandbox's id, and the type."""
        return f"sandlot.{self.region}.tenants.{token}.{rest}"

    def tenant_stream(self, tenant_id: str) -> str:
        return f"sandlot-{self.region}-tenant-{tenant_id}"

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
API = "api"
_OF_PEERS = "sandlot.*.peers.>"


def worker_name(worker_id: str) -> str:
    """Of its consumer and of its inbox."""
    return f"worker-{worker_id}"


def snapshotter_name(worker_id: str) -> str:
    return f"snapshotter-{worker_id}"


def sender(subject: str) -> str:
    """The worker behind a report or a heartbeat. Its credentials let it use no other's subject."""
    return subject.rpartition(".")[2]


@dataclass(frozen=True)
class Permissions:
    publish: list[str]
    subscribe: list[str]


def api_permissions(region: str) -> Permissions:
    subjects = Subjects(region)
    return Permissions(
        publish=[subjects.appended, subjects.ping, _OF_PEERS],
        subscribe=[
            *(subjects.stored_event(), f"{subjects.inbox(API)}.>"),
            *(subjects.peer_questions, subjects.peer_answers()),
        ],
    )


def leaf_permissions() -> Permissions:
    """Of the link from one region's NATS to another's."""
    return Permissions(publish=[_OF_PEERS], subscribe=[_OF_PEERS])


def scheduler_permissions(region: str) -> Permissions:
    # It answers into the inbox of any worker, and those cannot be matched by a wildcard.
    return Permissions(
        publish=[">"],
        subscribe=[f"sandlot.{region}.>", f"{Subjects(region).inbox(SCHEDULER)}.>"],
    )


def tenant_permissions(region: str, tenant_id: str) -> Permissions:
    """It may read its own stream, through consumers of its own making."""
    subjects = Subjects(region)
    stream = subjects.tenant_stream(tenant_id)
    verbs = ("CREATE", "DURABLE.CREATE", "INFO", "DELETE", "MSG.NEXT")
    return Permissions(
        publish=[
            *(f"$JS.API.CONSUMER.{verb}.{stream}.>" for verb in verbs),
            *(f"$JS.API.CONSUMER.{verb}.{stream}" for verb in ("CREATE", "LIST", "NAMES")),
            *(f"$JS.API.STREAM.INFO.{stream}", f"$JS.ACK.{stream}.>", f"$JS.FC.{stream}.>"),
        ],
        subscribe=[f"{subjects.inbox(tenant_id)}.>"],
    )


def worker_permissions(region: str, worker_id: str) -> Permissions:
    subjects = Subjects(region)
    kinds = (subjects.reports, subjects.heartbeats, subjects.activity, subjects.secrets)
    own = [subject(worker_id) for subject in kinds]
    follower = _follower(subjects, worker_name(worker_id), subjects.order_stream, own)
    return Permissions(follower.publish, [*follower.subscribe, subjects.expected(worker_id)])


def snapshotter_permissions(region: str, worker_id: str) -> Permissions:
    subjects = Subjects(region)
    own = [subjects.transfer_reports(worker_id)]
    return _follower(subjects, snapshotter_name(worker_id), subjects.transfer_stream, own)


def _follower(subjects: Subjects, name: str, stream: str, own: list[str]) -> Permissions:
    """It may pull from its own consumer, and can create none."""
    return Permissions(
        publish=[*own, f"$JS.API.CONSUMER.MSG.NEXT.{stream}.{name}", f"$JS.ACK.{stream}.{name}.>"],
        subscribe=[f"{subjects.inbox(name)}.>"],
    )

"""The events of a batch's stream."""

from sandlot_shared.domain.events.base import BaseEvent


class BatchRequested(BaseEvent, frozen=True, tag="batch.requested"):
    """A batch of creates is accepted. It opens the batch's history."""

    batch_id: str
    tenant_id: str


BatchEvent = BatchRequested

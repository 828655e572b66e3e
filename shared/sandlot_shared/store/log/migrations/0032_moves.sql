-- A projection: this region's copies of sandboxes that other regions own.
CREATE TABLE replicas (
    id text COLLATE "C" PRIMARY KEY,
    tenant_id text NOT NULL,
    -- The owner. Null once the replica is dropped, or has become the sandbox.
    region text,
    is_moving boolean NOT NULL,
    is_copying boolean NOT NULL,
    document jsonb NOT NULL
);
CREATE INDEX replicas_of_region ON replicas (region, id) WHERE region IS NOT NULL;
CREATE INDEX replicas_copying ON replicas (id) WHERE is_copying;
CREATE TRIGGER replicas_stay_removed AFTER INSERT ON replicas
    FOR EACH ROW EXECUTE FUNCTION refuse_removed();

-- Other regions poll these events.
CREATE INDEX events_arrivals ON events (position) WHERE type = 'sandbox.arrived';

-- Plain state.

-- For each of this region's sandboxes, the one region that may have a replica of it.
CREATE TABLE replications (
    sandbox_id text COLLATE "C" PRIMARY KEY,
    tenant_id text NOT NULL,
    region text NOT NULL,
    -- The sandbox's, at the last change of what is offered.
    version integer NOT NULL,
    due_at timestamptz NOT NULL,
    failures integer NOT NULL DEFAULT 0
);
CREATE INDEX replications_due ON replications (due_at);

-- The highest claim that another region has made to each sandbox.
CREATE TABLE sandbox_claims (
    sandbox_id text COLLATE "C" PRIMARY KEY,
    tenant_id text NOT NULL,
    ownership_epoch integer NOT NULL,
    region text COLLATE "C" NOT NULL
);

CREATE TABLE peer_regions (
    name text PRIMARY KEY,
    -- How far its claims have been read, and in which of its databases.
    position bigint NOT NULL DEFAULT 0,
    database_id text,
    -- The id that this database had then. After a restore it has another.
    heard_by text,
    is_lost boolean NOT NULL DEFAULT false,
    -- Set while an operator's declaration waits out the region's silence.
    is_suspected boolean NOT NULL DEFAULT false
);

-- What sandboxes did in other regions. It is never folded, metered, relayed or delivered.
CREATE TABLE imported_events (
    -- From the same numbers as this region's own events, which puts the two in one order.
    position bigint NOT NULL,
    stream_id text COLLATE "C" NOT NULL,
    subject text COLLATE "C" NOT NULL,
    version integer NOT NULL,
    tenant_id text NOT NULL,
    type text NOT NULL,
    schema_version smallint NOT NULL,
    operation_id text,
    at timestamptz NOT NULL,
    traceparent text,
    is_retired boolean NOT NULL,
    data jsonb NOT NULL,
    actor text,
    -- Where it happened, and the region from which it was read.
    origin_region text NOT NULL,
    origin_position bigint NOT NULL,
    via_region text NOT NULL,
    via_position bigint NOT NULL,
    PRIMARY KEY (subject, origin_region, origin_position)
);
CREATE INDEX imported_events_of_subject ON imported_events (subject, position);
CREATE INDEX imported_events_of_stream ON imported_events (stream_id, position);
CREATE INDEX imported_events_of_operation ON imported_events (operation_id)
    WHERE operation_id IS NOT NULL;
CREATE INDEX imported_activity_age ON imported_events (at) WHERE version = 0;

-- A name is still found in the region that its sandbox has left.
CREATE INDEX sandboxes_departed ON sandboxes (tenant_id, name)
    WHERE document->>'departure' IS NOT NULL;

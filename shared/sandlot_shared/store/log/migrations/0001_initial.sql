-- One row: this database's identity, and how far the relay has come.
CREATE TABLE cell (
    single boolean PRIMARY KEY DEFAULT true CHECK (single),
    database_id text NOT NULL DEFAULT gen_random_uuid()::text,
    region text NOT NULL,
    numbered_position bigint NOT NULL DEFAULT 0,
    published_position bigint NOT NULL DEFAULT 0
);

-- The record.

CREATE TABLE events (
    stream_id text COLLATE "C" NOT NULL,
    version integer NOT NULL,
    insertion bigint GENERATED ALWAYS AS IDENTITY,
    position bigint,
    tenant_id text NOT NULL,
    type text NOT NULL,
    schema_version smallint NOT NULL,
    operation_id text,
    at timestamptz NOT NULL,
    traceparent text,
    data jsonb NOT NULL,
    CONSTRAINT events_stream_version PRIMARY KEY (stream_id, version)
);
CREATE INDEX events_unnumbered ON events (insertion) WHERE position IS NULL;
CREATE UNIQUE INDEX events_position ON events (position) WHERE position IS NOT NULL;
CREATE INDEX events_of_tenant ON events (tenant_id, position) WHERE position IS NOT NULL;

CREATE FUNCTION refuse_change() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE 'events are insert-only';
END $$;

CREATE TRIGGER events_stay
    BEFORE DELETE OR TRUNCATE OR UPDATE OF
        stream_id, version, insertion, tenant_id, type, schema_version, operation_id, at,
        traceparent, data
    ON events FOR EACH STATEMENT EXECUTE FUNCTION refuse_change();
CREATE TRIGGER events_are_numbered_once
    BEFORE UPDATE OF position ON events
    FOR EACH ROW WHEN (OLD.position IS NOT NULL) EXECUTE FUNCTION refuse_change();

-- Numbers committed events, notes what the caller has published, and returns what comes next.
-- A sequence would not do: 11 can commit before 10, and a reader at 11 would never see 10.
CREATE FUNCTION relay_events(published bigint, most integer) RETURNS SETOF events
LANGUAGE plpgsql AS $$
DECLARE
    here cell;
    numbered bigint;
BEGIN
    -- Held until commit, so positions become visible in order even with several relays.
    PERFORM pg_advisory_xact_lock(hashtext('sandlot.relay'));
    SELECT * INTO here FROM cell;
    UPDATE events SET position = here.numbered_position + fresh.place
    FROM (
        SELECT stream_id, version, row_number() OVER (ORDER BY insertion) AS place
        FROM events WHERE position IS NULL ORDER BY insertion LIMIT most
    ) AS fresh
    WHERE (events.stream_id, events.version) = (fresh.stream_id, fresh.version);
    GET DIAGNOSTICS numbered = ROW_COUNT;
    published := greatest(least(published, here.numbered_position), here.published_position);
    IF numbered > 0 OR published > here.published_position THEN
        UPDATE cell
        SET numbered_position = numbered_position + numbered, published_position = published;
    END IF;
    RETURN QUERY SELECT * FROM events WHERE position > published ORDER BY position LIMIT most;
END $$;

-- Projections: they commit with their events, and can be rebuilt from them.

CREATE TABLE sandboxes (
    id text COLLATE "C" PRIMARY KEY,
    tenant_id text NOT NULL,
    name text,
    state text NOT NULL,
    metadata jsonb NOT NULL,
    created_at timestamptz NOT NULL,
    reserved_on text,
    waiting_since timestamptz,
    active_since timestamptz,
    document jsonb NOT NULL
);
CREATE UNIQUE INDEX sandboxes_name ON sandboxes (tenant_id, name)
    WHERE state <> 'deleted' AND name IS NOT NULL;
CREATE INDEX sandboxes_of_tenant ON sandboxes (tenant_id, created_at, id);
CREATE INDEX sandboxes_live_of_tenant ON sandboxes (tenant_id, created_at, id)
    WHERE state <> 'deleted';
CREATE INDEX sandboxes_of_worker ON sandboxes (reserved_on) WHERE reserved_on IS NOT NULL;
CREATE INDEX sandboxes_waiting ON sandboxes (waiting_since) WHERE waiting_since IS NOT NULL;
CREATE INDEX sandboxes_active ON sandboxes (active_since) WHERE active_since IS NOT NULL;

CREATE TABLE operations (
    id text PRIMARY KEY,
    tenant_id text NOT NULL,
    document jsonb NOT NULL
);

CREATE TABLE capacity (
    worker_id text PRIMARY KEY,
    slots_used integer NOT NULL,
    memory_used_mib bigint NOT NULL
);

-- Plain state.

CREATE TABLE tenants (
    id text PRIMARY KEY,
    name text NOT NULL UNIQUE,
    created_at timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE api_keys (
    id text PRIMARY KEY,
    tenant_id text NOT NULL REFERENCES tenants,
    hash bytea NOT NULL UNIQUE,
    created_at timestamptz NOT NULL DEFAULT now(),
    revoked_at timestamptz
);

CREATE TABLE sandbox_env (
    sandbox_id text PRIMARY KEY,
    sealed bytea NOT NULL
);

CREATE TABLE idempotency_keys (
    tenant_id text NOT NULL,
    key text NOT NULL,
    fingerprint text NOT NULL,
    operation_id text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (tenant_id, key)
);
CREATE INDEX idempotency_keys_age ON idempotency_keys (created_at);

CREATE TABLE workers (
    id text PRIMARY KEY,
    status jsonb NOT NULL,
    live_until timestamptz NOT NULL
);

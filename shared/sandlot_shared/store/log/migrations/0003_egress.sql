-- What happens inside sandboxes. It shares the positions of `events`, and only it expires.
CREATE TABLE activity (
    -- The worker's, so that a batch that is delivered twice is stored once.
    id text PRIMARY KEY,
    stream_id text COLLATE "C" NOT NULL,
    insertion bigint NOT NULL DEFAULT nextval('events_insertion_seq'),
    position bigint,
    tenant_id text NOT NULL,
    type text NOT NULL,
    schema_version smallint NOT NULL,
    at timestamptz NOT NULL,
    data jsonb NOT NULL
);
CREATE INDEX activity_unnumbered ON activity (insertion) WHERE position IS NULL;
CREATE UNIQUE INDEX activity_position ON activity (position) WHERE position IS NOT NULL;
CREATE INDEX activity_of_tenant ON activity (tenant_id, position) WHERE position IS NOT NULL;
CREATE INDEX activity_of_sandbox ON activity (stream_id, position) WHERE position IS NOT NULL;
CREATE INDEX activity_age ON activity (at);

CREATE VIEW history AS
    SELECT stream_id, version, position, tenant_id, type, schema_version, operation_id, at,
        traceparent, data
    FROM events
    UNION ALL
    SELECT stream_id, 0, position, tenant_id, type, schema_version, NULL, at, NULL, data
    FROM activity;

-- Numbers what is committed, notes what the caller has published, and returns what comes next.
-- A sequence would not do: 11 can commit before 10, and a reader at 11 would never see 10.
DROP FUNCTION relay_events;
CREATE FUNCTION relay_events(published bigint, most integer) RETURNS SETOF history
LANGUAGE plpgsql AS $$
DECLARE
    here cell;
    numbered bigint;
BEGIN
    -- Held until commit, so positions become visible in order even with several relays.
    PERFORM pg_advisory_xact_lock(hashtext('sandlot.relay'));
    SELECT * INTO here FROM cell;
    WITH fresh AS (
        SELECT insertion, here.numbered_position + row_number() OVER (ORDER BY insertion) AS place
        FROM (
            (SELECT insertion FROM events WHERE position IS NULL ORDER BY insertion LIMIT most)
            UNION ALL
            (SELECT insertion FROM activity WHERE position IS NULL ORDER BY insertion LIMIT most)
        ) AS unnumbered
    ), of_events AS (
        UPDATE events SET position = place FROM fresh
        WHERE position IS NULL AND events.insertion = fresh.insertion
    ), of_activity AS (
        UPDATE activity SET position = place FROM fresh
        WHERE position IS NULL AND activity.insertion = fresh.insertion
    )
    SELECT count(*) INTO numbered FROM fresh;
    published := greatest(least(published, here.numbered_position), here.published_position);
    IF numbered > 0 OR published > here.published_position THEN
        UPDATE cell
        SET numbered_position = numbered_position + numbered, published_position = published;
    END IF;
    RETURN QUERY SELECT * FROM history WHERE position > published ORDER BY position LIMIT most;
END $$;

-- Plain state.

CREATE TABLE secrets (
    tenant_id text NOT NULL REFERENCES tenants,
    name text COLLATE "C" NOT NULL,
    sealed bytea NOT NULL,
    version integer NOT NULL DEFAULT 1,
    created_at timestamptz NOT NULL DEFAULT now(),
    updated_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (tenant_id, name)
);

CREATE TABLE host_lists (
    name text PRIMARY KEY,
    entries text[] NOT NULL
);

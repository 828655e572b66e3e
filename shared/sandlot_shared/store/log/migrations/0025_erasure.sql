-- One row for each tenant that is being erased, or has been. It stays, so that no other region can
-- bring the tenant back.
CREATE TABLE erasures (
    tenant_id text PRIMARY KEY,
    name text NOT NULL,
    actor text,
    requested_at timestamptz NOT NULL DEFAULT now(),
    -- When its rows were deleted, and when the object store was found empty.
    purged_at timestamptz,
    finished_at timestamptz,
    due_at timestamptz DEFAULT now(),
    error text
);

-- Streams whose events were deleted, until no worker can still hold a VM of theirs.
CREATE TABLE removed_streams (
    id text COLLATE "C" PRIMARY KEY,
    removed_at timestamptz NOT NULL DEFAULT now()
);

CREATE OR REPLACE VIEW active_keys AS
    SELECT id, tenant_id, hash, scopes, expires_at, last_used_at FROM api_keys
    WHERE revoked_at IS NULL AND (expires_at IS NULL OR expires_at > now())
        AND NOT EXISTS (SELECT FROM erasures WHERE erasures.tenant_id = api_keys.tenant_id);

-- Events stay insert-only, with one exception: whole streams can be deleted once their removal, or
-- their tenant's, is on record.
DROP TRIGGER events_stay ON events;
CREATE TRIGGER events_stay
    BEFORE TRUNCATE OR UPDATE OF
        stream_id, version, insertion, tenant_id, type, schema_version, operation_id, at,
        traceparent, data, subject
    ON events FOR EACH STATEMENT EXECUTE FUNCTION refuse_change();

CREATE FUNCTION check_deletion() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (
        SELECT FROM (SELECT DISTINCT stream_id, tenant_id FROM deleted) AS stream
        WHERE EXISTS (SELECT FROM events WHERE events.stream_id = stream.stream_id) OR NOT (
            EXISTS (SELECT FROM removed_streams WHERE id = stream.stream_id) OR EXISTS (
                SELECT FROM erasures
                WHERE erasures.tenant_id = stream.tenant_id AND purged_at IS NOT NULL
            )
        )
    ) THEN
        RAISE 'events are insert-only';
    END IF;
    RETURN NULL;
END $$;

CREATE TRIGGER events_go_only_on_record AFTER DELETE ON events REFERENCING OLD TABLE AS deleted
    FOR EACH STATEMENT EXECUTE FUNCTION check_deletion();

-- A request that was under way during a removal would pass the version check, since the stream is
-- empty again. Its append has to insert the resource's row anew, which this refuses.
CREATE FUNCTION refuse_removed() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    -- A purge holds this lock until it commits.
    PERFORM pg_advisory_xact_lock_shared(hashtext('sandlot.erasure'), hashtext(NEW.tenant_id));
    PERFORM require(
        NOT EXISTS (SELECT FROM removed_streams WHERE id = NEW.id) AND NOT EXISTS (
            SELECT FROM erasures WHERE tenant_id = NEW.tenant_id AND purged_at IS NOT NULL
        ),
        'is_not_removed'
    );
    RETURN NULL;
END $$;

CREATE TRIGGER sandboxes_stay_removed AFTER INSERT ON sandboxes
    FOR EACH ROW EXECUTE FUNCTION refuse_removed();
CREATE TRIGGER snapshots_stay_removed AFTER INSERT ON snapshots
    FOR EACH ROW EXECUTE FUNCTION refuse_removed();
CREATE TRIGGER templates_stay_removed AFTER INSERT ON templates
    FOR EACH ROW EXECUTE FUNCTION refuse_removed();

-- Usage. The scheduler fills these from the history, and they outlive it.

-- How far each tenant's events, and its CPU samples, have been added up.
CREATE TABLE usage_cursors (
    tenant_id text PRIMARY KEY,
    -- Null until the first event is. Migrated events have negative positions.
    position bigint,
    cpu_position bigint NOT NULL DEFAULT 0,
    -- Samples from before this may have expired before there was a place to keep them.
    cpu_whole_since timestamptz
);
INSERT INTO usage_cursors (tenant_id, cpu_whole_since)
SELECT id, coalesce((SELECT min(at) FROM activity WHERE tenant_id = tenants.id AND position > 0), now())
FROM tenants WHERE expired_position > 0;

-- A subject is a sandbox with its snapshots, a template, or a snapshot that no sandbox made.
CREATE TABLE usage_meters (
    subject text COLLATE "C" PRIMARY KEY,
    tenant_id text NOT NULL,
    is_sandbox boolean NOT NULL,
    metadata jsonb NOT NULL,
    position bigint NOT NULL,
    -- These two are null once its history is removed.
    meter jsonb,
    -- The time of its last event, if all of it is deleted.
    ended_at timestamptz
);
CREATE INDEX usage_meters_ended ON usage_meters (ended_at) WHERE ended_at IS NOT NULL;

-- What a subject held from one time to another. A span that goes on ends at infinity.
CREATE TABLE usage_spans (
    tenant_id text NOT NULL,
    subject text COLLATE "C" NOT NULL,
    since timestamptz NOT NULL,
    until timestamptz NOT NULL,
    cpus integer NOT NULL,
    memory_mib bigint NOT NULL,
    stored_bytes bigint NOT NULL
);
CREATE INDEX usage_spans_by_end ON usage_spans (tenant_id, until, since);

-- The samples of one day in UTC. The arrays are read only for a day that a period cuts through.
CREATE TABLE usage_cpu (
    tenant_id text NOT NULL,
    day date NOT NULL,
    subject text COLLATE "C" NOT NULL,
    seconds numeric NOT NULL,
    sampled_at timestamptz[] NOT NULL,
    samples numeric[] NOT NULL,
    PRIMARY KEY (tenant_id, day, subject)
);

ALTER TABLE tenants
    -- The highest position of its events that retention has removed.
    ADD removed_position bigint NOT NULL DEFAULT 0,
    -- Above every horizon that a reader was given before the last removal.
    ADD removed_horizon bigint NOT NULL DEFAULT 0;

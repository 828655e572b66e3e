ALTER TABLE events
    -- The sandbox that an event of another stream concerns. Null means the stream's own id.
    ADD subject text COLLATE "C",
    -- A retired event stays in the history as it is stored, and is never decoded or folded.
    ADD is_retired boolean NOT NULL DEFAULT false;
-- Set for the log and the egress of a build.
ALTER TABLE activity ADD operation_id text;

DROP TRIGGER events_stay ON events;
CREATE TRIGGER events_stay
    BEFORE DELETE OR TRUNCATE OR UPDATE OF
        stream_id, version, insertion, tenant_id, type, schema_version, operation_id, at,
        traceparent, data, subject
    ON events FOR EACH STATEMENT EXECUTE FUNCTION refuse_change();

-- These leave out unnumbered rows, so an append does not pay for them.
CREATE INDEX events_of_subject ON events (coalesce(subject, stream_id), position)
    WHERE position IS NOT NULL;
CREATE INDEX events_of_operation ON events (operation_id, position)
    WHERE operation_id IS NOT NULL AND position IS NOT NULL;
CREATE INDEX activity_of_operation ON activity (operation_id, position)
    WHERE operation_id IS NOT NULL AND position IS NOT NULL;

CREATE INDEX operations_of_target ON operations ((document->>'target_id'));
CREATE INDEX operations_unfinished ON operations (tenant_id)
    WHERE document->>'finished_at' IS NULL;

DROP FUNCTION relay_events;

-- Subscribers see only positive positions. An event at a negative one carries migrated state.
CREATE OR REPLACE VIEW history AS
    SELECT stream_id, version, position, tenant_id, type, schema_version, operation_id, at,
        traceparent, data, coalesce(subject, stream_id) AS subject, is_retired
    FROM events
    UNION ALL
    SELECT stream_id, 0, position, tenant_id, type, schema_version, operation_id, at,
        NULL, data, stream_id, false
    FROM activity;

-- Gives committed events and activity their positions, and returns how many it numbered.
-- A sequence would not do: 11 can commit before 10, and a reader at 11 would never see 10.
-- Given a tenant, it does nothing unless some of that tenant's rows are unnumbered.
--
-- Planning takes longer than running, so one plan is kept. It must not be a scan, which suits only
-- the empty tables of a new database. The cost that forbids a scan would otherwise set off the JIT.
CREATE FUNCTION number_events(most integer, tenant text) RETURNS integer LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
DECLARE
    newest bigint;
    numbered integer;
BEGIN
    -- The order keeps this on the small indexes of unnumbered rows.
    IF coalesce(
        (SELECT insertion FROM events
            WHERE position IS NULL AND tenant_id = coalesce(tenant, tenant_id)
            ORDER BY insertion LIMIT 1),
        (SELECT insertion FROM activity
            WHERE position IS NULL AND tenant_id = coalesce(tenant, tenant_id)
            ORDER BY insertion LIMIT 1)
    ) IS NULL THEN
        RETURN 0;
    END IF;
    -- Held until commit, so positions become visible in order even with several callers.
    PERFORM pg_advisory_xact_lock(hashtext('sandlot.relay'));
    SELECT numbered_position INTO newest FROM cell;
    WITH fresh AS (
        SELECT insertion, newest + row_number() OVER (ORDER BY insertion) AS place
        FROM (
            (SELECT insertion FROM events WHERE position IS NULL ORDER BY insertion LIMIT most)
            UNION ALL
            (SELECT insertion FROM activity WHERE position IS NULL ORDER BY insertion LIMIT most)
        ) AS unnumbered
        ORDER BY insertion LIMIT most
    ), of_events AS (
        UPDATE events SET position = place FROM fresh
        WHERE position IS NULL AND events.insertion = fresh.insertion
    ), of_activity AS (
        UPDATE activity SET position = place FROM fresh
        WHERE position IS NULL AND activity.insertion = fresh.insertion
    )
    SELECT count(*) INTO numbered FROM fresh;
    IF numbered > 0 THEN
        UPDATE cell SET numbered_position = newest + numbered;
    END IF;
    RETURN numbered;
END $$;

-- The relay's read, in one round trip: numbers, and returns what follows the published position.
CREATE FUNCTION pending_events(most integer) RETURNS SETOF history LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
DECLARE
    published bigint;
BEGIN
    PERFORM number_events(most, NULL);
    SELECT published_position INTO published FROM cell;
    RETURN QUERY SELECT * FROM history WHERE position > published ORDER BY position LIMIT most;
END $$;

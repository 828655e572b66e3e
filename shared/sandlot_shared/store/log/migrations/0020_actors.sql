-- The id of the key whose call caused the event. Null if no call did.
ALTER TABLE events ADD actor text;
ALTER TABLE activity ADD actor text;
-- The key that asked for the command. Its start and its exit name that key.
ALTER TABLE commands ADD actor text;

CREATE TRIGGER actors_stay BEFORE UPDATE OF actor ON events
    FOR EACH STATEMENT EXECUTE FUNCTION refuse_change();

-- These leave out unnumbered rows, so an append does not pay for them.
CREATE INDEX events_of_actor ON events (actor, position)
    WHERE actor IS NOT NULL AND position IS NOT NULL;
CREATE INDEX activity_of_actor ON activity (actor, position)
    WHERE actor IS NOT NULL AND position IS NOT NULL;

CREATE OR REPLACE VIEW history AS
    SELECT stream_id, version, position, tenant_id, type, schema_version, operation_id, at,
        traceparent, data, coalesce(subject, stream_id) AS subject, is_retired, actor
    FROM events
    UNION ALL
    SELECT stream_id, 0, position, tenant_id, type, schema_version, operation_id, at,
        NULL, data, stream_id, false, actor
    FROM activity;

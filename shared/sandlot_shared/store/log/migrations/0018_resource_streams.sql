-- Gives each snapshot and each template a stream of its own.
--
-- Before this, a build and a snapshot's copy were hidden sandboxes, called builders here, and
-- snapshots, versions and tags were events in sandboxes' streams. Those events are retired: they
-- stay in the history as they are, and are no longer folded. The new streams tell the same facts
-- at negative positions, which no subscriber sees.
--
-- This script writes the log. The projections are rebuilt from it in the same transaction.

LOCK TABLE events, activity IN ACCESS EXCLUSIVE MODE;

-- If it is set, this is folded in the place of `data`. Subscribers always get `data`.
ALTER TABLE events ADD upcast jsonb;
-- A key without a fingerprint matches any request.
ALTER TABLE idempotency_keys ALTER fingerprint DROP NOT NULL;

-- As `id_kinds.template_id_of` has it.
CREATE FUNCTION pg_temp.template_id(tenant_id text, name text) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT 'tp' || string_agg(
        substr('abcdefghijklmnopqrstuvwxyz234567', substring(bits FROM n * 5 + 1 FOR 5)::integer + 1, 1),
        '' ORDER BY n
    ) || (SELECT region FROM cell)
    FROM sha256(convert_to(tenant_id, 'UTF8') || '\x00'::bytea || convert_to(name, 'UTF8')) AS digest,
        CAST('x' || encode(substr(digest, 1, 10), 'hex') AS bit(80)) AS bits,
        generate_series(0, 15) AS n
$$;

CREATE FUNCTION pg_temp.interrupted(kind text) RETURNS jsonb LANGUAGE sql IMMUTABLE AS $$
    SELECT jsonb_build_object('failure', jsonb_build_object(
        'cause', 'worker_lost',
        'message', 'an upgrade of Sandlot interrupted this ' || kind || '; run it again'
    ))
$$;


-- 1. Read the old model.

-- A builder's second event requests its create, and its third the build or the copy.
CREATE TEMP TABLE builders ON COMMIT DROP AS
SELECT id, data->'options' AS create_options
FROM sandboxes JOIN events ON (stream_id, version) = (id, 2)
WHERE document->'spec'->'is_builder' = 'true';
ANALYZE builders;

-- The operations that get another target.
CREATE TEMP TABLE moved ON COMMIT DROP AS
SELECT operation_id AS id, stream_id, tenant_id, version, at, kind,
    data->'traceparent' AS traceparent, data->'options' AS options, create_options,
    builders.id IS NOT NULL AND version = 3 AND kind <> 'delete_snapshot' AS owns_builder
FROM events LEFT JOIN builders ON builders.id = stream_id,
    LATERAL (SELECT CASE
        WHEN data->>'kind' = 'delete_snapshot' THEN 'delete_snapshot'
        WHEN data->'options'->>'reason' = 'build' THEN 'build'
        WHEN create_options ? 'foreign' AND version = 3 THEN 'copy'
    END AS kind) AS named
WHERE type = 'operation.requested' AND kind IS NOT NULL;
ANALYZE moved;

-- The last event of each. One that has none yet fails now.
CREATE TEMP TABLE endings ON COMMIT DROP AS
SELECT moved.id, ended.version IS NULL AS is_interrupted,
    coalesce(ended.version, 2147483647) AS version,
    coalesce(ended.at, greatest(now(), moved.at)) AS at,
    coalesce(ended.type, 'operation.failed') AS type,
    coalesce(ended.data, pg_temp.interrupted(kind)) AS data
FROM moved LEFT JOIN events AS ended ON ended.operation_id = moved.id
    AND ended.type IN ('operation.succeeded', 'operation.failed', 'operation.canceled');
ANALYZE endings;

CREATE TEMP TABLE old_templates ON COMMIT DROP AS
SELECT pg_temp.template_id(tenant_id, name) AS id, *
FROM (
    SELECT tenant_id, options->>'template' AS name, min(at) AS created_at
    FROM moved WHERE kind = 'build' GROUP BY 1, 2
) AS names;
ANALYZE old_templates;

-- The versions that still exist, and every tag that each has been given and has not lost.
CREATE TEMP TABLE versions ON COMMIT DROP AS
SELECT old_templates.id AS template_id, sandboxes.tenant_id, (snapshot->>'id') COLLATE "C" AS id,
    (snapshot->>'created_at')::timestamptz AS created_at, snapshot->'tagged_at' AS tagged_at,
    (snapshot->'pool_size')::integer AS pool_size
FROM sandboxes CROSS JOIN jsonb_array_elements(document->'snapshots') AS snapshot
JOIN old_templates
    ON (old_templates.tenant_id, old_templates.name) = (sandboxes.tenant_id, snapshot->>'template');
ANALYZE versions;

-- A template's pool was that of the version which got `latest` last.
CREATE TEMP TABLE pools ON COMMIT DROP AS
SELECT DISTINCT ON (template_id) template_id,
    CASE WHEN tagged_at ? 'latest' THEN pool_size ELSE 0 END AS pool_size
FROM versions ORDER BY template_id, (tagged_at->>'latest')::timestamptz DESC NULLS LAST, id DESC;
ANALYZE pools;

-- The unfinished operations that end now in the streams of real sandboxes. A build from a sandbox
-- cannot go on, since its capture would need an id of its own. If that build was running, the
-- operations behind it fail too, since only a decider can start the next. A restore can stay: it
-- waits for a worker, as it would have done.
CREATE TEMP TABLE interrupted ON COMMIT DROP AS
SELECT pending->>'id' AS id, sandboxes.id AS stream_id, tenant_id,
    (document->'version')::integer
        + row_number() OVER (PARTITION BY sandboxes.id ORDER BY place) AS version,
    CASE WHEN reason = 'build' THEN 'build' ELSE pending->>'kind' END AS kind,
    -- A failure in the sandbox's stream would take back the order of the operation that runs.
    -- So a build that was queued behind another operation leaves the fold altogether.
    NOT is_building AS is_retired
FROM sandboxes,
    jsonb_array_elements(document->'operations') WITH ORDINALITY AS queued (pending, place),
    LATERAL (
        SELECT coalesce(pending->'options'->>'reason', 'caller') AS reason,
            coalesce(document #>> '{operations,0,options,reason}' = 'build', false) AS is_building
    ) AS facts
WHERE document->'spec'->'is_builder' IS DISTINCT FROM 'true'
    AND (reason = 'build' OR (is_building AND NOT (reason = 'worker_lost' AND state = 'failed')));
ANALYZE interrupted;


-- 2. Gather the events of the new streams. A stream is ordered by part, group and step.

CREATE TEMP TABLE fresh (
    stream_id text COLLATE "C",
    tenant_id text,
    type text,
    operation_id text,
    at timestamptz,
    data jsonb,
    step bigint,
    is_news boolean DEFAULT false,
    part integer DEFAULT 0,
    at_of_group timestamptz,
    id_of_group text COLLATE "C"
) ON COMMIT DROP;

-- A snapshot's events keep the order that they had in the sandbox's stream.
CREATE TEMP TABLE old_snapshots ON COMMIT DROP AS
SELECT (snapshot->>'id') COLLATE "C" AS id, events.tenant_id, operation_id, at, version,
    CASE WHEN builders.id IS NULL THEN stream_id END AS sandbox_id,
    (snapshot - 'tagged_at' - 'pool_size') || jsonb_build_object(
        'tenant_id', events.tenant_id,
        'size', spec->'size',
        'made_from', spec->'template',
        'sandbox_id', CASE WHEN builders.id IS NULL THEN stream_id END,
        'template_id', old_templates.id,
        'start', spec->'recipe'->'start',
        'ready', spec->'recipe'->'ready'
    ) AS snapshot
FROM events
JOIN sandboxes ON sandboxes.id = stream_id
CROSS JOIN LATERAL (SELECT data->'snapshot' AS snapshot, document->'spec' AS spec) AS parts
LEFT JOIN builders ON builders.id = stream_id
LEFT JOIN old_templates
    ON (old_templates.tenant_id, old_templates.name) = (events.tenant_id, snapshot->>'template')
WHERE type = 'snapshot.created';
ANALYZE old_snapshots;

INSERT INTO fresh
SELECT id, tenant_id, 'snapshot.created', operation_id, at,
    jsonb_build_object('snapshot', snapshot), version
FROM old_snapshots
UNION ALL
SELECT data->>'snapshot_id', tenant_id, type, operation_id, at, data, version
FROM events WHERE type = 'snapshot.deleted';

INSERT INTO fresh
SELECT snapshot_id, moved.tenant_id, event.type, moved.id, event.at, event.data, event.step,
    event.is_news
FROM moved JOIN endings USING (id) JOIN sandboxes ON sandboxes.id = stream_id,
    coalesce(options->>'snapshot_id', 'sn' || substr(moved.id, 3)) AS snapshot_id,
    LATERAL (VALUES
        (
            'snapshot.requested', moved.at, 0, false,
            jsonb_build_object('snapshot_id', snapshot_id, 'tenant_id', moved.tenant_id)
        ),
        (
            'operation.requested', moved.at, moved.version, false,
            jsonb_build_object(
                'kind', kind,
                'traceparent', traceparent,
                'options', CASE kind WHEN 'copy' THEN jsonb_build_object(
                    'foreign', create_options->'foreign',
                    'size', document->'spec'->'size',
                    'made_from', document->'spec'->'template',
                    'name', options->'name'
                ) ELSE '{}' END
            )
        ),
        (endings.type, endings.at, endings.version, is_interrupted, endings.data)
    ) AS event (type, at, step, is_news, data)
WHERE kind = 'copy' OR (kind = 'delete_snapshot' AND event.type <> 'snapshot.requested');

-- A template's stream has four parts: its opening, the builds that have ended, the versions that
-- exist with their tags, and the builds that fail now.
INSERT INTO fresh (stream_id, tenant_id, type, at, data)
SELECT id, tenant_id, 'template.created', created_at,
    jsonb_build_object('template_id', id, 'tenant_id', tenant_id, 'name', name)
FROM old_templates;

-- Builds of one template could overlap, and now run one at a time. So each build's events stand
-- together, with their own times. Usage needs the placements.
INSERT INTO fresh
SELECT old_templates.id, moved.tenant_id, event.type, moved.id, event.at, event.data, event.step,
    event.is_news, CASE WHEN is_interrupted THEN 3 ELSE 1 END, moved.at, moved.id
FROM moved JOIN endings USING (id) JOIN sandboxes ON sandboxes.id = stream_id
JOIN old_templates
    ON (old_templates.tenant_id, old_templates.name) = (moved.tenant_id, options->>'template'),
    LATERAL (
        SELECT 'operation.requested', moved.at, 0, false, jsonb_build_object(
            'kind', 'build',
            'traceparent', traceparent,
            'options', (options - 'reason' - 'template') || CASE
                WHEN owns_builder THEN jsonb_build_object(
                    'recipe', document->'spec'->'recipe',
                    'origin', create_options->'origin',
                    'size', document->'spec'->'size',
                    'env_names', document->'spec'->'env_names',
                    'network', document->'spec'->'network'
                )
                ELSE jsonb_build_object('sandbox_id', stream_id)
            END
        )
        UNION ALL
        SELECT new_type, old.at, old.version * 2::bigint + later, false,
            CASE new_type WHEN 'build.placed' THEN old.data ELSE '{}' END
        FROM events AS old JOIN (VALUES
            ('sandbox.placed', 'build.placed', 0),
            ('sandbox.placed', 'operation.started', 1),
            ('sandbox.unplaced', 'build.unplaced', 0)
        ) AS renamed (type, new_type, later) USING (type)
        WHERE owns_builder AND old.stream_id = moved.stream_id
            AND old.version < endings.version
        UNION ALL
        -- A sandbox's own stream tells its subscribers that a build from it has failed.
        SELECT endings.type, endings.at, endings.version * 2::bigint,
            is_interrupted AND create_options IS NOT NULL, endings.data
    ) AS event (type, at, step, is_news, data)
WHERE kind = 'build';

-- A tag means the version that got it last, so versions and tags follow in the order of their times.
INSERT INTO fresh (stream_id, tenant_id, type, at, data, step, part, at_of_group, id_of_group)
SELECT template_id, tenant_id, type, at,
    data || jsonb_build_object('snapshot_id', id, 'pool_size', pools.pool_size), step, 2, at, id
FROM versions JOIN pools USING (template_id),
    LATERAL (
        SELECT 'template.version_added', created_at, 0,
            jsonb_build_object('tags', coalesce(jsonb_agg(key), '[]'))
        FROM jsonb_each_text(tagged_at) WHERE value::timestamptz <= created_at
        UNION ALL
        SELECT 'template.changed', value::timestamptz, 1, jsonb_build_object('tag', key)
        FROM jsonb_each_text(tagged_at) WHERE value::timestamptz > created_at
    ) AS event (type, at, step, data);
ANALYZE fresh;


-- 3. Retire the old model's events, and upcast those that leaned on them.

UPDATE events SET is_retired = true
WHERE type IN ('snapshot.created', 'snapshot.deleted', 'template.changed');
UPDATE events SET is_retired = true
FROM builders WHERE stream_id = builders.id AND NOT is_retired;
UPDATE events SET is_retired = true
FROM (
    SELECT id FROM moved WHERE kind = 'delete_snapshot'
    UNION ALL SELECT id FROM interrupted WHERE is_retired
) AS gone
WHERE operation_id = gone.id AND NOT is_retired;

-- A capture that reached the store after its VM had ended became the newest snapshot, and the
-- restore that was queued went to it. Both followed from a `snapshot.created`.
UPDATE events SET upcast = data || jsonb_build_object('newest_snapshot_id', newest_id)
FROM (
    SELECT stream_id, max(version) AS version, document->>'newest_snapshot_id' AS newest_id
    FROM sandboxes JOIN events ON stream_id = id AND type = 'sandbox.failed'
    WHERE document->>'newest_snapshot_id' IS NOT NULL GROUP BY 1, 3
) AS last_failure
WHERE (events.stream_id, events.version) = (last_failure.stream_id, last_failure.version)
    AND data->>'newest_snapshot_id' IS DISTINCT FROM newest_id;

UPDATE events SET upcast = events.data || jsonb_build_object('options', jsonb_build_object(
    'reason', 'worker_lost', 'origin', snapshot->'layer', 'snapshot_id', old_snapshots.id
))
FROM events AS restored JOIN old_snapshots ON old_snapshots.id = restored.data->>'snapshot_id'
WHERE restored.type = 'sandbox.restored' AND events.operation_id = restored.operation_id
    AND events.type = 'operation.requested'
    AND events.data->'options'->>'snapshot_id' <> old_snapshots.id;

-- Whether a rollback goes to the sandbox's own snapshot was looked up among its snapshots.
UPDATE events SET upcast = data || jsonb_build_object('options', options || jsonb_build_object(
    'is_own', options->>'reason' IS DISTINCT FROM 'worker_lost'
        AND snapshots @> jsonb_build_array(jsonb_build_object('id', options->'snapshot_id'))
))
FROM (
    SELECT pending->>'id' AS id, pending->'options' AS options, document->'snapshots' AS snapshots
    FROM sandboxes, jsonb_array_elements(document->'operations') AS pending
    WHERE pending->>'kind' = 'rollback'
) AS rollbacks
WHERE operation_id = rollbacks.id AND type = 'operation.requested';


-- 4. Append. What happens only now is news, and is numbered like any other event.

INSERT INTO events
    (stream_id, version, position, tenant_id, type, schema_version, operation_id, at, subject, data)
SELECT stream_id, row_number() OVER (PARTITION BY stream_id ORDER BY place),
    CASE WHEN NOT is_news THEN place - total - 1 END,
    ordered.tenant_id, type, CASE type WHEN 'snapshot.created' THEN 2 ELSE 1 END,
    ordered.operation_id, ordered.at, sandbox_id,
    data || jsonb_build_object('type', type, 'operation_id', ordered.operation_id)
FROM (
    SELECT *, count(*) OVER () AS total,
        row_number() OVER (ORDER BY stream_id, part, at_of_group, id_of_group, step) AS place
    FROM fresh
) AS ordered
LEFT JOIN old_snapshots ON old_snapshots.id = stream_id
ORDER BY place;

INSERT INTO events
    (stream_id, version, tenant_id, type, schema_version, operation_id, at, is_retired, data)
SELECT stream_id, version, tenant_id, 'operation.failed', 1, id, now(), is_retired,
    pg_temp.interrupted(kind) || jsonb_build_object('type', 'operation.failed', 'operation_id', id)
FROM interrupted ORDER BY stream_id, version;

-- A build's log is now found by its operation.
UPDATE activity SET operation_id = moved.id
FROM moved WHERE moved.stream_id = activity.stream_id AND kind = 'build' AND owns_builder;


-- 5. What the rebuild does not see to.

-- The layers that builders and interrupted operations held. Collection spares any that is in use.
INSERT INTO released_layers
SELECT DISTINCT ON (layer_id) layer_id, tenant_id, family, public_layers, stored, now(), now()
FROM layer_uses JOIN sandboxes ON id = holder_id
WHERE id IN (SELECT id FROM builders UNION SELECT stream_id FROM interrupted WHERE NOT is_retired)
    AND NOT document->'snapshots'
        @> jsonb_build_array(jsonb_build_object('layer', jsonb_build_object('id', layer_id)))
ORDER BY layer_id
ON CONFLICT (layer_id) DO UPDATE SET released_at = now(), look_at = now();

-- A fork's variables are stored under its operation's id.
DELETE FROM sandbox_env
WHERE sandbox_id IN (SELECT id FROM builders UNION ALL SELECT id FROM interrupted);

-- A caller could delete a builder, and that operation goes with it.
DELETE FROM idempotency_keys WHERE operation_id IN (
    SELECT operation_id FROM events JOIN builders ON builders.id = stream_id
    WHERE type = 'operation.requested'
    EXCEPT SELECT id FROM moved
);

-- A copy's fingerprint covered its builder's spec, which no request has any more.
UPDATE idempotency_keys SET fingerprint = NULL
WHERE operation_id IN (SELECT id FROM moved WHERE kind = 'copy');

-- An api or a scheduler of the earlier release would go on writing the old model. Its appends
-- fail on this, or on the tables that the previous migration replaced.
DELETE FROM operations;
ALTER TABLE operations ADD CONSTRAINT stop_the_earlier_release CHECK (document ? 'target_id');

DROP FUNCTION pg_temp.template_id, pg_temp.interrupted;

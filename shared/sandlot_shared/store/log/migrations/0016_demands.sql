-- Projections.

-- One row for each operation that waits for a worker, whatever its target is.
CREATE TABLE queue (
    target_id text COLLATE "C" PRIMARY KEY,
    tenant_id text NOT NULL,
    -- Demands of one shape need the same of a worker: if the first must wait, all must.
    shape text COLLATE "C" NOT NULL,
    requested_at timestamptz NOT NULL,
    deadline timestamptz NOT NULL,
    demand jsonb NOT NULL
);
CREATE INDEX queue_of_tenant ON queue (tenant_id, requested_at);
CREATE INDEX queue_of_shape ON queue (tenant_id, shape, requested_at);
CREATE INDEX queue_by_deadline ON queue (deadline);

-- The children of unfinished forks. Each holds a place in its tenant's queue until it exists.
CREATE TABLE planned_children (
    id text COLLATE "C" PRIMARY KEY,
    tenant_id text NOT NULL
);
CREATE INDEX planned_children_of_tenant ON planned_children (tenant_id);

INSERT INTO planned_children
SELECT child, tenant_id FROM sandboxes, jsonb_array_elements_text(planned_children) AS child
WHERE planned_children IS NOT NULL;

-- The sandboxes that wait now, with the demand and the shape that an append would give them.
INSERT INTO queue
SELECT id, tenant_id, encode(sha256(convert_to(needs::text, 'UTF8')), 'hex'),
    waiting_since, queue_deadline, demand
FROM sandboxes,
    LATERAL (
        SELECT document->'spec' AS spec, document->'operations'->0 AS pending,
            document->>'worker_id' AS worker_id, document->>'instance' IS NOT NULL AS has_instance,
            state = 'failed' AND document->'failure'->>'cause' IS NOT DISTINCT FROM 'worker_lost'
                AS is_lost
    ) AS parts,
    LATERAL (
        SELECT coalesce(pending->'options'->>'reason', 'caller') AS reason,
            coalesce(pending->'options'->'memory', 'true') AS memory,
            nullif(CASE
                WHEN pending->>'kind' <> 'wake' THEN pending->'options'->'origin'
                WHEN state = 'suspended' THEN document->'layer'
            END, 'null') AS layer,
            state = 'failed' AND has_instance AND NOT is_lost AND worker_id IS NOT NULL
                AS is_disk_left,
            CASE WHEN coalesce(
                spec->>'template_version', spec->>'recipe', spec->>'snapshot_id', spec->>'parent_id'
            ) IS NULL THEN spec->'template' END AS template
    ) AS facts,
    LATERAL (
        SELECT pending->>'kind' = 'rollback' AND (reason = 'worker_lost' OR is_lost) AS may_leave
    ) AS leaving,
    LATERAL jsonb_build_object(
        'target_id', id,
        'operation_id', pending->'id',
        'tenant_id', tenant_id,
        'size', spec->'size',
        'requested_at', pending->'requested_at',
        'deadline', replace(
            to_char(queue_deadline AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"'), '.000000', ''
        ),
        'origin', CASE WHEN layer IS NOT NULL THEN jsonb_build_object(
            'layer_id', layer->'id', 'worker_id', layer->'worker_id', 'capture', layer->'capture',
            'memory', memory
        ) END,
        'template', template,
        'is_rescue', reason IN ('drain', 'worker_lost'),
        'left_disk', CASE WHEN has_instance AND (is_disk_left OR NOT may_leave)
            THEN jsonb_build_object('worker_id', worker_id, 'may_leave', may_leave) END,
        'disk_is_counted', is_disk_left OR reserved_on IS NOT NULL,
        'traceparent', pending->'traceparent'
    ) AS demand,
    LATERAL (
        SELECT jsonb_build_array(
            demand #> '{size,cpus}', demand #> '{size,memory_mib}', demand #> '{size,disk_mib}',
            template, demand->'is_rescue', demand->'disk_is_counted',
            demand #> '{left_disk,worker_id}', demand #> '{left_disk,may_leave}'
        ) || CASE WHEN layer IS NULL THEN '[]' ELSE jsonb_build_array(
            memory, layer #> '{capture,architecture}', layer #> '{capture,compatibility}',
            coalesce(layer #>> '{capture,cpu_features}', '')
        ) END AS needs
    ) AS shaping
WHERE waiting_since IS NOT NULL;

DROP TRIGGER sandboxes_describe_queueing ON sandboxes;
DROP FUNCTION describe_queueing, queue_fronts;
ALTER TABLE sandboxes
    DROP queue_shape, DROP queue_deadline, DROP queue_summary, DROP planned_children;

-- For each tenant, the first `depth` of the shape that has waited longest and of up to
-- `most_shapes` shapes after `after_shape`; and the first `depth` of all that are overdue.
-- Each step is one probe of an index, so the length of a queue costs nothing.
CREATE FUNCTION queue_fronts(after_shape text, most_shapes integer, depth integer, at timestamptz)
RETURNS TABLE (tenant_id text, demand jsonb)
LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET enable_sort = off SET jit = off AS $$
#variable_conflict use_column
DECLARE
    tenant text := '';
    oldest text;
    turn text COLLATE "C";
    shapes text[];
    ids text[] := ARRAY(
        SELECT target_id FROM queue WHERE deadline <= at ORDER BY deadline LIMIT depth
    );
BEGIN
    LOOP
        SELECT tenant_id, shape INTO tenant, oldest FROM queue
        WHERE tenant_id > tenant ORDER BY tenant_id, requested_at LIMIT 1;
        EXIT WHEN NOT FOUND;
        turn := after_shape;
        shapes := '{}';
        WHILE cardinality(shapes) < most_shapes LOOP
            turn := coalesce(
                (SELECT shape FROM queue WHERE tenant_id = tenant AND shape > turn ORDER BY shape LIMIT 1),
                (SELECT shape FROM queue WHERE tenant_id = tenant ORDER BY shape LIMIT 1)
            );
            EXIT WHEN turn = ANY(shapes);
            shapes := shapes || turn;
        END LOOP;
        FOREACH turn IN ARRAY array_remove(shapes, oldest) || oldest LOOP
            -- With a range on the shape, only `queue_of_shape` gives this order. With an equality
            -- the planner could walk `queue_of_tenant`, and so the tenant's whole queue.
            ids := ids || ARRAY(
                SELECT target_id FROM queue WHERE tenant_id = tenant AND shape BETWEEN turn AND turn
                ORDER BY shape, requested_at LIMIT depth
            );
        END LOOP;
    END LOOP;
    RETURN QUERY SELECT tenant_id, demand FROM queue WHERE target_id = ANY(ids);
END $$;

-- Raises, so that the statement which would add these places to the queue undoes itself.
CREATE OR REPLACE FUNCTION check_queue(tenant text, wanted integer, most integer) RETURNS boolean
LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
DECLARE
    taken bigint;
BEGIN
    -- Held until commit, so that two requests cannot both take the last place.
    PERFORM pg_advisory_xact_lock(hashtext('sandlot.queue'), hashtext(tenant));
    SELECT
        (SELECT count(*) FROM queue WHERE tenant_id = tenant) + (
            SELECT count(*) FROM planned_children AS child
            WHERE tenant_id = tenant
                AND (SELECT true FROM sandboxes WHERE sandboxes.id = child.id) IS NULL
        )
    INTO taken;
    IF taken + wanted > most THEN
        RAISE check_violation USING CONSTRAINT = 'queue_full', MESSAGE = format(
            'the tenant has %s sandboxes waiting for a worker, this adds %s, and the limit is %s',
            taken, wanted, most
        );
    END IF;
    RETURN true;
END $$;

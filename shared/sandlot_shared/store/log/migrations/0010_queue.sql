-- Projections.

-- What lets placement read the front of each queue, and no more. A trigger derives them from the
-- document, so they are also right for a row that the previous release writes during an upgrade.
ALTER TABLE sandboxes
    -- Waiting sandboxes of one shape need the same of a worker: if the first must wait, all must.
    ADD queue_shape text COLLATE "C",
    ADD queue_deadline timestamptz,
    -- A large document without all that placement does not read.
    ADD queue_summary jsonb,
    -- The ids of the children of its unfinished forks.
    ADD planned_children jsonb;

CREATE FUNCTION describe_queueing() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    spec jsonb;
    pending jsonb;
    is_rescue boolean;
BEGIN
    NEW.planned_children := nullif(
        jsonb_path_query_array(NEW.document, '$.operations[*].options.children[*]'), '[]'
    );
    NEW.queue_shape := NULL;
    NEW.queue_deadline := NULL;
    NEW.queue_summary := NULL;
    IF NEW.waiting_since IS NULL THEN
        RETURN NEW;
    END IF;
    spec := NEW.document->'spec';
    pending := NEW.document->'operations'->0;
    is_rescue := coalesce(pending->'options'->>'reason' IN ('drain', 'worker_lost'), false);
    NEW.queue_shape := encode(sha256(convert_to(jsonb_build_array(
        spec->'size',
        is_rescue,
        pending->'kind',
        pending->'options'->'memory',
        (coalesce(pending->'options'->'origin', NEW.document->'layer') #> '{capture}') - 'frozen_ms',
        -- A failed sandbox can start only where its disk is.
        CASE WHEN NEW.document->>'instance' IS NOT NULL THEN NEW.document->'worker_id' END
    )::text, 'UTF8')), 'hex');
    -- As `Sandbox.queue_deadline` has it.
    NEW.queue_deadline := coalesce((pending->>'requeued_at')::timestamptz, NEW.waiting_since)
        + make_interval(
            secs => greatest((spec->'queue_timeout_s')::float8, 3600 * is_rescue::integer)
        );
    IF octet_length(NEW.document::text) > 4096 THEN
        spec := spec - '{metadata, env_names, network}'::text[];
        IF spec->'recipe' <> 'null' THEN
            spec := spec || '{"recipe": {}}';
        END IF;
        NEW.queue_summary := NEW.document - 'snapshots'
            || jsonb_build_object('spec', spec, 'operations', jsonb_build_array(pending));
    END IF;
    RETURN NEW;
END $$;

CREATE TRIGGER sandboxes_describe_queueing BEFORE INSERT OR UPDATE OF document ON sandboxes
    FOR EACH ROW EXECUTE FUNCTION describe_queueing();
UPDATE sandboxes SET document = document
    WHERE waiting_since IS NOT NULL OR active_since IS NOT NULL;

CREATE INDEX sandboxes_queue_shape ON sandboxes (tenant_id, queue_shape, waiting_since)
    WHERE queue_shape IS NOT NULL;
CREATE INDEX sandboxes_queue_deadline ON sandboxes (queue_deadline)
    WHERE queue_deadline IS NOT NULL;
CREATE INDEX sandboxes_forking ON sandboxes (tenant_id) WHERE planned_children IS NOT NULL;

-- For each tenant, the first `depth` of the shape that has waited longest and of up to
-- `most_shapes` shapes after `after_shape`; and the first `depth` of all that are overdue.
-- Each step is one probe of an index, so the length of a queue costs nothing.
CREATE FUNCTION queue_fronts(after_shape text, most_shapes integer, depth integer, at timestamptz)
RETURNS TABLE (tenant_id text, document jsonb, is_summary boolean)
LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET jit = off AS $$
#variable_conflict use_column
DECLARE
    tenant text := '';
    oldest text;
    shape text COLLATE "C";
    shapes text[];
    ids text[] := ARRAY(
        SELECT id FROM sandboxes WHERE queue_deadline <= at ORDER BY queue_deadline LIMIT depth
    );
BEGIN
    LOOP
        SELECT tenant_id, queue_shape INTO tenant, oldest FROM sandboxes
        WHERE waiting_since IS NOT NULL AND tenant_id > tenant
        ORDER BY tenant_id, waiting_since LIMIT 1;
        EXIT WHEN NOT FOUND;
        shape := after_shape;
        shapes := '{}';
        WHILE cardinality(shapes) < most_shapes LOOP
            shape := coalesce(
                (SELECT min(queue_shape) FROM sandboxes WHERE tenant_id = tenant AND queue_shape > shape),
                (SELECT min(queue_shape) FROM sandboxes WHERE tenant_id = tenant AND queue_shape > '')
            );
            EXIT WHEN shape = ANY(shapes);
            shapes := shapes || shape;
        END LOOP;
        FOREACH shape IN ARRAY array_remove(shapes, oldest) || oldest LOOP
            ids := ids || ARRAY(
                SELECT id FROM sandboxes WHERE tenant_id = tenant AND queue_shape = shape
                ORDER BY waiting_since LIMIT depth
            );
        END LOOP;
    END LOOP;
    RETURN QUERY SELECT tenant_id, coalesce(queue_summary, document), queue_summary IS NOT NULL
        FROM sandboxes WHERE id = ANY(ids);
END $$;

-- Raises, so that the statement which would add these places to the queue undoes itself.
CREATE FUNCTION check_queue(tenant text, wanted integer, most integer) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    taken bigint;
BEGIN
    -- Held until commit, so that two requests cannot both take the last place.
    PERFORM pg_advisory_xact_lock(hashtext('sandlot.queue'), hashtext(tenant));
    SELECT
        (SELECT count(*) FROM sandboxes WHERE tenant_id = tenant AND waiting_since IS NOT NULL) + (
            SELECT count(*) FROM sandboxes, jsonb_array_elements_text(planned_children) AS child
            WHERE tenant_id = tenant AND planned_children IS NOT NULL
                AND (SELECT true FROM sandboxes AS made WHERE made.id = child) IS NULL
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
ALTER FUNCTION check_queue
    SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off;

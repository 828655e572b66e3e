-- No row or lock is needed by every create of a tenant, and schedulers share the queue.

-- A tenant's use is the sum of its rows, of which each connection writes one. So a row alone may be
-- negative. A worker has only the stripe 0.
ALTER TABLE capacity ADD stripe smallint NOT NULL DEFAULT 0,
    DROP CONSTRAINT capacity_pkey, ADD PRIMARY KEY (holder, stripe);

-- A limit has four locks, which are held until commit. A transaction that asks for at most an eighth
-- of the limit, and finds at most half of it used, needs any one of them: the other three holders
-- cannot take it past the limit. Every other transaction takes all four, and so counts exactly.
CREATE FUNCTION lock_limit(name text, tenant text, is_whole boolean) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    FOR lane IN 0..3 LOOP
        IF is_whole THEN
            PERFORM pg_advisory_xact_lock(hashtext(name || lane), hashtext(tenant));
        ELSIF pg_try_advisory_xact_lock(hashtext(name || lane), hashtext(tenant)) THEN
            RETURN;
        END IF;
    END LOOP;
    IF NOT is_whole THEN
        PERFORM pg_advisory_xact_lock(hashtext(name || pg_backend_pid() % 4), hashtext(tenant));
    END IF;
END $$;

CREATE FUNCTION places_taken(tenant text) RETURNS bigint LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET jit = off AS $$
BEGIN
    RETURN (SELECT count(*) FROM queue WHERE tenant_id = tenant) + (
        SELECT count(*) FROM planned_children AS child
        WHERE tenant_id = tenant
            AND (SELECT true FROM sandboxes WHERE sandboxes.id = child.id) IS NULL
    );
END $$;

-- Raises, so that the statement which would add these places to the queue undoes itself.
CREATE OR REPLACE FUNCTION check_queue(tenant text, wanted integer, most integer) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    taken bigint;
BEGIN
    IF 8 * wanted <= most THEN
        BEGIN
            PERFORM lock_limit('sandlot.queue', tenant, false);
            IF 2 * places_taken(tenant) <= most THEN
                RETURN true;
            END IF;
            -- This gives the lock back. Two that kept one and waited for all would deadlock.
            RAISE 'near the limit';
        EXCEPTION WHEN raise_exception THEN
        END;
    END IF;
    PERFORM lock_limit('sandlot.queue', tenant, true);
    taken := places_taken(tenant);
    IF taken + wanted > most THEN
        RAISE check_violation USING CONSTRAINT = 'queue_full', MESSAGE = format(
            'the tenant has %s sandboxes waiting for a worker, this adds %s, and the limit is %s',
            taken, wanted, most
        );
    END IF;
    RETURN true;
END $$;

CREATE FUNCTION is_within(quota jsonb, slots numeric, memory_mib numeric, disk_mib numeric)
RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT (
        slots > (quota->'sandboxes')::numeric OR memory_mib > (quota->'memory_mib')::numeric
        OR disk_mib > (quota->'disk_mib')::numeric
    ) IS NOT TRUE
$$;

-- Whether the tenant could use so many times what it does, with `used` in place of that stripe.
CREATE FUNCTION fits_quota(quota jsonb, used capacity, times integer) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        SELECT is_within(
            quota, times * sum(slots_used), times * sum(memory_used_mib), times * sum(disk_used_mib)
        )
        FROM (
            SELECT * FROM capacity WHERE holder = used.holder AND stripe <> used.stripe
            UNION ALL SELECT used.*
        ) AS stripes
    );
END $$;

DROP FUNCTION check_capacity;

-- Raises, so that a statement which overbooks undoes itself. `used` is a row as it has written it,
-- and `changes` is all that it adds to any holder.
CREATE FUNCTION check_capacity(used capacity, changes jsonb) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    holder_id text := substr(used.holder, strpos(used.holder, ' ') + 1);
    limits jsonb;
    fits boolean;
BEGIN
    IF starts_with(used.holder, 'worker ') THEN
        fits := EXISTS (
            SELECT FROM workers WHERE id = holder_id
                AND used.slots_used <= (status->'slots')::integer
                AND used.memory_used_mib <= (status->'memory_mib')::bigint
                AND (used.disk_used_mib > (status->>'disk_mib')::bigint) IS NOT TRUE
        );
    ELSE
        SELECT quota INTO limits FROM tenants
        WHERE id = holder_id AND quota ?| '{sandboxes,memory_mib,disk_mib}';
        IF NOT FOUND THEN
            RETURN true;
        END IF;
        IF (
            SELECT is_within(limits, 8 * sum(slots), 8 * sum(memory_mib), 8 * sum(disk_mib))
            FROM jsonb_to_recordset(changes)
                AS change (holder text, slots integer, memory_mib bigint, disk_mib bigint)
            WHERE holder = used.holder
        ) THEN
            BEGIN
                PERFORM lock_limit('sandlot.quota', holder_id, false);
                IF fits_quota(limits, used, 2) THEN
                    RETURN true;
                END IF;
                RAISE 'near the limit';
            EXCEPTION WHEN raise_exception THEN
            END;
        END IF;
        PERFORM lock_limit('sandlot.quota', holder_id, true);
        fits := fits_quota(limits, used, 1);
    END IF;
    IF NOT fits THEN
        RAISE check_violation USING MESSAGE = used.holder || ' is full', CONSTRAINT = 'overbooked';
    END IF;
    RETURN true;
END $$;

-- The scheduler that is placing the demand. Other schedulers pass over it until the claim lapses.
ALTER TABLE queue
    ADD claimed_by text NOT NULL DEFAULT '',
    ADD claimed_until timestamptz NOT NULL DEFAULT '-infinity';

DROP FUNCTION queue_fronts;

-- For each tenant, the front of the shape that has waited longest and of up to `most_shapes` shapes
-- after `after_shape`; and the first `depth` of all that are overdue. A front is as long as `depths`
-- says for its tenant, or else `depth`.
-- Each step is one probe of an index, so the length of a queue costs nothing.
CREATE FUNCTION queue_fronts(
    after_shape text, most_shapes integer, depth integer, depths jsonb, at timestamptz, reader text
)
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
        SELECT target_id FROM queue
        WHERE deadline <= at AND (claimed_until < now() OR claimed_by = reader)
        ORDER BY deadline LIMIT depth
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
                SELECT target_id FROM queue
                WHERE tenant_id = tenant AND shape BETWEEN turn AND turn
                    AND (claimed_until < now() OR claimed_by = reader)
                ORDER BY shape, requested_at LIMIT coalesce((depths->tenant)::integer, depth)
            );
        END LOOP;
    END LOOP;
    RETURN QUERY SELECT tenant_id, demand FROM queue WHERE target_id = ANY(ids);
END $$;

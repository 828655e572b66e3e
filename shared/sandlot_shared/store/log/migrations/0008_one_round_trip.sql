-- Raises, so that a statement which overbooks undoes itself, with no transaction around it.
CREATE FUNCTION check_capacity(used capacity) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    holder_id text := substr(used.holder, strpos(used.holder, ' ') + 1);
    fits boolean;
BEGIN
    IF starts_with(used.holder, 'worker ') THEN
        fits := EXISTS (
            SELECT FROM workers WHERE id = holder_id
                AND used.slots_used <= (status->'slots')::integer
                AND used.memory_used_mib <= (status->'memory_mib')::bigint
        );
    ELSE
        fits := NOT EXISTS (
            SELECT FROM tenants WHERE id = holder_id AND (
                used.slots_used > (quota->'sandboxes')::bigint
                OR used.memory_used_mib > (quota->'memory_mib')::bigint
            )
        );
    END IF;
    IF NOT fits THEN
        RAISE check_violation USING MESSAGE = used.holder || ' is full', CONSTRAINT = 'overbooked';
    END IF;
    RETURN true;
END $$;

-- Planning took longer than running. One plan is kept, and it must not be one that suits only the
-- empty tables of a new database. The cost that forbids a scan would otherwise set off the JIT.
ALTER FUNCTION relay_events
    SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off;

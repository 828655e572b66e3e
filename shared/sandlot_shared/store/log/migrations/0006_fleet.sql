-- Projections.

-- What its worker reports when there is nothing to mend, so that a heartbeat need not load it.
ALTER TABLE sandboxes ADD at_rest text, ADD idle_timeout_s double precision;
DROP INDEX sandboxes_waiting;
CREATE INDEX sandboxes_waiting ON sandboxes (tenant_id, waiting_since)
    WHERE waiting_since IS NOT NULL;

-- A holder is a worker or a tenant. Their ids differ in a prefix.
ALTER TABLE capacity RENAME worker_id TO holder;
UPDATE capacity SET holder = 'worker ' || holder;
INSERT INTO capacity
    SELECT 'tenant ' || tenant_id, count(*), sum((document->'spec'->'size'->'memory_mib')::bigint)
    FROM sandboxes WHERE reserved_on IS NOT NULL GROUP BY tenant_id;

-- Plain state.

-- `lost` lasts until a heartbeat's sandboxes have been given back, and keeps new ones off meanwhile.
ALTER TABLE workers
    ADD grace_until timestamptz NOT NULL DEFAULT now(),
    ADD lost boolean NOT NULL DEFAULT false,
    ADD draining boolean NOT NULL DEFAULT false,
    ADD layers text[] NOT NULL DEFAULT '{}';

ALTER TABLE tenants ADD quota jsonb NOT NULL DEFAULT '{}';

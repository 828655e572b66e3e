-- Projections.

-- A failed sandbox reserves nothing on its worker, but the disk that it left counts for its tenant.
ALTER TABLE capacity ADD disk_used_mib bigint NOT NULL DEFAULT 0;
UPDATE capacity SET disk_used_mib = disks.total_mib
FROM (
    SELECT holder, sum((document->'spec'->'size'->'disk_mib')::bigint) AS total_mib
    FROM sandboxes,
        unnest(ARRAY['worker ' || (document->>'worker_id'), 'tenant ' || tenant_id]) AS holder
    WHERE reserved_on IS NOT NULL OR (
        starts_with(holder, 'tenant ') AND state = 'failed' AND document->>'instance' IS NOT NULL
        AND document->>'worker_id' IS NOT NULL AND document->'failure'->>'cause' <> 'worker_lost'
    )
    GROUP BY holder
) AS disks
WHERE capacity.holder = disks.holder;

CREATE OR REPLACE FUNCTION check_capacity(used capacity) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    holder_id text := substr(used.holder, strpos(used.holder, ' ') + 1);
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
        fits := NOT EXISTS (
            SELECT FROM tenants WHERE id = holder_id AND (
                used.slots_used > (quota->'sandboxes')::bigint
                OR used.memory_used_mib > (quota->'memory_mib')::bigint
                OR used.disk_used_mib > (quota->'disk_mib')::bigint
            )
        );
    END IF;
    IF NOT fits THEN
        RAISE check_violation USING MESSAGE = used.holder || ' is full', CONSTRAINT = 'overbooked';
    END IF;
    RETURN true;
END $$;

-- Both are null unless it has a VM and gets default checkpoints.
ALTER TABLE sandboxes ADD checkpoint_every interval, ADD saved_as text;

-- Plain state.

-- What heartbeats have said. A row counts only while its `saved_as` is still the sandbox's.
CREATE TABLE unsaved_changes (
    worker_id text NOT NULL,
    sandbox_id text COLLATE "C" NOT NULL,
    saved_as text NOT NULL,
    since timestamptz NOT NULL,
    due_at timestamptz NOT NULL,
    PRIMARY KEY (worker_id, sandbox_id)
);

-- The children of each fork, until the fork has named them or they have been deleted.
CREATE TABLE fork_children (
    sandbox_id text COLLATE "C" PRIMARY KEY,
    operation_id text NOT NULL
);

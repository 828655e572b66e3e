-- Plain state: what each command of a sandbox with `record` was, and what it printed.
CREATE TABLE command_records (
    sandbox_id text COLLATE "C" NOT NULL,
    id text COLLATE "C" NOT NULL,
    tenant_id text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    changed_at timestamptz NOT NULL DEFAULT now(),
    -- Whether a worker may still add to it.
    is_open boolean NOT NULL DEFAULT true,
    -- Both are encrypted with the tenant's data key. They are apart so that a list can skip output.
    facts bytea NOT NULL,
    output bytea,
    -- What it counts against the limits. The constant is for the row and its index entries.
    size_bytes integer GENERATED ALWAYS AS
        (1024 + octet_length(facts) + coalesce(octet_length(output), 0)) STORED,
    PRIMARY KEY (sandbox_id, id)
);
-- Encrypted bytes do not compress.
ALTER TABLE command_records ALTER facts SET STORAGE EXTERNAL, ALTER output SET STORAGE EXTERNAL;
CREATE INDEX command_records_in_order ON command_records (sandbox_id, created_at, id);
CREATE INDEX command_records_open ON command_records (sandbox_id) WHERE is_open;
CREATE INDEX command_records_by_tenant ON command_records (tenant_id);
CREATE INDEX command_records_age ON command_records (changed_at);

-- How many of a sandbox's commands have expired, or have made room for newer ones.
CREATE TABLE dropped_commands (
    sandbox_id text COLLATE "C" PRIMARY KEY,
    count bigint NOT NULL
);

ALTER TABLE tenants ADD defaults jsonb, ADD defaults_version bigint NOT NULL DEFAULT 0;

-- Plain state.

-- A transient secret is not listed, and goes once no sandbox names it.
ALTER TABLE secrets
    ADD metadata jsonb NOT NULL DEFAULT '{}',
    ADD transient boolean NOT NULL DEFAULT false;

-- Bytes that a caller sends ahead of the request that uses them. They expire.
CREATE TABLE staged (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    tenant_id text NOT NULL REFERENCES tenants,
    key text NOT NULL,
    size_bytes bigint NOT NULL DEFAULT 0,
    is_whole boolean NOT NULL DEFAULT false,
    used_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX staged_key ON staged (tenant_id, key);

CREATE TABLE staged_parts (
    staged_id bigint NOT NULL REFERENCES staged ON DELETE CASCADE,
    part integer NOT NULL,
    data bytea NOT NULL,
    PRIMARY KEY (staged_id, part)
);
ALTER TABLE staged_parts ALTER data SET STORAGE EXTERNAL;

-- Rows are never deleted: a name whose credentials were revoked is never used again.
CREATE TABLE revocations (
    kind text NOT NULL CHECK (kind IN ('worker', 'reader')),
    -- A worker's id, or the name under which a tenant read its JetStream stream.
    name text NOT NULL,
    revoked_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (kind, name)
);

-- The name in its stream's credentials, once that is no longer its id.
ALTER TABLE tenants ADD stream_reader text;

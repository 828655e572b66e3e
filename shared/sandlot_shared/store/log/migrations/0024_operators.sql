-- Apart from api_keys, so that no query for a tenant's key can find one, and no region copies one.
CREATE TABLE operator_keys (
    id text PRIMARY KEY,
    hash bytea NOT NULL UNIQUE,
    label text NOT NULL,
    -- Whether it derives from the region's encryption key.
    is_derived boolean NOT NULL DEFAULT false,
    created_at timestamptz NOT NULL DEFAULT now(),
    created_by text,
    last_used_at timestamptz,
    revoked_at timestamptz
);

-- The version orders the copies of a ceiling that reach another region.
ALTER TABLE tenants ADD ceiling jsonb, ADD ceiling_version bigint NOT NULL DEFAULT 0;

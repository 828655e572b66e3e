-- The Idempotency-Keys of creates, which regions compare. A row goes when its key does.
CREATE TABLE create_keys (
    -- Of the tenant and the key. Regions tell each other only this.
    digest text COLLATE "C" PRIMARY KEY,
    tenant_id text NOT NULL,
    key text NOT NULL,
    -- Of the request, and the same in every region.
    fingerprint text NOT NULL,
    sandbox_ids text[] NOT NULL,
    -- These four are of the last request with this key.
    attempt integer NOT NULL,
    doubts integer NOT NULL,
    asked_at timestamptz NOT NULL DEFAULT now(),
    was_heard boolean NOT NULL DEFAULT true,
    -- The regions that it has been compared with. Null once that is all of them.
    compared_with text[] DEFAULT '{}',
    kept_against text[] NOT NULL DEFAULT '{}',
    gave_way_to text,
    -- The regions whose sandboxes stay too, as the tenant has been told.
    stays_beside text[] NOT NULL DEFAULT '{}',
    UNIQUE (tenant_id, key),
    FOREIGN KEY (tenant_id, key) REFERENCES idempotency_keys ON DELETE CASCADE
);
CREATE INDEX create_keys_uncompared ON create_keys (digest) WHERE compared_with IS NOT NULL;

-- The keys for which an api of this region is choosing a region.
CREATE TABLE create_routings (
    digest text COLLATE "C" PRIMARY KEY,
    began_at timestamptz NOT NULL DEFAULT now()
);

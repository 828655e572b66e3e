-- Each tenant's data key, encrypted with the region's key.
CREATE TABLE data_keys (
    tenant_id text PRIMARY KEY REFERENCES tenants ON DELETE CASCADE,
    sealed bytea NOT NULL
);

-- The layers that an earlier release stored, until their folders hold nothing in clear.
CREATE TABLE clear_layers (
    layer_id text PRIMARY KEY,
    tenant_id text NOT NULL REFERENCES tenants ON DELETE CASCADE,
    family text NOT NULL,
    -- True once its manifest is encrypted. Other layers may still need its clear chunks.
    is_encrypted boolean NOT NULL DEFAULT false,
    -- The worker whose snapshotter is encrypting its family.
    worker_id text,
    due_at timestamptz NOT NULL DEFAULT now(),
    error text
);
CREATE INDEX clear_layers_family ON clear_layers (family);

INSERT INTO clear_layers (layer_id, tenant_id, family)
SELECT layer_id, tenant_id, family FROM (
    SELECT layer_id, tenant_id, layer_uses.family
    FROM layer_uses JOIN events ON stream_id = holder_id COLLATE "C" AND version = 1
    UNION SELECT layer_id, tenant_id, family FROM released_layers
) AS layers
WHERE tenant_id IN (SELECT id FROM tenants)
ON CONFLICT DO NOTHING;

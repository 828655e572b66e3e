-- The backups that have not been released.
CREATE TABLE backups (
    id text PRIMARY KEY,
    location text NOT NULL,
    has_layers boolean NOT NULL,
    tenant_ids text[] NOT NULL,
    public_layers text[] NOT NULL DEFAULT '{}',
    started_at timestamptz NOT NULL DEFAULT now(),
    -- Null once the backup's layers are listed. Until then, no layer is collected.
    pauses_collection_until timestamptz,
    finished_at timestamptz
);

-- Collection treats these layers as live.
CREATE TABLE backup_layers (
    backup_id text NOT NULL REFERENCES backups ON DELETE CASCADE,
    layer_id text NOT NULL,
    tenant_id text NOT NULL,
    family text NOT NULL,
    PRIMARY KEY (backup_id, layer_id)
);
CREATE INDEX backup_layers_family ON backup_layers (family, layer_id);

-- One row for each restore. The positions between its two belong to history that was lost.
CREATE TABLE epochs (
    start_position bigint PRIMARY KEY,
    last_kept_position bigint NOT NULL,
    restored_at timestamptz NOT NULL DEFAULT now()
);

-- The backup that is being restored. No service starts until this is null again.
ALTER TABLE cell ADD restoring text;

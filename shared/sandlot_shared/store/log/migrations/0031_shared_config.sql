-- The sync log: the last change of each piece of configuration that regions share. The value is in
-- its own table. Of two changes, the one with the higher (generation, is_deleted, clock, nonce) holds.
CREATE TABLE sync_log (
    tenant_id text NOT NULL,
    kind text NOT NULL,
    name text COLLATE "C" NOT NULL,
    -- How often something of this name has been created.
    generation integer NOT NULL DEFAULT 1,
    is_deleted boolean NOT NULL DEFAULT false,
    -- The time in microseconds, but always above that of the change that this one replaced.
    clock bigint NOT NULL DEFAULT extract(epoch FROM clock_timestamp()) * 1e6,
    nonce bigint NOT NULL DEFAULT random() * 2 ^ 52,
    -- Where the change was made.
    region text NOT NULL,
    -- The order in which this region passes changes on. Null until another region asks.
    position bigint,
    PRIMARY KEY (tenant_id, kind, name)
);
CREATE INDEX sync_log_position ON sync_log (position);
CREATE SEQUENCE sync_positions;

-- How far this region has read each other region's sync log.
CREATE TABLE sync_cursors (
    region text PRIMARY KEY,
    epoch text NOT NULL,
    position bigint NOT NULL
);

-- Apart from api_keys, because a revocation can arrive before its key.
CREATE TABLE key_revocations (
    -- 'operator' if an operator revoked a key that its region did not know.
    tenant_id text NOT NULL,
    key_id text NOT NULL,
    revoked_at timestamptz NOT NULL DEFAULT now(),
    -- Of the keys that it made, those that go on working. Null for all of them.
    spared text[],
    PRIMARY KEY (key_id, tenant_id)
);
CREATE INDEX keys_by_maker ON api_keys (created_by) WHERE created_by IS NOT NULL;

-- Another region delivers its events from this time on, however late it learns of the webhook.
ALTER TABLE webhooks ADD shared_at timestamptz;

-- The versions of templates that other regions have built.
CREATE TABLE foreign_versions (
    tenant_id text NOT NULL,
    -- `template:id`. The snapshot that is its copy in this region has this name.
    name text COLLATE "C" NOT NULL,
    template text COLLATE "C" NOT NULL,
    id text COLLATE "C" NOT NULL,
    description jsonb NOT NULL,
    PRIMARY KEY (tenant_id, name)
);
CREATE INDEX foreign_versions_of_template ON foreign_versions (tenant_id, template);

-- Each tag that a version was given, in any region.
CREATE TABLE shared_tags (
    tenant_id text NOT NULL,
    -- `template:version_id:tag`
    name text COLLATE "C" NOT NULL,
    template text COLLATE "C" NOT NULL,
    version_id text COLLATE "C" NOT NULL,
    tag text COLLATE "C" NOT NULL,
    -- Like the clock of sync_log, but above that of every version that had the tag before.
    rank bigint NOT NULL,
    PRIMARY KEY (tenant_id, name)
);
CREATE INDEX shared_tags_by_rank ON shared_tags (tenant_id, template, tag, rank);

-- A template with no version of its own may still have a pool, of another region's.
DROP INDEX templates_of_tenant;
CREATE INDEX templates_of_tenant ON templates (tenant_id, name);

-- The versions that were built here, with their places in the stream, and those of other regions.
CREATE VIEW template_versions AS
    SELECT templates.tenant_id, templates.name AS template, snapshots.id, place,
        (snapshot->'size') || jsonb_build_object(
            'id', snapshots.id,
            'stored_bytes', snapshot->'layer'->'stored_bytes',
            'created_at', snapshot->'created_at'
        ) AS description
    FROM templates,
        jsonb_array_elements(templates.document->'versions') WITH ORDINALITY AS listed (item, place)
        JOIN snapshots ON snapshots.id = item->>'id',
        LATERAL (SELECT snapshots.document->'snapshot') AS stored (snapshot)
    WHERE has_versions
    UNION ALL
    SELECT tenant_id, template, id, NULL, description FROM foreign_versions
    WHERE NOT EXISTS (
        SELECT FROM snapshots WHERE snapshots.id = foreign_versions.id AND template_id IS NOT NULL
    );

-- A tag means the version with the highest (rank, version_id) here. A tag that only this region's
-- stream has, as it was given before regions shared tags, ranks lowest.
CREATE VIEW template_tags AS
    SELECT tenant_id, template, tag, version_id, rank FROM shared_tags AS given
    WHERE EXISTS (SELECT FROM snapshots WHERE id = version_id AND template_id IS NOT NULL)
        OR EXISTS (
            SELECT FROM foreign_versions
            WHERE tenant_id = given.tenant_id AND name = given.template || ':' || version_id
        )
    UNION ALL
    SELECT tenant_id, name, key COLLATE "C", value COLLATE "C", 0
    FROM templates, jsonb_each_text(tags)
    WHERE has_versions AND NOT EXISTS (
        SELECT FROM sync_log WHERE tenant_id = templates.tenant_id AND kind = 'tag'
            AND name = templates.name || ':' || value || ':' || key
    );

-- Only what regions have shared so far enters the log. An id ends in its home region.
INSERT INTO key_revocations (tenant_id, key_id, revoked_at)
SELECT tenant_id, id, revoked_at FROM api_keys
WHERE revoked_at IS NOT NULL AND tenant_id NOT IN (SELECT tenant_id FROM erasures);

INSERT INTO sync_log (tenant_id, kind, name, clock, region)
SELECT tenant_id, kind, name, 0, region FROM cell, (
    SELECT tenant_id, 'key', id, tenant_id FROM api_keys
    UNION ALL SELECT id, 'ceiling', '', id FROM tenants WHERE ceiling IS NOT NULL
    UNION ALL SELECT id, 'defaults', '', id FROM tenants WHERE defaults IS NOT NULL
    UNION ALL SELECT 'operator', 'erasure', tenant_id, tenant_id FROM erasures
    UNION ALL SELECT tenant_id, 'revocation', key_id, NULL FROM key_revocations
) AS shared (tenant_id, kind, name, owner)
WHERE owner IS NULL OR substr(owner, 19) = region;

ALTER TABLE tenants DROP ceiling_version, DROP defaults_version;

-- A projection. A version is a snapshot, and has a row with the empty tag beside one for each tag
-- that it was ever given. A tag means the version that got it last.
CREATE TABLE template_tags (
    snapshot_id text COLLATE "C" NOT NULL,
    tag text NOT NULL,
    tenant_id text NOT NULL,
    template text COLLATE "C" NOT NULL,
    tagged_at timestamptz NOT NULL,
    layer_id text NOT NULL,
    pool_size integer NOT NULL,
    PRIMARY KEY (snapshot_id, tag)
);
CREATE INDEX template_tags_newest ON template_tags (tenant_id, template, tag, tagged_at DESC);
CREATE INDEX template_tags_pooled ON template_tags (tag) WHERE pool_size > 0;

CREATE VIEW current_tags AS
    SELECT * FROM template_tags AS own
    WHERE tag <> '' AND NOT EXISTS (
        SELECT FROM template_tags AS later
        WHERE (later.tenant_id, later.template, later.tag) = (own.tenant_id, own.template, own.tag)
            AND (later.tagged_at, later.snapshot_id) > (own.tagged_at, own.snapshot_id)
    );

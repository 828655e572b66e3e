-- Snapshots and templates get streams of their own. The next migration moves the data into them.

-- For a guard: it raises, so that the statement which evaluates it undoes itself.
CREATE FUNCTION require(holds boolean, name text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF holds IS NOT TRUE THEN
        RAISE check_violation USING MESSAGE = name, CONSTRAINT = name;
    END IF;
    RETURN true;
END $$;

-- Projections.

DROP VIEW current_tags;
DROP TABLE template_tags;
DROP TABLE snapshots;

-- A sandbox reserves a name with a row that has no document, until its snapshot is stored.
CREATE TABLE snapshots (
    id text COLLATE "C" PRIMARY KEY,
    tenant_id text NOT NULL,
    -- Null once it is deleted, or its copy has failed.
    name text,
    -- These four are null unless sandboxes can start from it.
    created_at timestamptz,
    kind text,
    sandbox_id text COLLATE "C",
    template_id text COLLATE "C",
    -- When it needs a step: at its expiry, or all the time while it is being copied.
    due_at timestamptz,
    document jsonb
);
CREATE UNIQUE INDEX snapshots_name ON snapshots (tenant_id, name) WHERE name IS NOT NULL;
CREATE INDEX snapshots_of_tenant ON snapshots (tenant_id, created_at, id)
    WHERE created_at IS NOT NULL;
CREATE INDEX snapshots_of_sandbox ON snapshots (sandbox_id) WHERE sandbox_id IS NOT NULL;
CREATE INDEX snapshots_of_template ON snapshots (template_id) WHERE template_id IS NOT NULL;
CREATE INDEX snapshots_due ON snapshots (due_at) WHERE due_at IS NOT NULL;

CREATE TABLE templates (
    id text COLLATE "C" PRIMARY KEY,
    tenant_id text NOT NULL,
    name text COLLATE "C" NOT NULL,
    -- One without versions is not listed, but its stream goes on with the next build.
    has_versions boolean NOT NULL,
    -- The id of the version that each tag means.
    tags jsonb NOT NULL,
    pool_size integer NOT NULL,
    is_building boolean NOT NULL,
    -- These three are of the build that has a VM.
    reserved_on text,
    active_since timestamptz,
    stage text,
    document jsonb NOT NULL
);
CREATE INDEX templates_of_tenant ON templates (tenant_id, name) WHERE has_versions;
CREATE INDEX templates_pooled ON templates (id) WHERE pool_size > 0;
CREATE INDEX templates_building ON templates (id) WHERE is_building;
CREATE INDEX templates_of_worker ON templates (reserved_on) WHERE reserved_on IS NOT NULL;

-- The holder of a layer is any resource.
ALTER TABLE layer_uses RENAME sandbox_id TO holder_id;

UPDATE operations SET document = document || jsonb_build_object('target_id', document->'sandbox_id');

-- A worker may add to the log of each build that was placed on it, also after that has ended.
CREATE INDEX events_build_placements ON events (operation_id) WHERE type = 'build.placed';

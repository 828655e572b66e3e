-- Projections.

ALTER TABLE sandboxes ADD stage text, ADD due_at timestamptz;
CREATE INDEX sandboxes_stage ON sandboxes (stage) WHERE stage IS NOT NULL;
CREATE INDEX sandboxes_due ON sandboxes (due_at) WHERE due_at IS NOT NULL;

-- A snapshot has its row from its request on, which reserves its name; `created_at` lists it.
CREATE TABLE snapshots (
    id text COLLATE "C" PRIMARY KEY,
    tenant_id text NOT NULL,
    sandbox_id text COLLATE "C" NOT NULL,
    name text,
    created_at timestamptz,
    document jsonb
);
CREATE UNIQUE INDEX snapshots_name ON snapshots (tenant_id, name) WHERE name IS NOT NULL;
CREATE INDEX snapshots_of_tenant ON snapshots (tenant_id, created_at, id);
CREATE INDEX snapshots_of_sandbox ON snapshots (sandbox_id);

CREATE TABLE layer_uses (
    layer_id text NOT NULL,
    sandbox_id text NOT NULL,
    family text NOT NULL,
    public_layers text[] NOT NULL,
    stored boolean NOT NULL,
    PRIMARY KEY (layer_id, sandbox_id)
);
CREATE INDEX layer_uses_family ON layer_uses (family);

-- Plain state.

-- Layers that a sandbox has let go of, until nothing of them is left in the object store.
CREATE TABLE released_layers (
    layer_id text PRIMARY KEY,
    tenant_id text NOT NULL,
    family text NOT NULL,
    public_layers text[] NOT NULL,
    stored boolean NOT NULL,
    released_at timestamptz NOT NULL,
    -- Null once it has been dealt with, and only another release in its family can free more.
    look_at timestamptz
);
CREATE INDEX released_layers_family ON released_layers (family);
CREATE INDEX released_layers_due ON released_layers (released_at) WHERE look_at IS NOT NULL;

CREATE TABLE public_layers (
    id text PRIMARY KEY,
    needed_at timestamptz NOT NULL
);

CREATE TABLE transfer_progress (
    operation_id text PRIMARY KEY,
    document jsonb NOT NULL,
    noted_at timestamptz NOT NULL
);

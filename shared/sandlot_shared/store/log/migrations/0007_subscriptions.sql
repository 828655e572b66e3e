-- Plain state.

ALTER TABLE tenants
    -- The highest position of its activity that has expired.
    ADD expired_position bigint NOT NULL DEFAULT 0,
    -- The filter of its JetStream stream, if it has one; JSON's null while that is being deleted.
    ADD stream jsonb,
    -- In that stream's subjects. Another tenant who knew it could have replies sent there.
    ADD stream_token text NOT NULL DEFAULT replace(gen_random_uuid()::text, '-', '');

CREATE TABLE webhooks (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    tenant_id text NOT NULL REFERENCES tenants,
    name text COLLATE "C" NOT NULL,
    url text NOT NULL,
    filter jsonb NOT NULL,
    sealed bytea NOT NULL,
    position bigint NOT NULL,
    horizon bigint NOT NULL DEFAULT 0,
    failures integer NOT NULL DEFAULT 0,
    -- The next try, or the end of a scheduler's claim. Null once it is disabled.
    due_at timestamptz DEFAULT now(),
    -- Raised by each claim and each change, which shuts out whoever held it before.
    turn bigint NOT NULL DEFAULT 0,
    replay_key text,
    created_at timestamptz NOT NULL DEFAULT now(),
    UNIQUE (tenant_id, name)
);

CREATE TABLE deliveries (
    webhook_id bigint NOT NULL REFERENCES webhooks ON DELETE CASCADE,
    number bigint GENERATED ALWAYS AS IDENTITY,
    document jsonb NOT NULL,
    PRIMARY KEY (webhook_id, number)
);

ALTER TABLE api_keys
    ADD label text NOT NULL DEFAULT '',
    ADD scopes text[] NOT NULL DEFAULT '{manage}',
    -- The tenant's key that made this one. Null if an operator did.
    ADD created_by text,
    ADD expires_at timestamptz,
    ADD last_used_at timestamptz;

CREATE INDEX keys_of_tenant ON api_keys (tenant_id, created_at, id);

-- The keys that work now. A link, a token or a webhook works only while its key is among them.
CREATE VIEW active_keys AS
    SELECT id, tenant_id, hash, scopes, expires_at, last_used_at FROM api_keys
    WHERE revoked_at IS NULL AND (expires_at IS NULL OR expires_at > now());

-- The key that last set the webhook.
ALTER TABLE webhooks ADD key_id text;

CREATE TABLE links (
    id text PRIMARY KEY,
    hash bytea NOT NULL UNIQUE,
    key_id text NOT NULL REFERENCES api_keys ON DELETE CASCADE,
    sandbox_id text NOT NULL,
    port integer NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    expires_at timestamptz NOT NULL
);

CREATE INDEX links_of_sandbox ON links (sandbox_id, created_at, id);

CREATE VIEW active_links AS
    SELECT id, hash, key_id, sandbox_id, port, created_at, expires_at FROM links
    WHERE expires_at > now() AND key_id IN (SELECT id FROM active_keys);

-- Which keys were given a sandbox's E2B tokens. A signed URL names neither, so each pair is tried.
CREATE TABLE token_holders (
    sandbox_id text NOT NULL,
    key_id text NOT NULL REFERENCES api_keys ON DELETE CASCADE,
    PRIMARY KEY (sandbox_id, key_id)
);

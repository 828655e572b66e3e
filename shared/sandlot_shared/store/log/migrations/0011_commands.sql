-- Plain state: each command that a caller asked for, written before it is sent to the guest.
CREATE TABLE commands (
    sandbox_id text COLLATE "C" NOT NULL,
    id text COLLATE "C" NOT NULL,
    program text NOT NULL,
    -- Null for a command of which only its worker has told.
    fingerprint text,
    -- The sandbox's, when the command was first sent.
    version integer NOT NULL,
    -- How many requests may have reached the guest.
    sends integer NOT NULL DEFAULT 1,
    -- Whether the history has its start.
    is_started boolean NOT NULL DEFAULT false,
    outcome text,
    exit_code integer,
    created_at timestamptz NOT NULL DEFAULT now(),
    ended_at timestamptz,
    PRIMARY KEY (sandbox_id, id)
);
CREATE INDEX commands_open ON commands (sandbox_id) WHERE ended_at IS NULL;
CREATE INDEX commands_age ON commands (ended_at) WHERE ended_at IS NOT NULL;

-- The events after which a sandbox's guest may no longer know a command that it had.
CREATE INDEX events_memory_losses ON events (stream_id, version)
    WHERE type IN ('sandbox.failed', 'sandbox.deleted', 'sandbox.rolled_back', 'sandbox.restored')
        OR (type = 'sandbox.woken' AND data->>'source' = 'boot');
CREATE VIEW memory_losses AS
    SELECT stream_id, version, type, operation_id, at, data FROM events
    WHERE type IN ('sandbox.failed', 'sandbox.deleted', 'sandbox.rolled_back', 'sandbox.restored')
        OR (type = 'sandbox.woken' AND data->>'source' = 'boot');

-- The commands that the history has, of the sandboxes that can still run one.
INSERT INTO commands
    (sandbox_id, id, program, version, is_started, outcome, exit_code, created_at, ended_at)
SELECT started.stream_id, started.data->>'command_id', started.data->>'program',
    (sandboxes.document->'version')::integer, true,
    exited.data->>'outcome', (exited.data->>'exit_code')::integer, started.at, exited.at
FROM activity AS started
JOIN sandboxes ON sandboxes.id = started.stream_id AND sandboxes.state <> 'deleted'
LEFT JOIN activity AS exited
    ON exited.id = started.stream_id || ':' || (started.data->>'command_id') || '-exited'
WHERE started.type = 'command.started' AND starts_with(started.data->>'command_id', 'cm')
ON CONFLICT DO NOTHING;

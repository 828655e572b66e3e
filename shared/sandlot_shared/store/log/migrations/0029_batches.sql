-- A projection. A batch's children are in `planned_children` and `fork_children`, like a fork's.
CREATE TABLE batches (
    id text COLLATE "C" PRIMARY KEY,
    tenant_id text NOT NULL,
    is_running boolean NOT NULL,
    document jsonb NOT NULL
);
CREATE INDEX batches_running ON batches (id) WHERE is_running;

CREATE TRIGGER batches_stay_removed AFTER INSERT ON batches
    FOR EACH ROW EXECUTE FUNCTION refuse_removed();

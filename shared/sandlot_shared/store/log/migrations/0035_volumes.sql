-- The projection of volumes.
CREATE TABLE volumes (
    id text COLLATE "C" PRIMARY KEY,
    tenant_id text NOT NULL,
    -- Null once it is deleted.
    name text,
    created_at timestamptz NOT NULL,
    size_mib bigint NOT NULL,
    writer_id text COLLATE "C",
    document jsonb NOT NULL
);
CREATE UNIQUE INDEX volumes_name ON volumes (tenant_id, name) WHERE name IS NOT NULL;
CREATE INDEX volumes_of_tenant ON volumes (tenant_id, created_at, id);
CREATE INDEX volumes_of_writer ON volumes (writer_id) WHERE writer_id IS NOT NULL;

CREATE TRIGGER volumes_stay_removed AFTER INSERT ON volumes
    FOR EACH ROW EXECUTE FUNCTION refuse_removed();

-- A guard for an append that adds volumes. The lock is held until commit, and the sum is read after
-- it, so two appends cannot both take the last room.
CREATE FUNCTION check_volume_quota(tenant text, more_mib bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    most_mib bigint := (SELECT (quota->>'volume_mib')::bigint FROM tenants WHERE id = tenant);
BEGIN
    IF most_mib IS NULL THEN
        RETURN true;
    END IF;
    PERFORM pg_advisory_xact_lock(hashtext('sandlot.volumes'), hashtext(tenant));
    RETURN require(
        more_mib + (
            SELECT coalesce(sum(size_mib), 0) FROM volumes
            WHERE tenant_id = tenant AND name IS NOT NULL
        ) <= most_mib,
        'volume_quota'
    );
END $$;

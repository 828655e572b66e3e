-- Derived from the region's encryption key, so that no service starts with another.
-- Null until the first api or scheduler has started.
ALTER TABLE cell ADD COLUMN key_check bytea;

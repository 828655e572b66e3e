-- The regions to which the tenant is confined. Null if it may use all.
ALTER TABLE tenants ADD regions text[];

REVOKE ALL ON ALL FUNCTIONS IN SCHEMA receiver FROM PUBLIC;

-- Default privileges may have opened any of these objects to others.
DO $$
DECLARE
    statement text;
BEGIN
    FOR statement IN
        SELECT DISTINCT format('REVOKE %s ON %s %s FROM %s CASCADE', privilege_type, kind, name,
                               CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END)
        FROM (SELECT tableoid, oid, CASE relkind WHEN 'S' THEN 'SEQUENCE' ELSE 'TABLE' END, oid::regclass::text, relowner, relacl, relkind = 'v'
              FROM pg_class WHERE relnamespace = 'receiver'::regnamespace
              UNION ALL SELECT tableoid, oid, 'FUNCTION', oid::regprocedure::text, proowner, proacl, true
              FROM pg_proc WHERE pronamespace = 'receiver'::regnamespace
              UNION ALL SELECT tableoid, oid, 'SCHEMA', 'receiver', nspowner, nspacl, false
              FROM pg_namespace WHERE nspname = 'receiver') o (class, oid, kind, name, owner, acl, is_interface),
             aclexplode(acl) a
        WHERE grantee <> owner AND (kind, privilege_type) <> ('SCHEMA', 'USAGE')
    LOOP
        EXECUTE statement;
    END LOOP;
END
$$;

GRANT USAGE ON SCHEMA receiver TO PUBLIC;
-- A view's functions run with the reader's rights, so anyone may call these. They check those rights themselves.
GRANT EXECUTE ON FUNCTION receiver.sees_rows, receiver.activity, receiver.copy_activity, receiver.waiting_activity,
    receiver.rate_activity, receiver.way_back_name TO PUBLIC;
GRANT EXECUTE ON FUNCTION receiver.schema_at, receiver.metrics TO pg_monitor;
GRANT SELECT ON receiver.status, receiver.tables, receiver.sessions, receiver.conflicts, receiver.parked, receiver.ddl_log, receiver.mappings,
    receiver.prepared, receiver.way_back, receiver.withheld TO pg_monitor;

SELECT receiver.announce();

-- Follows published.sql. The logged tables that no publication has, and whose rows come by comparison instead: an
-- extension's if $2 is true, and any other if $3 is.
, compared AS (
    SELECT c.* FROM pg_class c, LATERAL (SELECT EXISTS (SELECT FROM pg_depend WHERE classid = c.tableoid AND objid = c.oid AND deptype = 'e')) e (is_extensions)
    WHERE c.oid >= 16384 AND relkind = 'r' AND relpersistence = 'p' AND relnatts > 0 AND relnamespace IS DISTINCT FROM to_regnamespace('receiver')
      AND NOT (TABLE reached_set) ? c.oid::text AND NOT EXISTS (SELECT FROM excluded WHERE oid = c.oid OFFSET 0)
      AND CASE WHEN is_extensions THEN $2::boolean ELSE $3::boolean END
      AND CASE WHEN has_schema_privilege(relnamespace, 'USAGE') AND has_table_privilege(c.oid, 'SELECT') THEN NOT row_security_active(c.oid) END
)

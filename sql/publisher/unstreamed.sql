-- Follows compared.sql. Those tables and, if $4 is true, the unlogged ones and the materialized views, each as published.sql
-- would describe a table with no key.
SELECT json_build_object(
    'oid', c.oid::bigint, 'name', json_build_object('schema', nspname, 'name', relname),
    'partitioned', false, 'identity', 'f', 'membership', json_build_object('numbers', numbers), 'storage', '', 'columns', columns),
    relkind = 'm', relispopulated
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace, LATERAL (
    SELECT json_agg(json_build_object(
        'name', attname, 'type', format_type(atttypid, atttypmod), 'type_oid', atttypid::bigint, 'typmod', atttypmod, 'key', true,
        'base', CASE WHEN atttypid >= 10000 THEN (
            SELECT json_build_object('schema', CASE WHEN s.nspname = 'pg_catalog' THEN '' ELSE s.nspname END, 'name', b.typname)
            FROM pg_type t JOIN pg_type b ON b.oid = coalesce(nullif(t.typbasetype, 0), t.oid) JOIN pg_namespace s ON s.oid = b.typnamespace
            WHERE t.oid = atttypid) END) ORDER BY attnum) AS columns, json_object_agg(attname, attnum) AS numbers
    FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND attgenerated = '') a
WHERE columns IS NOT NULL AND (c.oid IN (SELECT oid FROM compared)
    OR $4::boolean AND (relkind = 'm' OR relkind = 'r' AND relpersistence = 'u') AND nspname !~ '^(receiver|receiver_ddl_.*_[0-9a-f]{8})$'
       AND NOT EXISTS (SELECT FROM excluded WHERE oid = c.oid OFFSET 0)
       AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = c.tableoid AND objid = c.oid AND deptype = 'e'))
ORDER BY c.oid

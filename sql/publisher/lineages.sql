-- Follows published.sql. Every table, as lineage.sql has it, with the columns that would be sent. Unlogged tables and
-- those of extensions come if $2 is true, and all others if $3 is.
SELECT coalesce(jsonb_agg(lineage || jsonb_build_object(
    'digest', md5(lineage::text),
    'comes', sent IS NOT NULL OR relkind = 'r' AND ($3::boolean OR $2::boolean AND (relpersistence = 'u' OR is_extensions)),
    'columns', ARRAY(SELECT one FROM jsonb_array_elements(lineage->'columns') one WHERE coalesce(sent ? (one->>'name'), one->'is_generated' = 'false'))
) ORDER BY c.oid), '[]')
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
LEFT JOIN (SELECT oid, description #> '{membership,numbers}' FROM announced OFFSET 0) a (oid, sent) ON a.oid = c.oid,
LATERAL (SELECT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (c.tableoid, c.oid, 'e')),
@lineage@ OFFSET 0) t (is_extensions, lineage)
WHERE c.oid >= 16384 AND relkind IN ('r', 'p') AND relpersistence <> 't' AND NOT (nspname = 'receiver' AND is_extensions)

-- Runs on a shard. What src/schema/shards.rs needs to know of the table $1 there.
WITH RECURSIVE tree (oid) AS (SELECT to_regclass($1)::oid UNION SELECT inhrelid FROM tree JOIN pg_inherits ON inhparent = tree.oid)
SELECT jsonb_build_object(
    'has_parts', EXISTS (SELECT FROM pg_class WHERE oid = to_regclass($1) AND (relkind = 'p' OR relhassubclass)),
    'has_triggers', EXISTS (SELECT FROM pg_trigger WHERE tgrelid IN (TABLE tree) AND NOT tgisinternal AND tgenabled IN ('O', 'A')),
    'cascade', (SELECT min(format('ALTER TABLE %s DROP CONSTRAINT %I', conrelid::regclass, conname)) FROM pg_constraint
                WHERE confrelid IN (TABLE tree) AND conparentid = 0 AND confdeltype IN ('c', 'n', 'd')),
    'columns', (SELECT coalesce(jsonb_object_agg(attname, jsonb_build_object(
                    'type_name', format_type(atttypid, atttypmod), 'type_oid', atttypid::bigint, 'typmod', atttypmod, 'not_null', attnotnull)), '{}')
                FROM pg_attribute WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped))

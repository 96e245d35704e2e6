-- The tables of the publications in $1, as the stream will announce them. It opens a WITH list for other queries, and
-- runs on every version from 14, which is why newer catalog columns are read through to_jsonb.
WITH RECURSIVE listed AS MATERIALIZED (
    SELECT c.oid, p.pubname, to_jsonb(p) AS entry
    FROM pg_publication_tables p
    JOIN pg_namespace n ON n.nspname = p.schemaname
    JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = p.tablename
    WHERE p.pubname = ANY ($1::text[]) AND p.schemaname <> 'receiver'
), published AS MATERIALIZED (
    SELECT c.oid,
           CASE WHEN bool_and(entry->>'rowfilter' IS NOT NULL)
                THEN string_agg(DISTINCT '(' || (entry->>'rowfilter') || ')', ' OR ') END AS filter,
           max(entry->>'attnames')::jsonb AS names,
           jsonb_object_agg(l.pubname, coalesce(r.oid::bigint, 0)) AS entries,
           NOT bool_or(p.pubdelete) AS keeps_deleted
    FROM listed l
    JOIN pg_class c USING (oid)
    JOIN pg_publication p USING (pubname)
    LEFT JOIN pg_publication_rel r ON r.prrelid = c.oid AND r.prpubid = p.oid
    WHERE NOT c.relispartition
       OR NOT EXISTS (SELECT FROM pg_partition_ancestors(c.oid) a WHERE a.relid <> c.oid AND a.relid IN (SELECT oid FROM listed))
    GROUP BY c.oid
), announced AS NOT MATERIALIZED (
    SELECT c.oid, jsonb_build_object(
        'oid', c.oid::bigint,
        'name', jsonb_build_object('schema', n.nspname, 'name', c.relname),
        'partitioned', c.relkind = 'p',
        'identity', c.relreplident,
        'membership', jsonb_build_object('filter', p.filter, 'entries', p.entries, 'keeps_deleted', p.keeps_deleted,
            'partitions', below.attached_later),
        'storage', CASE c.relkind WHEN 'p' THEN below.storage ELSE c.relfilenode::text END,
        'columns', (
            SELECT coalesce(jsonb_agg(jsonb_build_object(
                'name', a.attname,
                'type', format_type(a.atttypid, a.atttypmod),
                'type_oid', a.atttypid::bigint,
                'typmod', a.atttypmod,
                'base', CASE WHEN a.atttypid >= 10000 THEN (
                    SELECT jsonb_build_object('schema', CASE WHEN s.nspname = 'pg_catalog' THEN '' ELSE s.nspname END, 'name', b.typname)
                    FROM pg_type t
                    JOIN pg_type b ON b.oid = coalesce(nullif(t.typbasetype, 0), t.oid)
                    JOIN pg_namespace s ON s.oid = b.typnamespace
                    WHERE t.oid = a.atttypid) END,
                'key', c.relreplident = 'f' OR EXISTS (
                    SELECT FROM pg_index i
                    WHERE i.indrelid = c.oid AND i.indimmediate AND a.attnum = ANY ((i.indkey::int2[])[0:i.indnkeyatts - 1])
                      AND CASE c.relreplident WHEN 'd' THEN i.indisprimary WHEN 'i' THEN i.indisreplident ELSE false END)
            ) ORDER BY a.attnum), '[]')
            FROM pg_attribute a
            WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
              AND coalesce(p.names ? a.attname, current_setting('server_version_num')::integer < 150000)
              AND (a.attgenerated = '' OR current_setting('server_version_num')::integer >= 180000))
    ) AS description
    FROM published p JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = c.relnamespace
    -- Not pg_partition_tree: being volatile, it would have every table described when only one is wanted.
    CROSS JOIN LATERAL (
        WITH RECURSIVE tree AS (
            SELECT inhrelid, xmin FROM pg_inherits WHERE inhparent = c.oid AND c.relkind = 'p' AND NOT inhdetachpending
            UNION ALL SELECT i.inhrelid, i.xmin FROM tree JOIN pg_inherits i ON i.inhparent = tree.inhrelid AND NOT inhdetachpending)
        SELECT coalesce(jsonb_object_agg(part.oid, NOT tree.xmin = (SELECT xmin FROM pg_type WHERE oid = part.reltype)), '{}') AS attached_later,
               coalesce(string_agg(part.relfilenode::text, ',' ORDER BY part.oid) FILTER (WHERE part.relkind <> 'p'), '') AS storage
        FROM tree, LATERAL (SELECT * FROM pg_class WHERE oid = inhrelid OFFSET 0) part) below
)

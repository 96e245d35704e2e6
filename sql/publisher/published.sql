-- The tables of the publications in $1, as the stream will announce them. It opens a WITH list for other queries, and
-- runs on every version from 14, which is why newer catalog columns are read in roundabout ways. It uses neither
-- pg_publication_tables nor pg_partition_tree: they ignore the snapshot, and wait for locks on tables not asked about.
WITH RECURSIVE chosen AS MATERIALIZED (
    SELECT *, to_jsonb(p)->>'pubgencols' = 's' AS sends_generated, ARRAY(
        SELECT schema.refobjid FROM pg_depend owner JOIN pg_depend schema USING (classid, objid)
        WHERE owner.refclassid = p.tableoid AND owner.refobjid = p.oid AND schema.refclassid = 'pg_namespace'::regclass) AS schemas
    FROM pg_publication p WHERE pubname = ANY ($1::text[])
), reached (publication, oid, listing) AS (
    SELECT p.oid, c.oid, 0::oid FROM chosen p JOIN pg_class c ON puballtables OR relnamespace = ANY (schemas)
    WHERE relkind IN ('r', 'p') AND relpersistence = 'p' AND c.oid >= 16384
    UNION SELECT prpubid, prrelid, r.oid FROM chosen p JOIN pg_publication_rel r ON prpubid = p.oid
    UNION SELECT publication, unnest(ARRAY(SELECT inhrelid FROM pg_inherits WHERE inhparent = r.oid AND NOT inhdetachpending)), 1
    FROM reached r WHERE (SELECT relkind FROM pg_class WHERE oid = r.oid) = 'p'
), listed AS MATERIALIZED (
    -- The row of pg_publication_rel counts unless the table's whole schema is published; 1 stands for "through a parent".
    SELECT r.oid, relispartition, pubname, puballtables, pubdelete, sends_generated,
           CASE WHEN min(listing::bigint) > 0 THEN nullif(max(listing::bigint), 1)::oid END AS listing
    FROM reached r JOIN chosen p ON p.oid = publication, LATERAL (SELECT * FROM pg_class WHERE oid = r.oid OFFSET 0) c
    WHERE (relkind = 'r' OR pubviaroot) AND relpersistence = 'p' AND relnamespace IS DISTINCT FROM to_regnamespace('receiver')
    GROUP BY 1, 2, 3, 4, 5, 6
), published AS MATERIALIZED (
    SELECT oid, array_agg(listing) AS listings, NOT bool_or(pubdelete) AS keeps_deleted, bool_or(sends_generated) AS sends_generated,
           -- Each changes when the table leaves a publication and comes back, as by a move to another schema or parent.
           jsonb_object_agg(pubname, CASE WHEN puballtables THEN 0 ELSE coalesce(listing::bigint,
               (SELECT max(xmin::text::bigint) FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = l.oid AND refclassid = 'pg_namespace'::regclass)
               + coalesce((SELECT max(xmin::text::bigint) FROM pg_inherits WHERE inhrelid = l.oid AND relispartition), 0), 0) END) AS entries
    FROM listed l
    WHERE NOT relispartition OR NOT EXISTS (SELECT FROM pg_partition_ancestors(oid) a WHERE a.relid <> l.oid AND (a.relid::oid IN (SELECT oid FROM listed)) IS TRUE)
    GROUP BY oid
), announced AS NOT MATERIALIZED (
    SELECT c.oid, jsonb_build_object(
        'oid', c.oid::bigint,
        'name', jsonb_build_object('schema', n.nspname, 'name', c.relname),
        'partitioned', c.relkind = 'p',
        'identity', c.relreplident,
        'membership', jsonb_build_object('filter', listing.filter, 'entries', p.entries, 'keeps_deleted', p.keeps_deleted,
            'partitions', below.attachments, 'numbers', sent.numbers),
        'storage', CASE c.relkind WHEN 'p' THEN below.storage ELSE c.relfilenode::text END,
        'columns', sent.columns
    ) AS description
    FROM published p JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = c.relnamespace
    CROSS JOIN LATERAL (
        SELECT CASE WHEN bool_and(qual IS NOT NULL) THEN string_agg(DISTINCT '(' || pg_get_expr(qual, c.oid) || ')', ' OR ') END AS filter,
               string_to_array(max(attrs::text), ' ')::smallint[] AS attnums
        -- Version 14 lacks these two columns, so there their names find the NULLs.
        FROM unnest(p.listings) l, (SELECT NULL::pg_node_tree AS prqual, NULL::int2vector AS prattrs) absent
        LEFT JOIN LATERAL (SELECT prqual, prattrs FROM pg_publication_rel WHERE oid = l) r (qual, attrs) ON true) listing
    CROSS JOIN LATERAL (
        WITH RECURSIVE tree AS (
            SELECT inhrelid, xmin FROM pg_inherits WHERE inhparent = c.oid AND c.relkind = 'p' AND NOT inhdetachpending
            UNION ALL SELECT i.inhrelid, i.xmin FROM tree JOIN pg_inherits i ON i.inhparent = tree.inhrelid AND NOT inhdetachpending)
        -- ATTACH PARTITION updates every column, so none is then from the command that made the table's type.
        SELECT coalesce(jsonb_object_agg(part.oid, jsonb_build_object('by', tree.xmin::text::bigint, 'with_rows', NOT EXISTS (
                   SELECT FROM pg_attribute a, pg_type t
                   WHERE attrelid = part.oid AND attnum > 0 AND t.oid = part.reltype AND a.xmin = t.xmin AND a.cmin = t.cmin))), '{}') AS attachments,
               coalesce(string_agg(part.relfilenode::text, ',' ORDER BY part.oid) FILTER (WHERE part.relkind <> 'p'), '') AS storage
        FROM tree, LATERAL (SELECT * FROM pg_class WHERE oid = inhrelid OFFSET 0) part) below
    CROSS JOIN LATERAL (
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
        ) ORDER BY a.attnum), '[]') AS columns,
        coalesce(jsonb_object_agg(a.attname, a.attnum), '{}') AS numbers
        FROM pg_attribute a
        WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
          AND coalesce(a.attnum = ANY (listing.attnums), a.attgenerated = '' OR a.attgenerated = 's' AND p.sends_generated)) sent
)

-- The tables of the publications in $1, as the stream will announce them. It opens a WITH list for other queries, and
-- runs on every version from 14, which is why newer catalog columns are read in roundabout ways. It uses neither
-- pg_publication_tables nor pg_partition_tree: they ignore the snapshot, and wait for locks on tables not asked about.
-- The comments that begin with `scope` are where catalog::scoped narrows it to a few tables.
WITH RECURSIVE chosen AS MATERIALIZED (
    SELECT *, to_jsonb(p)->>'pubgencols' = 's' AS sends_generated,
           jsonb_build_object('options', encode(sha256(textsend((to_jsonb(p) - 'oid')::text)), 'base64'), 'row', oid || ':' || xmin) AS version
    FROM pg_publication p WHERE pubname = ANY ($1::text[])
), excluded AS NOT MATERIALIZED (
    -- The tables that the subscription's `exclude` names, and their partitions.
    SELECT c.oid FROM pg_class c WHERE current_setting('receiver_exclude.tables', true) <> '' AND relkind IN ('r', 'p', 'm') AND EXISTS (
        WITH RECURSIVE above (oid) AS (
            SELECT c.oid UNION ALL SELECT (SELECT inhparent FROM pg_inherits WHERE inhrelid = above.oid) FROM above
            WHERE (SELECT relispartition FROM pg_class WHERE oid = above.oid))
        SELECT FROM above WHERE (SELECT (SELECT nspname FROM pg_namespace WHERE oid = relnamespace) || chr(1) || relname FROM pg_class WHERE oid = above.oid)
            COLLATE "C" ~ convert_from(decode(current_setting('receiver_exclude.tables', true), 'hex'), 'UTF8') COLLATE "C")
), reached AS MATERIALIZED (
    SELECT * FROM way WHERE NOT EXISTS (SELECT FROM excluded WHERE oid = way.oid OFFSET 0)
), reached_set AS MATERIALIZED (
    -- To look a table up in: the planner may have IN read all of a WITH query for each row.
    SELECT coalesce(jsonb_object_agg(oid, 0), '{}') FROM reached
), way (publication, oid, listing, path, by_parent) AS (
    -- A row for each way in which a publication has a table. `path` changes if that way is cut and made again.
    SELECT p.oid, c.oid, 0::oid, 0::bigint, false FROM chosen p JOIN pg_class c ON puballtables AND relkind IN ('r', 'p') AND c.oid >= 16384 /*scope c.oid*/
    UNION ALL
    SELECT p.oid, c.oid, 0, entry.objid::bigint + member.xmin::text::bigint, false
    FROM chosen p
    JOIN pg_depend entry ON entry.refclassid = 'pg_publication'::regclass AND entry.refobjid = p.oid
    JOIN pg_depend schema ON (schema.classid, schema.objid, schema.refclassid) = (entry.classid, entry.objid, 'pg_namespace'::regclass)
    JOIN pg_depend member ON (member.refclassid, member.refobjid, member.classid) = (schema.refclassid, schema.refobjid, 'pg_class'::regclass) /*scope member.objid*/
    JOIN pg_class c ON c.oid = member.objid AND relkind IN ('r', 'p')
    UNION ALL
    SELECT prpubid, prrelid, r.oid, r.oid::bigint, false FROM chosen p JOIN pg_publication_rel r ON prpubid = p.oid /*scope prrelid*/
    UNION ALL
    SELECT publication, inhrelid, NULL, path + attached::text::bigint, true
    FROM way r, LATERAL (SELECT inhrelid, xmin FROM pg_inherits WHERE inhparent = r.oid AND NOT inhdetachpending /*scope inhrelid*/
                         AND (SELECT relkind FROM pg_class WHERE oid = r.oid) = 'p' OFFSET 0) i (inhrelid, attached)
), listed AS MATERIALIZED (
    -- A row of pg_publication_rel, with its filter and column list, counts unless the table's whole schema is published.
    SELECT r.oid, pubname, pubinsert, pubupdate, pubdelete, pubtruncate, sends_generated, version,
           min(listing::bigint)::oid AS listing, jsonb_agg(path ORDER BY path) AS paths,
           bool_or(by_parent AND pubviaroot) AS goes_by_root,
           bool_and(coalesce(listing <> 0 AND (SELECT to_jsonb(l)->>'prqual' IS NOT NULL FROM pg_publication_rel l WHERE oid = listing), false)) AS is_filtered
    FROM reached r JOIN chosen p ON p.oid = publication, LATERAL (SELECT * FROM pg_class WHERE oid = r.oid OFFSET 0) c
    -- Before version 18 a root may be called unlogged, which says nothing of its partitions.
    WHERE CASE relkind WHEN 'r' THEN relpersistence = 'p' ELSE pubviaroot AND relpersistence <> 't' END
      AND (relnamespace IS DISTINCT FROM to_regnamespace('receiver')
           OR NOT EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e'))
    GROUP BY 1, 2, 3, 4, 5, 6, 7, 8
), published AS MATERIALIZED (
    SELECT oid, array_agg(listing) AS listings, jsonb_object_agg(pubname, paths) AS entries, jsonb_object_agg(pubname, version) AS versions,
           -- A kind of change is sent for all its rows by every publication together, or by one that has no filter.
           NOT (bool_and(pubinsert) OR bool_or(pubinsert AND NOT is_filtered)) AS skips_inserts,
           NOT (bool_and(pubupdate) OR bool_or(pubupdate AND NOT is_filtered)) AS skips_updates,
           NOT ((bool_and(pubdelete) OR bool_or(pubdelete AND NOT is_filtered)) AND bool_or(pubtruncate)) AS keeps_deleted, bool_or(sends_generated) AS sends_generated
    FROM listed GROUP BY oid HAVING NOT bool_or(goes_by_root)
), announced AS NOT MATERIALIZED (
    SELECT c.oid, jsonb_build_object(
        'oid', c.oid::bigint,
        'name', jsonb_build_object('schema', n.nspname, 'name', c.relname),
        'partitioned', c.relkind = 'p',
        'identity', c.relreplident,
        'membership', jsonb_build_object('filter', listing.filter, 'entries', p.entries, 'versions', p.versions, 'keeps_deleted', p.keeps_deleted,
            'skips_inserts', p.skips_inserts, 'skips_updates', p.skips_updates, 'partitions', below.attachments,
            'has_unlogged_partition', below.has_unlogged, 'numbers', sent.numbers,
            'definition', (SELECT jsonb_build_object('oid', c.oid::bigint, 'last_number', c.relnatts, 'digest', below.digest,
                                                     'columns', coalesce(jsonb_object_agg(attnum, xmin::text::bigint), '{}'))
                           FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped),
            'partition_identity', CASE WHEN c.relkind = 'p' AND c.relreplident = 'f' THEN (
                SELECT jsonb_agg(DISTINCT attname) FROM jsonb_object_keys(below.attachments) member
                JOIN pg_class leaf ON leaf.oid = member::oid AND leaf.relkind = 'r'
                JOIN pg_index ON indrelid = leaf.oid AND indimmediate AND CASE leaf.relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END
                JOIN pg_attribute ON attrelid = leaf.oid AND attnum = ANY ((indkey::int2[])[0:indnkeyatts - 1])) END,
            'partial_key', (SELECT coalesce(jsonb_agg(attname) FILTER (WHERE sent.numbers ? attname), '[]') FROM pg_attribute
                            WHERE attrelid = c.oid AND attnum = ANY (identity.attnums) HAVING NOT bool_and(sent.numbers ? attname))),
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
                   SELECT FROM pg_attribute a, pg_depend t
                   WHERE attrelid = part.oid AND attnum > 0 AND (classid, objid, deptype) = ('pg_type'::regclass, part.reltype, 'i')
                     AND a.xmin = t.xmin AND a.cmin = t.cmin))), '{}') AS attachments,
               coalesce(string_agg(part.relfilenode::text, ',' ORDER BY part.oid) FILTER (WHERE part.relkind <> 'p'), '') AS storage,
               coalesce(bool_or(part.relkind = 'r' AND part.relpersistence = 'u'), false) AS has_unlogged,
               -- Moves whenever a column, default, constraint, index, parent or partition does, or row security is turned on.
               (SELECT sum(version) FROM unnest(c.oid || ARRAY(SELECT inhrelid FROM tree)) member, LATERAL (
                    SELECT xmin::text::bigint FROM pg_attribute WHERE attrelid = member AND attnum > 0
                    UNION ALL SELECT oid::bigint FROM pg_attrdef WHERE adrelid = member
                    UNION ALL SELECT 1 FROM pg_class WHERE oid = member AND relrowsecurity
                    UNION ALL SELECT oid::bigint + xmin::text::bigint FROM pg_constraint WHERE conrelid = member
                    UNION ALL SELECT xmin::text::bigint + (SELECT hashtext(relname) FROM pg_class WHERE oid = indexrelid) FROM pg_index WHERE indrelid = member
                    UNION ALL SELECT xmin::text::bigint + (SELECT hashtext(relname) FROM pg_class WHERE oid = member)
                                     + (SELECT hashtext(relnamespace || relname) FROM pg_class WHERE oid = inhparent) FROM pg_inherits WHERE inhrelid = member
                ) entry (version))::text AS digest
        FROM tree, LATERAL (SELECT * FROM pg_class WHERE oid = inhrelid OFFSET 0) part) below
    LEFT JOIN LATERAL (
        SELECT (indkey::int2[])[0:indnkeyatts - 1] FROM pg_index
        WHERE indrelid = c.oid AND indimmediate AND CASE c.relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END
        LIMIT 1) identity (attnums) ON true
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
            'key', c.relreplident = 'f' OR coalesce(a.attnum = ANY (identity.attnums), false)
        ) ORDER BY a.attnum), '[]') AS columns,
        coalesce(jsonb_object_agg(a.attname, a.attnum), '{}') AS numbers
        FROM pg_attribute a
        WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
          AND coalesce(a.attnum = ANY (listing.attnums), a.attgenerated = '' OR a.attgenerated = 's' AND p.sends_generated)) sent
)

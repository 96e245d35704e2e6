-- Follows published.sql. Every sequence of the database, in the form that src/publisher/sequences.rs reads.
, family (oid) AS (
    SELECT oid FROM published
    UNION SELECT a.relid FROM published p, pg_partition_ancestors(p.oid) a
    UNION SELECT unnest(ARRAY(SELECT jsonb_object_keys(description #> '{membership,partitions}')::oid))
          FROM announced WHERE oid IN (SELECT oid FROM pg_class WHERE relkind = 'p')
), used AS (
    SELECT d.objid AS sequence, d.refobjid AS tab, d.refobjsubid AS col FROM pg_depend d
    WHERE d.classid = 'pg_class'::regclass AND d.refclassid = 'pg_class'::regclass AND d.deptype IN ('a', 'i') AND d.refobjsubid > 0
    UNION
    SELECT d.refobjid, adrelid, 0 FROM pg_depend d JOIN pg_attrdef a ON d.classid = 'pg_attrdef'::regclass AND a.oid = d.objid
    WHERE d.refclassid = 'pg_class'::regclass
), drawing AS MATERIALIZED (
    SELECT proname, prosrc FROM pg_proc WHERE oid >= 16384 AND prosrc ~* '(next|set)val'
), code (text) AS MATERIALIZED (
    -- The server does not track a sequence that is named in a string.
    SELECT lower(prosrc) FROM drawing
    UNION ALL SELECT lower(prosrc) FROM pg_proc WHERE oid >= 16384
              AND regexp_split_to_array(lower(prosrc), '\W+') && ARRAY(SELECT lower(proname::text) COLLATE "C" FROM drawing)
    UNION ALL SELECT lower(replace(encode(tgargs, 'escape'), '\000', ' ')) FROM pg_trigger WHERE tgnargs > 0 AND tgrelid IN (TABLE family)
    UNION ALL SELECT lower(pg_get_expr(adbin, adrelid)) FROM pg_attrdef d
              WHERE adrelid IN (TABLE family) AND adbin::text ~ ':consttype (19|25|1043) '
), word (name) AS (
    SELECT regexp_split_to_table(text, '\W+') FROM code
), whole_schema (oid) AS (
    SELECT schema.refobjid FROM chosen p
    JOIN pg_depend entry ON entry.refclassid = 'pg_publication'::regclass AND entry.refobjid = p.oid
    JOIN pg_depend schema ON (schema.classid, schema.objid, schema.refclassid) = (entry.classid, entry.objid, 'pg_namespace'::regclass)
)
SELECT coalesce(jsonb_agg(s), '[]') FROM (
    SELECT DISTINCT ON (c.oid) c.oid::bigint, c.oid::regclass::text AS name, used.tab::bigint AS tab, attname AS col, readable, standalone,
           CASE WHEN needed THEN 'needed'
                WHEN c.oid NOT IN (SELECT sequence FROM used)
                     AND c.relnamespace IN (SELECT relnamespace FROM pg_class JOIN family USING (oid)) THEN 'nearby'
                ELSE 'none' END AS reach
    FROM pg_class c
    LEFT JOIN used ON used.sequence = c.oid AND used.tab IN (TABLE family)
    LEFT JOIN pg_attribute ON attrelid = used.tab AND attnum = used.col
    CROSS JOIN LATERAL (
        SELECT has_table_privilege(c.oid, 'SELECT') AND has_schema_privilege(c.relnamespace, 'USAGE'),
               used.tab IS NULL AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = c.tableoid AND objid = c.oid AND deptype <> 'n'),
               used.tab IS NOT NULL OR EXISTS (SELECT FROM chosen WHERE puballtables) OR c.relnamespace IN (TABLE whole_schema)
               OR EXISTS (SELECT FROM pg_depend WHERE refclassid = c.tableoid AND refobjid = c.oid AND classid <> 'pg_attrdef'::regclass AND deptype = 'n')
               OR CASE WHEN c.relname ~ '\W' THEN EXISTS (SELECT FROM code WHERE strpos(text, lower(c.relname::text)) > 0)
                       ELSE lower(c.relname::text) IN (TABLE word) END
    ) facts (readable, standalone, needed)
    WHERE c.relkind = 'S' AND c.relpersistence <> 't' AND (c.relnamespace IS DISTINCT FROM to_regnamespace('receiver')
           OR NOT EXISTS (SELECT FROM pg_depend WHERE classid = c.tableoid AND objid = c.oid AND deptype = 'e'))
      AND c.relnamespace NOT IN (SELECT oid FROM pg_namespace WHERE nspname ~ '^_pg_receiver_fence')
    ORDER BY c.oid, used.col DESC) s

-- Runs on both servers. The properties of tables and sequences, each with the statement that gives it and the one that
-- takes it away, as crates/dump reads them. $1 lists the tablespaces that the subscriber has.
WITH relation AS (
    SELECT c.*, c.tableoid AS class, nspname, c.oid::regclass::text AS name, format('ALTER TABLE %s ', c.oid::regclass) AS alter_all,
           format('ALTER TABLE ONLY %s ', c.oid::regclass) AS alter_one
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE c.oid >= 16384 AND nspname !~ '^(pg_.*|receiver|receiver_ddl_.*_[0-9a-f]{8}|information_schema|_pg_receiver_fence.*)$'
      AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = c.tableoid AND objid = c.oid AND deptype = 'e')
), property (relation, place, kind, part, class, oid, make, remove, replace) AS (
    SELECT r.oid, 1000 * p.place + attnum, p.kind, attname || p.option, r.class, r.oid, p.make, p.remove, p.replace
    FROM relation r
    JOIN pg_attribute a ON attrelid = r.oid AND attnum > 0 AND NOT attisdropped
    JOIN pg_type t ON t.oid = atttypid
    LEFT JOIN pg_attrdef d ON adrelid = attrelid AND adnum = attnum
    CROSS JOIN LATERAL (SELECT format('%sALTER COLUMN %I ', alter_one, attname), format('%sALTER COLUMN %I ', alter_all, attname),
                               pg_get_expr(adbin, adrelid), relkind IN ('r', 'p')) x (one, each, expression, is_table)
    CROSS JOIN LATERAL (
        SELECT 0, 'COLUMN', '', format('%sADD COLUMN %I %s', alter_all, attname, format_type(atttypid, atttypmod))
                   || CASE WHEN attcollation <> typcollation THEN ' COLLATE ' || attcollation::regcollation ELSE '' END
                   || CASE attgenerated WHEN '' THEN '' ELSE format(' GENERATED ALWAYS AS (%s) %s', expression,
                                                                    CASE attgenerated WHEN 's' THEN 'STORED' ELSE 'VIRTUAL' END) END,
               format('%sDROP COLUMN %I', alter_all, attname), CASE WHEN attgenerated <> '' THEN format('%sSET EXPRESSION AS (%s)', each, expression) END
        WHERE is_table
        -- From version 18 it has a name, which only the table that does not inherit it can change.
        UNION ALL SELECT 2, 'NOT NULL', '', CASE WHEN coninhcount = 0 THEN format('%sADD CONSTRAINT %I %s', alter_all, conname, pg_get_constraintdef(k.oid))
                                                 ELSE each || 'SET NOT NULL' END, each || 'DROP NOT NULL', NULL
        FROM (SELECT) one_row LEFT JOIN pg_constraint k ON conrelid = attrelid AND contype = 'n' AND conkey[1] = attnum
        WHERE is_table AND attnotnull AND coalesce(convalidated, true)
        UNION ALL SELECT 4, 'DEFAULT', '', one || 'SET DEFAULT ' || expression, one || 'DROP DEFAULT', NULL
        WHERE expression IS NOT NULL AND attgenerated = ''
        UNION ALL SELECT 4, 'IDENTITY', '', make, each || 'DROP IDENTITY IF EXISTS', make
        FROM concat(each, 'SET GENERATED ', CASE attidentity WHEN 'a' THEN 'ALWAYS' ELSE 'BY DEFAULT' END) make
        WHERE attidentity <> '' AND NOT relispartition
        UNION ALL SELECT 4, 'STORAGE', '', one || 'SET STORAGE ' || (words->>attstorage::text), one || 'SET STORAGE ' || (words->>typstorage::text), NULL
        FROM (SELECT '{"p": "PLAIN", "e": "EXTERNAL", "m": "MAIN", "x": "EXTENDED"}'::jsonb) w (words) WHERE is_table AND attstorage <> typstorage
        UNION ALL SELECT 4, 'COMPRESSION', '', one || 'SET COMPRESSION ' || CASE attcompression WHEN 'l' THEN 'lz4' ELSE 'pglz' END,
                         one || 'SET COMPRESSION DEFAULT', NULL WHERE is_table AND attcompression <> ''
        UNION ALL SELECT 4, 'STATISTICS TARGET', '', one || 'SET STATISTICS ' || attstattarget, one || 'SET STATISTICS -1', NULL
        WHERE is_table AND attstattarget >= 0
        UNION ALL SELECT 4, 'OPTION', ' ' || option_name, format('%sSET (%I = %L)', one, option_name, option_value), format('%sRESET (%I)', one, option_name), NULL
        -- Some releases keep notes of their own among these.
        FROM pg_options_to_table(attoptions) WHERE starts_with(option_name, 'n_distinct')
    ) p (place, kind, option, make, remove, replace)
    WHERE relkind IN ('r', 'p', 'v', 'm', 'f')
    UNION ALL
    SELECT r.oid, 6000, 'CHECK CONSTRAINT', conname, c.tableoid, c.oid,
           format('%sADD CONSTRAINT %I %s', alter_all, conname, pg_get_constraintdef(c.oid)), format('%sDROP CONSTRAINT %I', alter_all, conname), NULL
    FROM relation r JOIN pg_constraint c ON conrelid = r.oid WHERE contype = 'c' AND coninhcount = 0
    UNION ALL
    SELECT r.oid, 7000, p.kind, p.part, r.class, r.oid, alter_one || p.make, alter_one || p.remove, NULL
    FROM relation r CROSS JOIN LATERAL (
        SELECT 'OPTION', prefix || option_name, format('SET (%s%I = %L)', prefix, option_name, option_value), format('RESET (%s%I)', prefix, option_name)
        FROM (SELECT '', reloptions UNION ALL SELECT 'toast.', t.reloptions FROM pg_class t WHERE t.oid = r.reltoastrelid) o (prefix, options),
             pg_options_to_table(options)
        UNION ALL SELECT 'UNLOGGED', NULL, 'SET UNLOGGED', 'SET LOGGED' WHERE relpersistence = 'u' AND relkind = 'r'
        UNION ALL SELECT 'ACCESS METHOD OF TABLE', NULL, format('SET ACCESS METHOD %I', amname), 'SET ACCESS METHOD heap'
        FROM pg_am m WHERE m.oid = relam AND amname <> 'heap'
        UNION ALL SELECT 'REPLICA IDENTITY', NULL, 'REPLICA IDENTITY ' || CASE relreplident WHEN 'f' THEN 'FULL' ELSE 'NOTHING' END, 'REPLICA IDENTITY DEFAULT'
        WHERE relreplident IN ('f', 'n')
        UNION ALL SELECT 'ROW SECURITY', NULL, 'ENABLE ROW LEVEL SECURITY', 'DISABLE ROW LEVEL SECURITY' WHERE relrowsecurity
        UNION ALL SELECT 'FORCED ROW SECURITY', NULL, 'FORCE ROW LEVEL SECURITY', 'NO FORCE ROW LEVEL SECURITY' WHERE relforcerowsecurity
        UNION ALL SELECT 'TYPE OF TABLE', NULL, 'OF ' || reloftype::regtype, 'NOT OF' WHERE reloftype <> 0
        UNION ALL SELECT 'INHERITANCE', inhparent::regclass::text, 'INHERIT ' || inhparent::regclass, 'NO INHERIT ' || inhparent::regclass
        FROM pg_inherits WHERE inhrelid = r.oid AND NOT relispartition
        UNION ALL SELECT 'PARTITION KEY', NULL, 'PARTITION BY ' || pg_get_partkeydef(r.oid), NULL WHERE relkind = 'p'
    ) p (kind, part, make, remove)
    WHERE relkind IN ('r', 'p')
    UNION ALL
    SELECT r.oid, 7000, 'TABLESPACE', NULL, r.class, r.oid, make, alter_one || 'SET TABLESPACE ' || (
        SELECT quote_ident(spcname) FROM pg_database d JOIN pg_tablespace s ON s.oid = dattablespace WHERE datname = current_database()), make
    FROM relation r JOIN pg_tablespace s ON s.oid = reltablespace, format('%sSET TABLESPACE %I', alter_one, spcname) make WHERE spcname = ANY ($1::text[])
    UNION ALL
    SELECT r.oid, 7000, 'SEQUENCE OPTIONS', NULL, r.class, r.oid, make, NULL, make
    FROM relation r JOIN pg_sequence ON seqrelid = r.oid,
         format('ALTER SEQUENCE %s AS %s INCREMENT %s MINVALUE %s MAXVALUE %s START %s CACHE %s %s', name, seqtypid::regtype, seqincrement,
                seqmin, seqmax, seqstart, seqcache, CASE WHEN seqcycle THEN 'CYCLE' ELSE 'NO CYCLE' END) make
)
SELECT json_strip_nulls(json_build_object(
    'kind', kind, 'schema', nspname, 'name', concat_ws(' ', relname, part), 'owner', pg_get_userbyid(relowner), 'is_property', true,
    'id', json_build_object('class', p.class::bigint, 'oid', p.oid::bigint), 'relation', json_build_array(name, r.oid::bigint),
    'statements', ARRAY[make], 'drop', remove, 'replace', replace))
FROM property p JOIN relation r ON r.oid = p.relation
ORDER BY place, r.oid, part

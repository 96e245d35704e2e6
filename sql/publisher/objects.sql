-- Follows published.sql. Describes the objects in $2 (each 'catalog:oid') and all that they need, in the form that
-- src/schema/object.rs reads. Relations that have nothing to do with the publications are left out, unless their key ends in ':named'.
-- A WITH query has no index and no statistics, so one that is searched for each object is made a JSON object first.
, descent (oid, under) AS (
    SELECT oid, oid::bigint FROM published
    UNION ALL SELECT unnest(ARRAY(SELECT inhrelid FROM pg_inherits WHERE inhparent = d.oid AND NOT inhdetachpending)), under
    FROM descent d WHERE (SELECT relkind FROM pg_class WHERE oid = d.oid) = 'p'
), family AS MATERIALIZED (
    -- Published tables, the partitions under them, and the partitioned tables over them.
    SELECT oid, max(under) AS under FROM (
        TABLE descent
        UNION ALL SELECT oid, 0 FROM reached r WHERE (SELECT relkind FROM pg_class WHERE oid = r.oid) = 'p'
        UNION ALL SELECT a.relid, 0 FROM published p JOIN pg_class c USING (oid), pg_partition_ancestors(p.oid) a WHERE c.relispartition
    ) member GROUP BY oid
), root_of AS MATERIALIZED (
    SELECT coalesce(jsonb_object_agg(oid, under), '{}') FROM family
), asked AS (
    SELECT split_part(key, ':', 1)::regclass::oid AS class, split_part(key, ':', 2)::oid AS oid FROM unnest($2::text[]) key
    UNION
    SELECT 'pg_class'::regclass, heir.oid FROM asked, LATERAL (
        SELECT inhrelid FROM pg_inherits WHERE inhparent = asked.oid AND asked.class = 'pg_class'::regclass
          AND (SELECT relhassubclass FROM pg_class WHERE oid = asked.oid)
        UNION ALL SELECT objid FROM pg_depend  -- the tables that are of a type
        WHERE (refclassid, refobjid, classid, objsubid) = (asked.class, asked.oid, 'pg_class'::regclass, 0) AND asked.class = 'pg_type'::regclass
          AND (SELECT reloftype FROM pg_class WHERE oid = objid) = asked.oid) heir (oid)
), needed (class, oid) AS (
    SELECT class, oid FROM asked
    WHERE class <> 'pg_class'::regclass OR format('pg_class:%s:named', oid) IN (SELECT unnest($2::text[])) OR (TABLE root_of) ? oid::text OR (SELECT relkind FROM pg_class c WHERE c.oid = asked.oid) IN ('S', 'c')
       OR EXISTS (SELECT FROM pg_class c JOIN pg_type t ON t.oid = reltype JOIN pg_depend d ON refclassid = t.tableoid AND refobjid IN (t.oid, typarray)
                  WHERE c.oid = asked.oid AND deptype = 'n')
    UNION
    SELECT next.class, next.oid
    FROM needed x
    CROSS JOIN LATERAL (SELECT max(refobjid::bigint)::oid AS extension FROM pg_depend WHERE classid = x.class AND objid = x.oid AND deptype = 'e') member
    CROSS JOIN LATERAL (
        SELECT 'pg_extension'::regclass::oid, member.extension
        UNION ALL  -- what it refers to; a table not for the sake of a foreign key or an owned sequence
        SELECT d.refclassid, d.refobjid
        FROM pg_depend d
        LEFT JOIN pg_class target ON d.refclassid = 'pg_class'::regclass AND target.oid = d.refobjid
        WHERE d.classid = x.class AND d.objid = x.oid AND d.deptype IN ('n', 'a', 'i') AND member.extension IS NULL
          AND d.refclassid <> 'pg_constraint'::regclass
          AND (target.oid IS NULL OR target.relkind = 'S'
               OR x.class = ANY ('{pg_type,pg_rewrite,pg_proc,pg_attrdef}'::regclass[]) AND target.relkind IN ('r', 'p', 'v', 'm', 'f')
               OR x.class = 'pg_class'::regclass AND target.relkind IN ('r', 'p') AND (TABLE root_of) ? target.oid::text
                  AND EXISTS (SELECT FROM pg_inherits WHERE inhrelid = x.oid AND inhparent = target.oid))
        UNION ALL  -- its parts: defaults, constraints, indexes and owned sequences
        SELECT d.classid, d.objid
        FROM pg_depend d
        LEFT JOIN pg_class part ON d.classid = 'pg_class'::regclass AND part.oid = d.objid
        WHERE d.refclassid = x.class AND d.refobjid = x.oid AND d.deptype IN ('a', 'i')
          AND (member.extension IS NULL) AND x.class IN ('pg_class'::regclass, 'pg_type'::regclass, 'pg_constraint'::regclass)
          AND (d.classid IN ('pg_attrdef'::regclass, 'pg_constraint'::regclass) AND x.class <> 'pg_constraint'::regclass
               OR part.relkind IN ('i', 'I', 'S', 'c'))
          AND (x.class <> 'pg_class'::regclass OR (TABLE root_of) ? x.oid::text OR (SELECT relkind FROM pg_class WHERE oid = x.oid) IN ('i', 'I', 'c'))
        UNION ALL  -- a view's query, the members of an operator class or family, and casts, whose use the server does not track
        SELECT d.classid, d.objid FROM pg_depend d
        WHERE d.refclassid = x.class AND d.refobjid = x.oid AND member.extension IS NULL AND CASE d.classid
            WHEN 'pg_rewrite'::regclass THEN d.deptype = 'i'
            WHEN 'pg_cast'::regclass THEN d.deptype = 'n'
            ELSE d.classid IN ('pg_amop'::regclass, 'pg_amproc'::regclass) AND x.class IN ('pg_opclass'::regclass, 'pg_opfamily'::regclass) END
        UNION ALL  -- the server does not track what a function's text calls, so look for the names
        SELECT 'pg_proc'::regclass, callee.oid
        FROM pg_proc caller JOIN pg_proc callee ON callee.oid >= 16384 AND strpos(translate(lower(caller.prosrc), E'" \n', ''), translate(lower(callee.proname), '" ', '') || '(') > 0
        WHERE x.class = 'pg_proc'::regclass AND caller.oid = x.oid AND member.extension IS NULL
        UNION ALL  -- nor what else the text names, in the function's own schema, in public, or in one that it names too
        SELECT named.class, named.oid
        FROM pg_proc caller, regexp_split_to_array(caller.prosrc || ' ' || lower(caller.prosrc), '\W+') words, LATERAL (
            SELECT tableoid, oid, cfgnamespace FROM pg_ts_config WHERE cfgname = ANY (words::name[])
            UNION ALL SELECT tableoid, oid, dictnamespace FROM pg_ts_dict WHERE dictname = ANY (words::name[])
            UNION ALL SELECT tableoid, oid, collnamespace FROM pg_collation WHERE collname = ANY (words::name[])
            UNION ALL SELECT tableoid, oid, typnamespace FROM pg_type WHERE typname = ANY (words::name[])
                AND (typrelid = 0 OR (SELECT relkind FROM pg_class c WHERE c.oid = typrelid) = 'c')
            UNION ALL SELECT tableoid, oid, relnamespace FROM pg_class WHERE relname = ANY (words::name[])
                AND (relkind = 'S' OR relkind = 'v' AND caller.provolatile = 'i')) named (class, oid, namespace)
        WHERE x.class = 'pg_proc'::regclass AND caller.oid = x.oid AND member.extension IS NULL
          AND (named.namespace = caller.pronamespace OR (SELECT nspname::text FROM pg_namespace WHERE oid = named.namespace) = ANY (words || '{public}'))
    ) next (class, oid)
    WHERE next.oid >= 16384
), own AS MATERIALIZED (
    SELECT class, oid FROM needed x
    WHERE NOT EXISTS (SELECT FROM pg_depend WHERE classid = x.class AND objid = x.oid AND deptype = 'e')
), own_relation AS MATERIALIZED (
    SELECT class, c.* FROM own, LATERAL (SELECT * FROM pg_class WHERE oid = own.oid OFFSET 0) c WHERE class = 'pg_class'::regclass
), whole_row_check AS MATERIALIZED (
    -- What it calls may take the table's row type, and so cannot be made before the table.
    SELECT c.oid FROM own JOIN pg_constraint c USING (oid) WHERE class = c.tableoid AND contype = 'c' AND conrelid <> 0 AND (0 = ANY (conkey) OR EXISTS (
        SELECT FROM pg_depend call JOIN pg_depend taken ON (taken.classid, taken.objid) = (call.refclassid, call.refobjid)
        JOIN pg_type t ON (t.tableoid, t.oid) = (taken.refclassid, taken.refobjid)
        WHERE (call.classid, call.objid) = (c.tableoid, c.oid) AND call.refclassid = 'pg_proc'::regclass
          AND (SELECT relkind FROM pg_class WHERE oid = t.typrelid) IN ('r', 'p')))
), relation AS NOT MATERIALIZED (
    SELECT c.*, n.nspname, jsonb_build_object('schema', n.nspname, 'name', c.relname) AS name
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
), sequence_options AS NOT MATERIALIZED (
    SELECT seqrelid, seqtypid::regtype AS type,
           format('INCREMENT %s MINVALUE %s MAXVALUE %s START %s CACHE %s %s', seqincrement, seqmin, seqmax, seqstart,
                  seqcache, CASE WHEN seqcycle THEN 'CYCLE' ELSE 'NO CYCLE' END) AS options
    FROM pg_sequence
), attribute AS NOT MATERIALIZED (
    SELECT a.attrelid, a.attnum, a.attname, jsonb_build_object(
        'number', a.attnum,
        'name', a.attname,
        'type', format_type(a.atttypid, a.atttypmod) || CASE WHEN a.attcollation <> t.typcollation THEN ' COLLATE ' || a.attcollation::regcollation ELSE '' END,
        'type_oid', a.atttypid::bigint,
        'not_null', a.attnotnull AND coalesce(k.convalidated, true),
        'not_null_name', k.conname,
        'not_null_is_local', coalesce(k.conislocal, false),
        -- Before version 18 only a child that lacks it shows this.
        'not_null_no_inherit', coalesce(k.connoinherit, a.attnotnull AND (SELECT relhassubclass AND relkind <> 'p' FROM pg_class WHERE oid = a.attrelid) AND EXISTS (
            WITH RECURSIVE tree (oid) AS (SELECT a.attrelid UNION SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = tree.oid)
            SELECT FROM tree JOIN pg_attribute child ON child.attrelid = tree.oid WHERE child.attname = a.attname AND NOT child.attnotnull)),
        'inherited', NOT a.attislocal,
        'default', CASE WHEN a.attgenerated = '' THEN pg_get_expr(d.adbin, d.adrelid) END,
        'generated', CASE WHEN a.attgenerated <> '' THEN format('(%s) %s', pg_get_expr(d.adbin, d.adrelid), CASE a.attgenerated WHEN 's' THEN 'STORED' ELSE 'VIRTUAL' END) END,
        'identity', CASE a.attidentity WHEN 'a' THEN 'ALWAYS' WHEN 'd' THEN 'BY DEFAULT' END,
        'sequence', CASE WHEN a.attidentity <> '' THEN (
            SELECT format('SEQUENCE NAME %s %s', s.seqrelid::regclass, s.options)
            FROM pg_depend o JOIN sequence_options s ON s.seqrelid = o.objid
            WHERE o.classid = 'pg_class'::regclass AND o.refclassid = 'pg_class'::regclass
              AND o.refobjid = a.attrelid AND o.refobjsubid = a.attnum AND o.deptype = 'i') END,
        'storage', CASE WHEN a.attstorage <> t.typstorage
                        THEN CASE a.attstorage WHEN 'p' THEN 'PLAIN' WHEN 'e' THEN 'EXTERNAL' WHEN 'm' THEN 'MAIN' ELSE 'EXTENDED' END END,
        'missing', (
            WITH RECURSIVE tree (oid) AS (
                SELECT a.attrelid
                UNION ALL SELECT unnest(ARRAY(SELECT inhrelid FROM pg_inherits WHERE inhparent = tree.oid)) FROM tree
                WHERE (SELECT relkind FROM pg_class WHERE oid = tree.oid) = 'p')
            SELECT max((SELECT attmissingval::text FROM pg_attribute WHERE attrelid = tree.oid AND attname = a.attname AND atthasmissing)) FROM tree)
    ) AS description
    FROM pg_attribute a
    JOIN pg_type t ON t.oid = a.atttypid
    LEFT JOIN pg_attrdef d ON d.adrelid = a.attrelid AND d.adnum = a.attnum
    LEFT JOIN pg_constraint k ON k.conrelid = a.attrelid AND k.contype = 'n' AND k.conkey[1] = a.attnum
    WHERE a.attnum > 0 AND NOT a.attisdropped
)@others@, described (class, oid, kind, namespace, name, owner, parent, details) AS (
    SELECT class, oid, 'other', namespace, name::text, owner, NULL::oid, jsonb_build_object(
        'word', upper(translate(i.type, '-', ' ')), 'identity', identity, 'address', to_jsonb(a), 'statements', array_remove(statements, NULL),
        'columns', (SELECT coalesce(jsonb_agg(description ORDER BY attnum), '[]') FROM attribute WHERE attrelid = oid AND class = 'pg_class'::regclass))
    FROM other, pg_identify_object(class, oid, 0) i (type, schema, short_name, identity), pg_identify_object_as_address(class, oid, 0) a
    UNION ALL
    SELECT class, oid, 'schema', oid, nspname::text, nspowner, NULL::oid, jsonb_build_object('users', ARRAY(
        SELECT rolname FROM pg_roles r WHERE NOT rolsuper AND r.oid >= 16384 AND has_schema_privilege(r.oid, own.oid, 'USAGE') ORDER BY 1))
    FROM own JOIN pg_namespace USING (oid) WHERE class = 'pg_namespace'::regclass
    UNION ALL
    SELECT class, oid, 'extension', extnamespace, extname, NULL, NULL, jsonb_build_object('version', extversion, 'closed', ARRAY(
        SELECT jsonb_build_array(p.oid::regprocedure::text, ARRAY(
                   SELECT rolname FROM pg_roles r WHERE NOT rolsuper AND r.oid >= 16384 AND has_function_privilege(r.oid, p.oid, 'EXECUTE') ORDER BY 1))
        FROM pg_depend JOIN pg_proc p ON (p.tableoid, p.oid) = (classid, objid)
        WHERE (refclassid, refobjid, deptype) = (class, own.oid, 'e') AND proacl IS NOT NULL AND NOT EXISTS (SELECT FROM aclexplode(proacl) WHERE grantee = 0)
        ORDER BY p.oid))
    FROM own JOIN pg_extension USING (oid) WHERE class = 'pg_extension'::regclass
    UNION ALL
    SELECT class, oid, 'collation', collnamespace, collname, collowner, NULL, jsonb_build_object('definition', format('(%s, DETERMINISTIC = %s)',
        CASE collprovider WHEN 'c' THEN format('LC_COLLATE = %L, LC_CTYPE = %L', collcollate, collctype)
        ELSE format('PROVIDER = %s, LOCALE = %L', CASE collprovider WHEN 'i' THEN 'icu' ELSE 'builtin' END,
                    coalesce(to_jsonb(c)->>'colllocale', to_jsonb(c)->>'colliculocale', collcollate::text)) END
        || coalesce(', RULES = ' || quote_literal(to_jsonb(c)->>'collicurules'), ''), collisdeterministic::text))
    FROM own JOIN pg_collation c USING (oid) WHERE class = 'pg_collation'::regclass
    UNION ALL
    SELECT class, oid, CASE typtype WHEN 'e' THEN 'enum' WHEN 'd' THEN 'domain' WHEN 'r' THEN 'range' ELSE 'composite' END,
           typnamespace, typname, typowner, NULL, jsonb_build_object(
        'labels', (SELECT coalesce(jsonb_agg(jsonb_build_array(e.oid::bigint, enumlabel) ORDER BY enumsortorder), '[]') FROM pg_enum e WHERE enumtypid = t.oid),
        'columns', (SELECT coalesce(jsonb_agg(description ORDER BY attnum), '[]') FROM attribute WHERE attrelid = t.typrelid),
        'default', pg_get_expr(typdefaultbin, 0),
        'not_null', typnotnull,
        'not_null_name', (SELECT min(conname::text) FROM pg_constraint WHERE contypid = t.oid AND contype = 'n'),
        'definition', CASE typtype
            WHEN 'd' THEN format_type(typbasetype, typtypmod) || CASE WHEN typcollation <> (SELECT b.typcollation FROM pg_type b WHERE b.oid = t.typbasetype)
                                                                      THEN ' COLLATE ' || typcollation::regcollation ELSE '' END
            WHEN 'r' THEN (SELECT concat_ws(', ', 'SUBTYPE = ' || format_type(rngsubtype, NULL), 'MULTIRANGE_TYPE_NAME = ' || format_type(rngmultitypid, NULL),
                                            'COLLATION = ' || nullif(rngcollation, 0)::regcollation, 'SUBTYPE_DIFF = ' || nullif(rngsubdiff::oid, 0)::regproc,
                                            (SELECT format('SUBTYPE_OPCLASS = %s.%I', opcnamespace::regnamespace, opcname) FROM pg_opclass o
                                             WHERE o.oid = rngsubopc AND NOT opcdefault))
                           FROM pg_range WHERE rngtypid = t.oid)
            ELSE '' END)
    FROM own JOIN pg_type t USING (oid)
    WHERE class = 'pg_type'::regclass AND (typtype IN ('e', 'd', 'r') OR (SELECT relkind FROM pg_class c WHERE c.oid = typrelid) = 'c')
    UNION ALL
    SELECT class, oid, 'function', pronamespace, proname, proowner, NULL,
           jsonb_build_object('definition', pg_get_functiondef(oid), 'arguments', oidvectortypes(proargtypes))
    FROM own JOIN pg_proc p USING (oid)
    WHERE class = 'pg_proc'::regclass AND prokind = 'f'
      AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = class AND objid = p.oid AND deptype = 'i')
    UNION ALL
    SELECT class, c.oid, 'sequence', relnamespace, relname, relowner, d.refobjid, jsonb_build_object(
        'definition', format('AS %s %s', s.type, s.options),
        'owned_by', (SELECT attname FROM pg_attribute WHERE attrelid = d.refobjid AND attnum = d.refobjsubid))
    FROM own_relation c JOIN sequence_options s ON s.seqrelid = c.oid
    LEFT JOIN pg_depend d ON d.classid = class AND d.objid = c.oid AND d.refclassid = class AND d.deptype IN ('a', 'i')
    WHERE d.deptype IS DISTINCT FROM 'i'
    UNION ALL
    SELECT class, c.oid, 'table', relnamespace, relname, relowner, c.oid, jsonb_build_object(
        'published', (SELECT jsonb_object_agg(oid, description) FROM announced
                      WHERE (SELECT jsonb_object_agg(oid, 0) FROM own WHERE class = 'pg_class'::regclass) ? announced.oid::text)->c.oid::text,
        'columns', (SELECT coalesce(jsonb_agg(description ORDER BY attnum), '[]') FROM attribute WHERE attrelid = c.oid),
        'partition_key', pg_get_partkeydef(c.oid),
        'has_row_security', relrowsecurity,
        'bound', pg_get_expr(relpartbound, c.oid),
        'parents', (SELECT coalesce(jsonb_agg(r.name ORDER BY inhseqno), '[]') FROM pg_inherits JOIN relation r ON r.oid = inhparent
                    WHERE inhrelid = c.oid AND (TABLE root_of) ? inhparent::text),
        'partitions', (SELECT coalesce(jsonb_agg(inhrelid::bigint), '[]') FROM pg_inherits WHERE inhparent = c.oid AND c.relkind = 'p'),
        'definition', (SELECT coalesce(string_agg(format('%I = %L', option_name, option_value), ', '), '') FROM pg_options_to_table(reloptions)),
        'identity', CASE relreplident WHEN 'd' THEN 'DEFAULT' WHEN 'f' THEN 'FULL' WHEN 'n' THEN 'NOTHING' ELSE (
            SELECT format('USING INDEX %I', i.relname) FROM pg_index JOIN pg_class i ON i.oid = indexrelid WHERE indrelid = c.oid AND indisreplident) END)
    FROM own_relation c WHERE relkind IN ('r', 'p') AND (TABLE root_of) ? c.oid::text
    UNION ALL
    SELECT class, c.oid, 'index', c.relnamespace, c.relname, c.relowner, indrelid, jsonb_build_object(
        'unique', indisunique, 'is_identity', indisreplident, 'not_valid', NOT indisvalid,
        'inherits', (SELECT inhparent::regclass::text FROM pg_inherits WHERE inhrelid = c.oid),
        'definition', substr(text, strpos(text, target) + length(target)))
    FROM own_relation c JOIN pg_index ON indexrelid = c.oid JOIN relation t ON t.oid = indrelid,
         pg_get_indexdef(c.oid) text, format(' %I.%I USING ', t.nspname, t.relname) target
    WHERE (indisvalid OR c.relkind = 'I')
      AND NOT EXISTS (SELECT FROM pg_constraint WHERE conrelid = indrelid AND conindid = c.oid AND contype IN ('p', 'u', 'x'))
    UNION ALL
    SELECT class, c.oid, CASE WHEN contypid <> 0 THEN 'domain_check' WHEN contype = 'c' THEN 'check' WHEN contype = 'f' THEN 'foreign_key' ELSE 'key' END,
           connamespace, conname, (SELECT typowner FROM pg_type WHERE oid = contypid), nullif(conrelid, 0), jsonb_build_object(
        'definition', pg_get_constraintdef(c.oid), 'unique', contype IN ('p', 'u', 'x'), 'not_valid', NOT convalidated,
        'is_inherited', contype = 'c' AND NOT conislocal,
        'may_read_tables', contype = 'c' AND (c.oid IN (TABLE whole_row_check) OR EXISTS (
            SELECT FROM pg_depend JOIN pg_proc p ON refclassid = 'pg_proc'::regclass AND p.oid = refobjid WHERE classid = class AND objid = c.oid AND provolatile <> 'i')),
        'is_identity', contype <> 'f' AND coalesce((SELECT indisreplident OR indisprimary AND (SELECT relreplident FROM pg_class WHERE oid = indrelid) = 'd'
                                                    FROM pg_index WHERE indexrelid = conindid), false),
        'inherits', CASE WHEN contype <> 'f' THEN (SELECT inhparent::regclass::text FROM pg_inherits WHERE inhrelid = conindid) END,
        'domain', nullif(contypid, 0)::regtype::text)
    FROM own JOIN pg_constraint c USING (oid)
    WHERE class = 'pg_constraint'::regclass AND contype IN ('c', 'f', 'p', 'u', 'x') AND (contype <> 'f' OR conparentid = 0)
), objects AS (
    SELECT coalesce(jsonb_agg(details || jsonb_build_object(
        'key', format('%s:%s', class::regclass, d.oid),
        'oid', d.oid::bigint,
        'kind', kind,
        'name', jsonb_build_object('schema', n.nspname, 'name', d.name),
        'owner', (SELECT rolname FROM pg_roles WHERE oid = coalesce(d.owner, t.relowner) AND NOT rolsuper),
        'asked', (SELECT jsonb_object_agg(class || ':' || oid, 0) FROM asked) ? (class || ':' || d.oid),
        'table', t.name,
        'table_oid', coalesce(t.oid::bigint, 0),
        'under', coalesce((TABLE root_of)->d.parent::text, '0'),
        'depth', CASE WHEN t.relispartition THEN (SELECT count(*) - 1 FROM pg_partition_ancestors(t.oid)) ELSE 0 END,
        'needs', CASE WHEN kind IN ('range', 'domain', 'composite', 'function', 'domain_check', 'table', 'other') THEN ARRAY(
            -- What it refers to, with its defaults, checks and attributes. An array or row type stands for its element or table.
            SELECT DISTINCT format('%s:%s', coalesce(root.refclassid, maker.refclassid, r.refclassid)::regclass,
                                   coalesce(root.refobjid, maker.refobjid, r.refobjid))
            FROM (SELECT class, d.oid
                  UNION ALL SELECT classid, objid FROM pg_depend WHERE refclassid = class AND refobjid = d.oid AND deptype IN ('a', 'i')
                      AND (classid = ANY ('{pg_attrdef,pg_amop,pg_amproc}'::regclass[]) OR classid = 'pg_class'::regclass AND kind = 'composite'
                           OR classid = 'pg_rewrite'::regclass AND deptype = 'i'
                           OR classid = 'pg_constraint'::regclass AND kind = 'table' AND (SELECT contype FROM pg_constraint WHERE oid = objid) = 'c'
                              AND objid NOT IN (TABLE whole_row_check))
                 ) member (class, oid)
            CROSS JOIN LATERAL (SELECT * FROM pg_depend WHERE classid = member.class AND objid = member.oid AND deptype IN ('n', 'a')
                                -- A base type makes its own functions.
                                AND (kind, class, refclassid) <> ('other', 'pg_type'::regclass, 'pg_proc'::regclass) OFFSET 0) r
            LEFT JOIN LATERAL (SELECT * FROM pg_depend WHERE (classid, objid, deptype) = (r.refclassid, r.refobjid, 'i')
                               AND classid = 'pg_type'::regclass LIMIT 1) maker ON true
            LEFT JOIN LATERAL (SELECT * FROM pg_depend WHERE (classid, objid, deptype) = (maker.refclassid, maker.refobjid, 'i')
                               AND classid = 'pg_type'::regclass LIMIT 1) root ON true
        ) ELSE '{}' END,
        'callers', CASE WHEN class = 'pg_proc'::regclass THEN (
            SELECT to_jsonb(ARRAY(SELECT rolname FROM pg_roles r WHERE NOT rolsuper AND r.oid >= 16384 AND has_function_privilege(r.oid, d.oid, 'EXECUTE') ORDER BY 1))
            FROM pg_proc p WHERE p.oid = d.oid AND proacl IS NOT NULL AND NOT EXISTS (SELECT FROM aclexplode(proacl) WHERE grantee = 0)) END,
        'comment', obj_description(d.oid, class::regclass::name)
    ) ORDER BY d.oid), '[]') AS list
    FROM described d
    JOIN pg_namespace n ON n.oid = d.namespace
    LEFT JOIN relation t ON t.oid = d.parent
    WHERE n.nspname <> 'information_schema' AND (kind, d.name) <> ('extension', 'pg_receiver') AND (kind = 'extension' OR kind = 'other' AND n.nspname = 'pg_catalog' OR n.nspname NOT LIKE 'pg\_%')
)

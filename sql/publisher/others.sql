-- Part of objects.sql. The kinds that tables seldom need, each with the statements that make it. What has no schema is
-- put in pg_catalog. A relation that is not published is made for its row type or for a view, with its columns alone.
, family_member AS NOT MATERIALIZED (
    SELECT refclassid AS class, refobjid AS oid, item FROM pg_depend d CROSS JOIN LATERAL (
        SELECT format('OPERATOR %s %s%s', amopstrategy, amopopr::regoperator,
                      (SELECT format(' FOR ORDER BY %s.%I', opfnamespace::regnamespace, opfname) FROM pg_opfamily WHERE oid = amopsortfamily))
        FROM pg_amop WHERE (tableoid, oid) = (d.classid, d.objid)
        UNION ALL SELECT format('FUNCTION %s (%s, %s) %s', amprocnum, amproclefttype::regtype, amprocrighttype::regtype, amproc::regprocedure)
        FROM pg_amproc WHERE (tableoid, oid) = (d.classid, d.objid)) m (item)
), other (class, oid, namespace, name, owner, statements) AS (
    SELECT class, oid, relnamespace, relname::text, relowner, ARRAY[CASE relkind
        WHEN 'v' THEN format('CREATE OR REPLACE VIEW %s%s AS %s', oid::regclass, ' WITH (' || array_to_string(reloptions, ', ') || ')', rtrim(pg_get_viewdef(oid), ';'))
        WHEN 'm' THEN format('CREATE MATERIALIZED VIEW %s AS %s WITH NO DATA', oid::regclass, rtrim(pg_get_viewdef(oid), ';'))
        ELSE format('CREATE %sTABLE %s (%s)%s', CASE WHEN relkind = 'f' THEN 'FOREIGN ' WHEN relpersistence = 'u' AND relkind = 'r' THEN 'UNLOGGED ' END, oid::regclass,
            (SELECT string_agg(format('%I %s', attname, description->>'type'), ', ' ORDER BY attnum) FROM attribute WHERE attrelid = oid),
            coalesce(' PARTITION BY ' || pg_get_partkeydef(oid),
                     (SELECT format(' SERVER %I', srvname) || coalesce((SELECT ' OPTIONS (' || string_agg(format('%I %L', option_name, option_value), ', ') || ')'
                                                                        FROM pg_options_to_table(ftoptions)), '')
                      FROM pg_foreign_table JOIN pg_foreign_server s ON s.oid = ftserver WHERE ftrelid = c.oid))) END]
    FROM own JOIN pg_class c USING (oid)
    WHERE class = c.tableoid AND relkind IN ('r', 'p', 'v', 'm', 'f') AND NOT (TABLE root_of) ? oid::text
    UNION ALL
    SELECT class, oid, typnamespace, typname, typowner, format('CREATE TYPE %s', oid::regtype)
        || ARRAY(SELECT pg_get_functiondef(f) FROM unnest(ARRAY[typinput, typoutput, typreceive, typsend, typmodin, typmodout, typanalyze, typsubscript]::oid[]) f WHERE f >= 16384)
        || format('CREATE TYPE %s (%s)', oid::regtype, concat_ws(', ',
            (SELECT string_agg(format('%s = %s.%I', word, pronamespace::regnamespace, proname), ', ') FROM pg_proc p JOIN unnest(
                 '{INPUT,OUTPUT,RECEIVE,SEND,TYPMOD_IN,TYPMOD_OUT,ANALYZE,SUBSCRIPT}'::text[],
                 ARRAY[typinput, typoutput, typreceive, typsend, typmodin, typmodout, typanalyze, typsubscript]::oid[]) f (word, oid) USING (oid)),
            'INTERNALLENGTH = ' || typlen, 'PASSEDBYVALUE = ' || typbyval, 'COLLATABLE = ' || (typcollation <> 0),
            'ALIGNMENT = ' || ('{"c": "char", "s": "int2", "i": "int4", "d": "double"}'::jsonb->>typalign::text),
            'STORAGE = ' || ('{"p": "plain", "e": "external", "m": "main", "x": "extended"}'::jsonb->>typstorage::text),
            'CATEGORY = ' || quote_literal(typcategory::text), 'PREFERRED = ' || typispreferred, 'DELIMITER = ' || quote_literal(typdelim::text),
            'DEFAULT = ' || quote_literal(typdefault), 'ELEMENT = ' || nullif(typelem, 0)::regtype))
    FROM own JOIN pg_type t USING (oid)
    WHERE class = t.tableoid AND typtype = 'b' AND NOT EXISTS (SELECT FROM pg_type e WHERE e.oid = t.typelem AND e.typarray = t.oid)
    UNION ALL
    SELECT class, oid, oprnamespace, oprname, oprowner, ARRAY[format('CREATE OPERATOR %s.%s (%s)', oprnamespace::regnamespace, oprname, concat_ws(', ',
        'LEFTARG = ' || nullif(oprleft, 0)::regtype, 'RIGHTARG = ' || oprright::regtype, 'HASHES = ' || oprcanhash, 'MERGES = ' || oprcanmerge,
        (SELECT string_agg(format('%s = %s.%I', word, pronamespace::regnamespace, proname), ', ') FROM pg_proc p
         JOIN unnest('{FUNCTION,RESTRICT,JOIN}'::text[], ARRAY[oprcode, oprrest, oprjoin]::oid[]) f (word, oid) USING (oid)),
        (SELECT string_agg(format('%s = OPERATOR(%s.%s)', word, p.oprnamespace::regnamespace, p.oprname), ', ') FROM pg_operator p
         JOIN unnest('{COMMUTATOR,NEGATOR}'::text[], ARRAY[o.oprcom, o.oprnegate]) f (word, oid) USING (oid))))]
    FROM own JOIN pg_operator o USING (oid) WHERE class = o.tableoid AND oprcode <> 0
    UNION ALL
    SELECT class, oid, opfnamespace, opfname, opfowner, ARRAY['CREATE OPERATOR FAMILY ' || identity,
        (SELECT 'ALTER OPERATOR FAMILY ' || identity || ' ADD ' || string_agg(item, ', ') FROM family_member m WHERE (m.class, m.oid) = (own.class, own.oid))]
    FROM own JOIN pg_opfamily f USING (oid), pg_identify_object(f.tableoid, f.oid, 0) WHERE class = f.tableoid
    UNION ALL
    SELECT class, oid, opcnamespace, opcname, opcowner, ARRAY[format('CREATE OPERATOR CLASS %s.%I %sFOR TYPE %s USING %I FAMILY %s AS %s',
        opcnamespace::regnamespace, opcname, CASE WHEN opcdefault THEN 'DEFAULT ' END, opcintype::regtype, (SELECT amname FROM pg_am WHERE oid = opcmethod),
        (SELECT format('%s.%I', opfnamespace::regnamespace, opfname) FROM pg_opfamily WHERE oid = opcfamily),
        concat_ws(', ', 'STORAGE ' || coalesce(nullif(opckeytype, 0), opcintype)::regtype,
                  (SELECT string_agg(item, ', ') FROM family_member m WHERE (m.class, m.oid) = (own.class, own.oid))))]
    FROM own JOIN pg_opclass c USING (oid) WHERE class = c.tableoid
    UNION ALL
    SELECT class, oid, pronamespace, proname, proowner, ARRAY[format('CREATE AGGREGATE %s.%I(%s) (%s)', pronamespace::regnamespace, proname,
        coalesce(nullif(pg_get_function_arguments(oid), ''), '*'), concat_ws(', ',
        'STYPE = ' || aggtranstype::regtype, 'INITCOND = ' || quote_literal(agginitval), 'FINALFUNC_EXTRA = ' || aggfinalextra, 'HYPOTHETICAL = ' || (aggkind = 'h'),
        (SELECT string_agg(format('%s = %s.%I', word, q.pronamespace::regnamespace, q.proname), ', ') FROM pg_proc q
         JOIN unnest('{SFUNC,FINALFUNC}'::text[], ARRAY[aggtransfn, aggfinalfn]::oid[]) f (word, oid) USING (oid))))]
    FROM own JOIN pg_proc p USING (oid) JOIN pg_aggregate ON aggfnoid = oid WHERE class = p.tableoid
    UNION ALL
    SELECT class, oid, pronamespace, proname, proowner, ARRAY[pg_get_functiondef(oid)]
    FROM own JOIN pg_proc p USING (oid) WHERE class = p.tableoid AND prokind IN ('p', 'w')
    UNION ALL
    SELECT class, oid, 11, format('%s AS %s', castsource::regtype, casttarget::regtype),
           (SELECT typowner FROM pg_type t WHERE t.oid IN (castsource, casttarget) AND castmethod <> 'b' ORDER BY t.oid DESC LIMIT 1),
           ARRAY[format('CREATE CAST (%s AS %s) %s%s', castsource::regtype, casttarget::regtype,
               CASE castmethod WHEN 'f' THEN 'WITH FUNCTION ' || castfunc::regprocedure WHEN 'i' THEN 'WITH INOUT' ELSE 'WITHOUT FUNCTION' END,
               CASE castcontext WHEN 'a' THEN ' AS ASSIGNMENT' WHEN 'i' THEN ' AS IMPLICIT' END)]
    FROM own JOIN pg_cast c USING (oid)
    WHERE class = c.tableoid AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (class, c.oid, 'i'))
    UNION ALL
    SELECT class, oid, cfgnamespace, cfgname, cfgowner,
           format('CREATE TEXT SEARCH CONFIGURATION %s (PARSER = %s)', oid::regconfig, (pg_identify_object('pg_ts_parser'::regclass, cfgparser, 0)).identity)
           || ARRAY(SELECT format('ALTER TEXT SEARCH CONFIGURATION %s ADD MAPPING FOR %I WITH %s', oid::regconfig, alias, string_agg(mapdict::regdictionary::text, ', ' ORDER BY mapseqno))
                    FROM pg_ts_config_map JOIN ts_token_type(cfgparser) ON tokid = maptokentype WHERE mapcfg = oid GROUP BY alias)
    FROM own JOIN pg_ts_config c USING (oid) WHERE class = c.tableoid
    UNION ALL
    SELECT class, oid, dictnamespace, dictname, dictowner, ARRAY[format('CREATE TEXT SEARCH DICTIONARY %s (TEMPLATE = %s%s)', oid::regdictionary,
        (pg_identify_object('pg_ts_template'::regclass, dicttemplate, 0)).identity, ', ' || dictinitoption)]
    FROM own JOIN pg_ts_dict d USING (oid) WHERE class = d.tableoid
    UNION ALL
    SELECT class, oid, tmplnamespace, tmplname, NULL, ARRAY[format('CREATE TEXT SEARCH TEMPLATE %s.%I (LEXIZE = %s%s)', tmplnamespace::regnamespace, tmplname,
        tmpllexize, ', INIT = ' || nullif(tmplinit::oid, 0)::regproc)]
    FROM own JOIN pg_ts_template t USING (oid) WHERE class = t.tableoid
    UNION ALL
    SELECT class, oid, prsnamespace, prsname, NULL, ARRAY[format('CREATE TEXT SEARCH PARSER %s.%I (START = %s, GETTOKEN = %s, END = %s, LEXTYPES = %s%s)',
        prsnamespace::regnamespace, prsname, prsstart, prstoken, prsend, prslextype, ', HEADLINE = ' || nullif(prsheadline::oid, 0)::regproc)]
    FROM own JOIN pg_ts_parser p USING (oid) WHERE class = p.tableoid
    UNION ALL
    SELECT class, oid, 11, amname, NULL, ARRAY[format('CREATE ACCESS METHOD %I TYPE %s HANDLER %s', amname, CASE amtype WHEN 'i' THEN 'INDEX' ELSE 'TABLE' END, amhandler)]
    FROM own JOIN pg_am m USING (oid) WHERE class = m.tableoid
    UNION ALL
    SELECT class, oid, 11, lanname, NULL, ARRAY[format('CREATE %sLANGUAGE %I HANDLER %s%s%s', CASE WHEN lanpltrusted THEN 'TRUSTED ' END, lanname, lanplcallfoid::regproc,
        ' INLINE ' || nullif(laninline, 0)::regproc, ' VALIDATOR ' || nullif(lanvalidator, 0)::regproc)]
    FROM own JOIN pg_language l USING (oid) WHERE class = l.tableoid
    UNION ALL
    SELECT class, oid, 11, fdwname, NULL, ARRAY[format('CREATE FOREIGN DATA WRAPPER %I%s%s', fdwname, ' HANDLER ' || nullif(fdwhandler, 0)::regproc, ' VALIDATOR ' || nullif(fdwvalidator, 0)::regproc)]
    FROM own JOIN pg_foreign_data_wrapper w USING (oid) WHERE class = w.tableoid
    UNION ALL
    -- Its options may hold a password, which a description must not.
    SELECT class, oid, 11, srvname, NULL, ARRAY[format('CREATE SERVER %I FOREIGN DATA WRAPPER %I', srvname, (SELECT fdwname FROM pg_foreign_data_wrapper w WHERE w.oid = srvfdw)),
        (SELECT format('ALTER SERVER %I OWNER TO %I', srvname, rolname) FROM pg_roles r WHERE r.oid = srvowner AND NOT rolsuper)]
    FROM own JOIN pg_foreign_server s USING (oid) WHERE class = s.tableoid
)

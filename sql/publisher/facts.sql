-- What sql/check.sql compares with the subscriber.
SELECT jsonb_build_object(
    'version', current_setting('server_version_num')::integer,
    'max_prepared_transactions', current_setting('max_prepared_transactions')::integer,
    'extensions', (SELECT jsonb_object_agg(extname, extversion) FROM pg_extension),
    'required_columns', (SELECT jsonb_object_agg(attrelid, names)
                         FROM (SELECT attrelid, jsonb_agg(attname) FROM pg_attribute WHERE attnotnull AND attnum > 0 GROUP BY 1) required (attrelid, names)),
    'tables', (SELECT count(*) FROM pg_class WHERE oid >= 16384 AND relkind IN ('r', 'p') AND relpersistence <> 't'),
    'locks_each', current_setting('max_locks_per_transaction')::integer,
    'lock_holders', current_setting('max_connections')::integer + current_setting('max_prepared_transactions')::integer,
    'encoding', current_setting('server_encoding'),
    -- By extension, the tables whose columns, defaults, constraints or indexes use it.
    'extension_users', (SELECT jsonb_object_agg(extname, ARRAY(
        SELECT DISTINCT coalesce(adrelid, conrelid, indrelid, u.objid)::bigint FROM pg_depend member
        JOIN pg_depend u ON (u.refclassid, u.refobjid, u.deptype) = (member.classid, member.objid, 'n')
        LEFT JOIN pg_attrdef a ON (a.tableoid, a.oid) = (u.classid, u.objid)
        LEFT JOIN pg_constraint c ON (c.tableoid, c.oid) = (u.classid, u.objid)
        LEFT JOIN pg_index ON u.classid = 'pg_class'::regclass AND indexrelid = u.objid
        WHERE (member.refclassid, member.refobjid, member.deptype) = (e.tableoid, e.oid, 'e')
          AND u.classid = ANY ('{pg_class,pg_attrdef,pg_constraint}'::regclass[]))) FROM pg_extension e),
    'generated_identities', ARRAY(
        SELECT DISTINCT c.oid::regclass::text FROM pg_attribute JOIN pg_class c ON c.oid = attrelid JOIN pg_namespace n ON n.oid = relnamespace
        WHERE attgenerated <> '' AND NOT attisdropped AND relreplident = 'f' AND (nspname, relname) IN (
            SELECT schemaname, tablename FROM pg_publication_tables JOIN pg_publication USING (pubname)
            WHERE (pubupdate OR pubdelete) AND pubname !~ '^pg_receiver_')),
    'system_user_functions', ARRAY(SELECT oid::regprocedure::text FROM pg_proc WHERE oid >= 16384 AND prosrc ~* '(^|[^\w".])system_user\M'),
    'collations', ARRAY(SELECT jsonb_build_object('name', collname, 'version', pg_collation_actual_version(oid)) FROM pg_collation
                        WHERE collnamespace = 'pg_catalog'::regnamespace AND oid <> 100
                          AND oid IN (SELECT attcollation FROM pg_attribute WHERE attrelid >= 16384 UNION SELECT typcollation FROM pg_type WHERE oid >= 16384)),
    'tablespaces', ARRAY(SELECT spcname FROM pg_tablespace WHERE oid >= 16384 AND oid IN (SELECT reltablespace FROM pg_class)))

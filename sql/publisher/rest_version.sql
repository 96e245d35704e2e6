-- Moves when anything changes that a clone brings and that schema_version.sql does not look at.
SELECT sum(hashtext(version)) FROM (
    SELECT ROW(c.oid, reloptions, reltablespace, relam, relispopulated)::text FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE c.oid >= 16384 AND nspname !~ '^(pg_temp|pg_toast|_pg_receiver_fence)'
    UNION ALL SELECT indexrelid::text FROM pg_index WHERE indexrelid >= 16384 AND (indisclustered OR indisreplident OR NOT indisvalid)
    UNION ALL SELECT xmin::text FROM pg_description
              WHERE (objoid >= 16384 OR classoid = 'pg_namespace'::regclass) AND classoid <> 'pg_largeobject'::regclass
                AND objoid NOT IN (SELECT unnest(ARRAY[n.oid, c.oid]) FROM pg_namespace n JOIN pg_class c ON (relname, relnamespace) = ('raised', n.oid)
                                   WHERE nspname ~ '^_pg_receiver_fence')
    UNION ALL SELECT xmin::text FROM pg_event_trigger WHERE evtname !~ '^_pg_receiver_fence'
    UNION ALL SELECT xmin::text FROM pg_seclabel
    UNION ALL SELECT xmin::text FROM pg_statistic_ext
    UNION ALL SELECT xmin::text FROM pg_language
    UNION ALL SELECT xmin::text FROM pg_transform
    UNION ALL SELECT xmin::text FROM pg_am
    UNION ALL SELECT xmin::text FROM pg_cast WHERE oid >= 16384
    UNION ALL SELECT xmin::text FROM pg_collation WHERE oid >= 16384
    UNION ALL SELECT xmin::text FROM pg_conversion WHERE oid >= 16384
    UNION ALL SELECT xmin::text FROM pg_operator WHERE oid >= 16384
    UNION ALL SELECT xmin::text FROM pg_opclass WHERE oid >= 16384
    UNION ALL SELECT xmin::text FROM pg_opfamily WHERE oid >= 16384
    UNION ALL SELECT xmin::text FROM pg_amop WHERE oid >= 16384
    UNION ALL SELECT xmin::text FROM pg_amproc WHERE oid >= 16384
    UNION ALL SELECT xmin::text FROM pg_ts_config WHERE oid >= 16384
    UNION ALL SELECT xmin::text FROM pg_ts_config_map WHERE mapcfg >= 16384
    UNION ALL SELECT xmin::text FROM pg_ts_dict WHERE oid >= 16384
    UNION ALL SELECT xmin::text FROM pg_ts_parser WHERE oid >= 16384
    UNION ALL SELECT xmin::text FROM pg_ts_template WHERE oid >= 16384
    UNION ALL SELECT xmin::text FROM pg_foreign_data_wrapper
    UNION ALL SELECT xmin::text FROM pg_foreign_server
    UNION ALL SELECT xmin::text FROM pg_foreign_table
    UNION ALL SELECT m::text FROM pg_user_mappings m
    UNION ALL SELECT r::text FROM pg_roles r
    UNION ALL SELECT xmin::text FROM pg_auth_members
    UNION ALL SELECT xmin::text FROM pg_shdescription
    UNION ALL SELECT ROW(datdba, datacl, datconnlimit)::text FROM pg_database WHERE datname = current_database()
    UNION ALL SELECT xmin::text FROM pg_db_role_setting WHERE setdatabase = (SELECT oid FROM pg_database WHERE datname = current_database())
    -- A query that names a catalog which the role may not read, or which this version lacks, would be refused as a whole.
    UNION ALL SELECT query_to_xml(format('SELECT sum(hashtext(xmin::text)) FROM %s', name), false, false, '')::text
              FROM unnest('{pg_authid,pg_parameter_acl}'::text[]) name WHERE has_table_privilege(to_regclass(name), 'SELECT')
) entry (version)

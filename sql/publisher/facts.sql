-- What sql/check.sql compares with the subscriber.
SELECT jsonb_build_object(
    'version', current_setting('server_version_num')::integer,
    'max_prepared_transactions', current_setting('max_prepared_transactions')::integer,
    'extensions', (SELECT jsonb_object_agg(extname, extversion) FROM pg_extension),
    'required_columns', (SELECT jsonb_object_agg(attrelid, names)
                         FROM (SELECT attrelid, jsonb_agg(attname) FROM pg_attribute WHERE attnotnull AND attnum > 0 GROUP BY 1) required (attrelid, names)),
    'database', (SELECT to_jsonb(d) - 'datacl' || jsonb_build_object('encoding', pg_encoding_to_char(encoding)) FROM pg_database d WHERE datname = current_database()),
    'collations', ARRAY(SELECT jsonb_build_object('name', collname, 'version', pg_collation_actual_version(oid)) FROM pg_collation
                        WHERE collnamespace = 'pg_catalog'::regnamespace AND oid <> 100
                          AND oid IN (SELECT attcollation FROM pg_attribute WHERE attrelid >= 16384 UNION SELECT typcollation FROM pg_type WHERE oid >= 16384)),
    'tablespaces', ARRAY(SELECT spcname FROM pg_tablespace WHERE oid >= 16384 AND oid IN (SELECT reltablespace FROM pg_class)))

-- Moves when the schema or a publication does, but not for TRUNCATE, REFRESH, temporary objects or a fence.
WITH schema AS MATERIALIZED (
    SELECT oid, xmin FROM pg_namespace WHERE nspname !~ '^(pg_temp|pg_toast|_pg_receiver_fence)'
), relation AS MATERIALIZED (
    SELECT oid, hashtext(ROW(oid, relname, relnamespace, relowner, relacl, relrowsecurity, relforcerowsecurity, relpersistence, relreplident)::text)
    FROM pg_class WHERE oid >= 16384 AND relnamespace IN (SELECT oid FROM schema)
)
SELECT sum(hashtext(version)) FROM (
    SELECT hashtext::text FROM relation
    UNION ALL SELECT xmin::text FROM schema
    UNION ALL SELECT xmin::text FROM pg_attribute WHERE attrelid >= 16384 AND attnum > 0 AND attrelid IN (SELECT oid FROM relation)
    UNION ALL SELECT xmin::text FROM pg_attrdef WHERE adrelid IN (SELECT oid FROM relation)
    UNION ALL SELECT xmin::text FROM pg_inherits WHERE inhrelid IN (SELECT oid FROM relation)
    UNION ALL SELECT xmin::text FROM pg_rewrite WHERE ev_class IN (SELECT oid FROM relation)
    UNION ALL SELECT xmin::text FROM pg_trigger WHERE NOT starts_with(tgname, '_pg_receiver_fence') AND tgrelid IN (SELECT oid FROM relation)
    UNION ALL SELECT s::text FROM pg_sequence s WHERE seqrelid IN (SELECT oid FROM relation)
    UNION ALL SELECT xmin::text FROM pg_constraint WHERE oid >= 16384 AND connamespace IN (SELECT oid FROM schema)
    UNION ALL SELECT xmin::text FROM pg_proc WHERE oid >= 16384 AND pronamespace IN (SELECT oid FROM schema)
    UNION ALL SELECT xmin::text FROM pg_type WHERE oid >= 16384 AND typnamespace IN (SELECT oid FROM schema)
    UNION ALL SELECT xmin::text FROM pg_enum
    UNION ALL SELECT xmin::text FROM pg_policy
    UNION ALL SELECT xmin::text FROM pg_default_acl
    UNION ALL SELECT xmin::text FROM pg_extension
    UNION ALL SELECT xmin::text FROM pg_publication
    UNION ALL SELECT xmin::text FROM pg_publication_rel
) entry (version)

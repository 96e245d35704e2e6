-- Follows published.sql. What stands in the way of bringing the whole database, and what is not brought even then:
-- severity, object, problem and fix. The publication of a clone, which is not there yet, has the OID 1.
, me AS (
    SELECT *, quote_ident(rolname) AS name, EXISTS (SELECT FROM chosen WHERE oid = 1) AS makes_publication FROM pg_roles WHERE rolname = current_user
), relation AS (
    SELECT c.*, c.oid::regclass::text AS name, (TABLE reached_set) ? c.oid::text AS is_published,
           EXISTS (SELECT FROM excluded WHERE oid = c.oid OFFSET 0) AS is_excluded,
           EXISTS (SELECT FROM pg_depend WHERE classid = c.tableoid AND objid = c.oid AND deptype = 'e') AS is_extensions
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE c.oid >= 16384 AND nspname !~ '^(pg_.*|receiver|receiver_ddl_.*_[0-9a-f]{8}|information_schema|_pg_receiver_fence.*)$'
)
SELECT 'error', 'publication', 'the publisher is a standby, where no publication can be made', '-- give the conninfo of its primary'
FROM me WHERE makes_publication AND pg_is_in_recovery()
UNION ALL
SELECT CASE WHEN makes_publication THEN 'error' ELSE 'warning' END, name, 'the role may not create a publication or a fence',
       format('GRANT CREATE ON DATABASE %I TO %s;', current_database(), name)
FROM me WHERE NOT has_database_privilege(current_database(), 'CREATE')
UNION ALL
SELECT 'error', min(r.name) || CASE WHEN count(*) > 1 THEN format(' and %s more', count(*) - 1) ELSE '' END,
       format('only the owner, %s, can publish it', relowner::regrole),
       CASE WHEN o.rolsuper THEN string_agg(format('ALTER TABLE %s OWNER TO %s;', r.name, me.name), ' ') ELSE format('GRANT %s TO %s;', relowner::regrole, me.name) END
FROM relation r JOIN pg_roles o ON o.oid = relowner, me
WHERE makes_publication AND relkind IN ('r', 'p') AND relpersistence = 'p' AND NOT is_extensions AND NOT is_excluded AND NOT pg_has_role(relowner, 'USAGE')
GROUP BY relowner, o.rolsuper, me.name
UNION ALL
SELECT 'error', 'schema receiver', format('it holds %s, and on the subscriber a schema of that name is the extension''s', min(object)),
       'ALTER SCHEMA receiver RENAME TO another_name;'
FROM (@receiver_schema@) own (object) HAVING count(*) > 0
UNION ALL
SELECT 'error', r.name, 'the role may not read it, so it cannot be brought',
       format('GRANT USAGE ON SCHEMA %1$s TO %3$s; GRANT SELECT ON %2$s TO %3$s;', relnamespace::regnamespace, r.name, me.name)
FROM relation r, me
WHERE relkind IN ('r', 'p', 'm', 'S') AND NOT (SELECT coalesce(jsonb_object_agg(oid, 0), '{}') FROM published) ? r.oid::text AND NOT is_extensions
  AND NOT (has_schema_privilege(relnamespace, 'USAGE') AND has_table_privilege(r.oid, 'SELECT'))
UNION ALL
SELECT 'error', r.name, 'row security would hide rows from the copy', format('ALTER ROLE %s BYPASSRLS;', me.name)
FROM relation r, me WHERE relkind = 'r' AND relpersistence = 'u' AND NOT is_excluded AND row_security_active(r.oid)
UNION ALL
SELECT 'warning', r.name, format('its foreign key %I refers to %s, which is excluded, so that key cannot be made', conname, confrelid::regclass),
       '-- exclude this table too, or name the key in the accept of switchover'
FROM pg_constraint JOIN relation r ON r.oid = conrelid
WHERE contype = 'f' AND conparentid = 0 AND NOT is_excluded AND EXISTS (SELECT FROM excluded WHERE oid = confrelid OFFSET 0)
UNION ALL
SELECT 'warning', name, CASE WHEN is_extensions THEN 'the table is an extension''s, and the role may not read all of it, so rows that were added to it stay behind'
                             ELSE 'the table is not published, so it stays empty and switchover refuses' END,
       CASE WHEN is_extensions THEN '-- if there are any, grant the role SELECT on it' ELSE '-- add it to a publication of the subscription' END
FROM relation WHERE relkind = 'r' AND relpersistence = 'p' AND NOT is_published AND NOT is_excluded
  AND NOT (is_extensions AND CASE WHEN has_schema_privilege(relnamespace, 'USAGE') AND has_table_privilege(oid, 'SELECT') THEN NOT row_security_active(oid) ELSE false END)
UNION ALL
SELECT 'warning', 'large objects', format('the role may not read %s of them, so they cannot be brought', count(*)), format('GRANT %s TO %s;', lomowner::regrole, me.name)
FROM pg_largeobject_metadata, me
WHERE NOT pg_has_role(lomowner, 'USAGE') AND NOT EXISTS (
    SELECT FROM aclexplode(lomacl) WHERE privilege_type = 'SELECT' AND CASE grantee WHEN 0 THEN true ELSE pg_has_role(grantee, 'USAGE') END)
GROUP BY lomowner, me.name
UNION ALL
SELECT 'warning', 'passwords', format('the role may not read passwords, so these roles come with none: %s', string_agg(quote_ident(rolname), ', ' ORDER BY rolname)),
       '-- here, set each with \password in psql, once the roles are there'
FROM pg_roles WHERE rolcanlogin AND oid >= 16384 AND NOT has_column_privilege('pg_authid', 'rolpassword', 'SELECT') HAVING count(*) > 0
UNION ALL
SELECT 'warning', quote_ident(rolname), 'the role is the managed service''s, so it is created with no powers', '-- here, grant its members what they need'
FROM pg_roles WHERE rolname ~ '^(rds_|rdsadmin$|rdsrepladmin$|rdstopmgr$|cloudsql|alloydb|azure_|azuresu$|neon_superuser$|cloud_admin$)'
UNION ALL
SELECT 'warning', format('user mapping for %I on %I', usename, srvname), 'the role may not read its options, so it comes with none', '-- here, set them with ALTER USER MAPPING, after the switchover'
FROM pg_user_mappings, me WHERE umoptions IS NULL AND NOT rolsuper AND usename <> rolname
UNION ALL
SELECT 'warning', quote_ident(subname), 'a subscription is not brought, and the switchover disables it', '-- create it here afterwards'
FROM pg_subscription WHERE subdbid = (SELECT oid FROM pg_database WHERE datname = current_database())
UNION ALL
SELECT 'warning', slot_name::text, 'a replication slot is not brought', '-- point its consumer at this server after the switchover'
FROM pg_replication_slots WHERE database = current_database() AND NOT temporary

-- Runs on both servers. The roles, and what belongs to the database itself, as src/database/cluster.rs reads them.
-- $1 is the database's name on the subscriber. Between @ signs is where the passwords and the rights on settings are read.
WITH RECURSIVE db AS (
    SELECT *, format('DATABASE %I', $1) AS target FROM pg_database WHERE datname = current_database()
), used (oid) AS (
    SELECT refobjid FROM pg_shdepend, db
    WHERE refclassid = 'pg_authid'::regclass AND (dbid = db.oid OR (classid, objid) = ('pg_database'::regclass, db.oid))
    UNION SELECT setrole FROM pg_db_role_setting, db WHERE setdatabase = db.oid
    UNION SELECT CASE used.oid WHEN roleid THEN member ELSE roleid END FROM used JOIN pg_auth_members ON used.oid IN (roleid, member) WHERE used.oid >= 16384
), setting AS (
    SELECT setrole, setdatabase, name, format('SET %I TO %s', name, CASE
        WHEN name IN ('search_path', 'temp_tablespaces') OR name LIKE '%\_preload\_libraries' THEN (
            SELECT coalesce(string_agg(quote_literal(coalesce(replace(item[1], '""', '"'), item[2])), ', '), '''''')
            FROM regexp_matches(value, '"((?:[^"]|"")*)"|([^", ]+)', 'g') item)
        ELSE quote_literal(value) END) AS action
    FROM pg_db_role_setting, unnest(setconfig) pair, split_part(pair, '=', 1) name, substr(pair, length(name) + 2) value
    WHERE setdatabase IN (0, (SELECT oid FROM db))
      AND NOT (name = 'default_transaction_read_only' AND setdatabase <> 0 AND to_regnamespace('_pg_receiver_fence') IS NOT NULL AND value = 'yes')
), role AS (
    SELECT r.*, quote_ident(rolname) AS name, oid IN (TABLE used) AS is_used,
           rolname ~ '^(rds_|rdsadmin$|rdsrepladmin$|rdstopmgr$|cloudsql|alloydb|azure_|azuresu$|neon_superuser$|cloud_admin$)' AS is_providers
    FROM pg_roles r WHERE rolname !~ '^(pg_|receiver_back_.*_[0-9a-f]{8}$)'
), fact (place, kind, name, roles, is_used, make, change, remove) AS (
    SELECT 1, 'role', rolname::text, ARRAY[rolname], is_used, format('CREATE ROLE %s %s', name, options),
           format('ALTER ROLE %s %s', name, options) || CASE WHEN options LIKE '% VALID UNTIL %' THEN '' ELSE ' VALID UNTIL ''infinity''' END,
           CASE WHEN rolcanlogin THEN format('ALTER ROLE %s NOLOGIN', name) END
    FROM role, LATERAL (SELECT CASE WHEN is_providers THEN 'NOLOGIN' ELSE concat_ws(' ',
        (SELECT string_agg(CASE WHEN has THEN word ELSE 'NO' || word END, ' ')
         FROM unnest('{SUPERUSER,INHERIT,CREATEROLE,CREATEDB,LOGIN,REPLICATION,BYPASSRLS}'::text[],
                     ARRAY[rolsuper, rolinherit, rolcreaterole, rolcreatedb, rolcanlogin, rolreplication, rolbypassrls]) a (word, has)),
        'CONNECTION LIMIT ' || rolconnlimit, 'VALID UNTIL ' || quote_literal(nullif(rolvaliduntil, 'infinity'))) END) o (options)
    UNION ALL
    SELECT 2, 'password', role.rolname, ARRAY[role.rolname], is_used, format('ALTER ROLE %s PASSWORD %L', name, secret), NULL, format('ALTER ROLE %s PASSWORD NULL', name)
    FROM role JOIN (@passwords@) p (oid, secret) USING (oid) WHERE secret IS NOT NULL AND NOT is_providers
    UNION ALL
    SELECT 3, 'membership', format('%s in %s', m.rolname, g.rolname), ARRAY[m.rolname, g.rolname], m.is_used,
           format('GRANT %I TO %s', g.rolname, m.name) || coalesce(' WITH ' || nullif(concat_ws(', ', CASE WHEN is_admin THEN 'ADMIN OPTION' END,
               CASE WHEN inherits <> m.rolinherit THEN 'INHERIT ' || inherits::text END, CASE WHEN NOT may_set THEN 'SET false' END), ''), ''),
           NULL, format('REVOKE %I FROM %s', g.rolname, m.name)
    -- From version 16 a role can be granted more than once, and the member has what any of the grants gives.
    FROM (SELECT roleid, member, bool_or(admin_option), bool_or((to_jsonb(a)->'inherit_option')::boolean), bool_or((to_jsonb(a)->'set_option')::boolean)
          FROM pg_auth_members a GROUP BY roleid, member) a (roleid, member, is_admin, inherits, may_set)
    JOIN role m ON m.oid = member JOIN pg_roles g ON g.oid = roleid WHERE NOT m.is_providers
    UNION ALL
    SELECT 3, 'right on setting', format('%s %s for %s', privilege_type, parname, rolname), ARRAY[rolname], is_used,
           format('GRANT %s ON PARAMETER %I TO %s%s', privilege_type, parname, name, CASE WHEN bool_or(is_grantable) THEN ' WITH GRANT OPTION' END), NULL,
           format('REVOKE %s ON PARAMETER %I FROM %s CASCADE', privilege_type, parname, name)
    FROM (@parameters@) p (parname, paracl), aclexplode(paracl) JOIN role ON oid = grantee
    WHERE NOT rolsuper AND NOT is_providers GROUP BY privilege_type, parname, rolname, name, is_used
    UNION ALL
    SELECT 4, 'comment', 'ROLE ' || rolname, ARRAY[rolname], false, format('COMMENT ON ROLE %s IS %L', name, text), NULL, format('COMMENT ON ROLE %s IS NULL', name)
    FROM role, shobj_description(oid, 'pg_authid') text WHERE text IS NOT NULL
    UNION ALL
    SELECT 5, 'setting', s.name || coalesce(' of ' || rolname, '') || CASE setdatabase WHEN 0 THEN ' everywhere' ELSE '' END,
           CASE setdatabase WHEN 0 THEN ARRAY[rolname] ELSE '{}' END, coalesce(is_used, true), scope || action, NULL, format('%sRESET %I', scope, s.name)
    FROM setting s LEFT JOIN role ON oid = setrole AND NOT is_providers, db,
         LATERAL (SELECT CASE WHEN setrole = 0 THEN format('ALTER %s ', target) WHEN setdatabase = 0 THEN format('ALTER ROLE %s ', role.name)
                              ELSE format('ALTER ROLE %s IN %s ', role.name, target) END) x (scope)
    WHERE rolname IS NOT NULL OR setrole = 0 AND setdatabase <> 0
    UNION ALL
    SELECT 6, 'database', 'owner', '{}', true, format('ALTER %s OWNER TO %s', target, datdba::regrole), NULL, NULL FROM db
    UNION ALL
    SELECT 6, 'database', 'connection limit', '{}', true, format('ALTER %s CONNECTION LIMIT %s', target, datconnlimit), NULL, NULL FROM db
    UNION ALL
    SELECT 6, 'comment', 'DATABASE', '{}', true, format('COMMENT ON %s IS %L', target, text), NULL, NULL
    FROM db, shobj_description(oid, 'pg_database') text WHERE text IS NOT NULL AND datname <> 'postgres'
    UNION ALL
    SELECT 6, 'extension version', extname, '{}', true, format('ALTER EXTENSION %I UPDATE TO %L', extname, extversion), NULL, NULL
    FROM pg_extension WHERE extname <> 'pg_receiver'
    UNION ALL
    SELECT 7, 'acl', format('%s on the database for %s', privilege_type, who), '{}', true,
           format('GRANT %s ON %s TO %s%s', privilege_type, target, who, CASE WHEN bool_or(is_grantable) THEN ' WITH GRANT OPTION' END), NULL,
           format('REVOKE %s ON %s FROM %s CASCADE', privilege_type, target, who)
    FROM db, aclexplode(coalesce(datacl, acldefault('d', datdba))), LATERAL (SELECT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END) g (who)
    WHERE grantee <> datdba AND who !~ '^receiver_back_.*_[0-9a-f]{8}$' GROUP BY privilege_type, target, who
)
SELECT json_build_object(
    'facts', ARRAY(SELECT to_json(f) FROM fact f ORDER BY place, name),
    'roles', (SELECT json_object_agg(rolname, json_build_object(
        'is_providers', is_providers,
        'owns_objects', oid IN (SELECT refobjid FROM pg_shdepend WHERE dbid = (SELECT oid FROM db) AND deptype = 'o'),
        'groups', ARRAY(SELECT pg_get_userbyid(roleid) FROM pg_auth_members WHERE member = role.oid),
        'powers', ARRAY(SELECT word FROM unnest('{SUPERUSER,CREATEROLE,CREATEDB,LOGIN,REPLICATION,BYPASSRLS}'::text[],
            ARRAY[rolsuper, rolcreaterole, rolcreatedb, rolcanlogin AND coalesce(rolvaliduntil > now(), true), rolreplication, rolbypassrls]) a (word, has) WHERE has)))
        FROM role))

\echo Use "ALTER EXTENSION pg_receiver UPDATE" to load this file. \quit

-- The schema's owner could put objects of its own in the place of ours, which run as a superuser.
DO $$
BEGIN
    IF NOT (SELECT rolsuper FROM pg_namespace JOIN pg_roles r ON r.oid = nspowner WHERE nspname = 'receiver') THEN
        RAISE 'schema receiver belongs to a role that is not a superuser'
            USING ERRCODE = 'insufficient_privilege', HINT = 'Drop it, or check what it holds and give it to a superuser.';
    END IF;
END
$$;

ALTER TABLE receiver.table_state ADD is_resync boolean NOT NULL DEFAULT false, ADD generation bigint NOT NULL DEFAULT 0,
    ADD local_oid bigint, ADD local_node text;
COMMENT ON TABLE receiver.subscription IS 'Internal: each subscription and its options. Holds encrypted passwords';

-- The key with which conninfos are encrypted. src/catalog/secrets.rs says why it is kept in sequences.
DO $$
BEGIN
    FOR part IN 1..4 LOOP
        EXECUTE format('CREATE SEQUENCE receiver.key_%s MINVALUE -9223372036854775808', part);
        -- Not as its start value, which every role can read.
        PERFORM setval(format('receiver.key_%s', part), ('x' || left(gen_random_uuid()::text, 8) || '80000000')::bit(64)::bigint);
        EXECUTE format('COMMENT ON SEQUENCE receiver.key_%s IS %L', part, 'Internal: part of an encryption key. Never set it');
        PERFORM pg_extension_config_dump(format('receiver.key_%s', part), '');
    END LOOP;
END
$$;

-- Takes back all rights on the internal tables. On views and functions it takes back what default privileges gave at
-- the installation, which pg_init_privs shows, and keeps what has been granted since.
DO $$
DECLARE
    statement text;
BEGIN
    FOR statement IN
        SELECT DISTINCT format('REVOKE %s ON %s %s FROM %s CASCADE', privilege_type, kind, name,
                               CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END)
        FROM (SELECT tableoid, oid, CASE relkind WHEN 'S' THEN 'SEQUENCE' ELSE 'TABLE' END, oid::regclass::text, relowner, relacl, relkind = 'v'
              FROM pg_class WHERE relnamespace = 'receiver'::regnamespace
              UNION ALL SELECT tableoid, oid, 'FUNCTION', oid::regprocedure::text, proowner, proacl,
                               proname NOT IN ('sees_rows', 'activity', 'copy_activity')
              FROM pg_proc WHERE pronamespace = 'receiver'::regnamespace
              UNION ALL SELECT tableoid, oid, 'SCHEMA', 'receiver', nspowner, nspacl, false
              FROM pg_namespace WHERE nspname = 'receiver') o (class, oid, kind, name, owner, acl, is_interface),
             aclexplode(acl) a
        WHERE grantee <> owner AND (kind, privilege_type) <> ('SCHEMA', 'USAGE')
          AND (NOT is_interface OR (grantee, privilege_type) IN (
                   SELECT i.grantee, i.privilege_type FROM pg_init_privs, aclexplode(initprivs) i WHERE (classoid, objoid) = (class, oid)))
          AND NOT (grantee = 'pg_monitor'::regrole AND is_interface AND (privilege_type = 'SELECT' OR name ~ 'schema_at|metrics'))
          AND NOT (grantee = 0 AND kind = 'FUNCTION')
    LOOP
        EXECUTE statement;
    END LOOP;
END
$$;

-- This also encrypts the conninfos, and starts the subscriptions again.
SELECT receiver.announce();

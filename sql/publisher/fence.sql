-- Installed by receiver.switchover. src/database/fence.rs has the reasons. Words between @ signs are filled in.
CREATE SCHEMA IF NOT EXISTS _pg_receiver_fence;

-- The schema's owner could put a function of its own in the place of ours, which runs with our rights.
DO $$
BEGIN
    IF NOT (SELECT pg_has_role(nspowner, current_user, 'MEMBER') FROM pg_namespace WHERE nspname = '_pg_receiver_fence') THEN
        RAISE insufficient_privilege USING MESSAGE = 'schema _pg_receiver_fence belongs to another role than the conninfo''s',
            HINT = 'If no other server has taken this one''s place, run DROP SCHEMA _pg_receiver_fence CASCADE there.';
    END IF;
END
$$;

COMMENT ON SCHEMA _pg_receiver_fence IS @label@;
CREATE SEQUENCE IF NOT EXISTS _pg_receiver_fence.raised MINVALUE 0 START 0;

-- Default privileges may have let others create in the schema, or lower the flag.
DO $$
DECLARE
    grantee text;
BEGIN
    FOR grantee IN
        SELECT DISTINCT CASE a.grantee WHEN 0 THEN 'PUBLIC' ELSE a.grantee::regrole::text END
        FROM (SELECT relacl, relowner FROM pg_class WHERE oid = '_pg_receiver_fence.raised'::regclass
              UNION ALL SELECT nspacl, nspowner FROM pg_namespace WHERE nspname = '_pg_receiver_fence') o (acl, owner), aclexplode(acl) a
        WHERE a.grantee <> owner
    LOOP
        EXECUTE format('REVOKE CREATE ON SCHEMA _pg_receiver_fence FROM %1$s; REVOKE UPDATE, USAGE ON _pg_receiver_fence.raised FROM %1$s', grantee);
    END LOOP;
END
$$;

CREATE OR REPLACE FUNCTION _pg_receiver_fence.pass() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock_shared(@writing@);
    IF pg_sequence_last_value('_pg_receiver_fence.raised') = 1 THEN
        RAISE read_only_sql_transaction USING MESSAGE = 'this database has been switched over to another server, and takes no writes',
            HINT = 'Connect to the new server. What is written here once the fence is lifted does not reach it.';
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION _pg_receiver_fence.before_write() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM _pg_receiver_fence.pass();
    RETURN NULL;
END
$$;

CREATE OR REPLACE FUNCTION _pg_receiver_fence.after_ddl() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF EXISTS (SELECT FROM pg_event_trigger_ddl_commands()
               WHERE schema_name <> 'pg_temp' AND NOT in_extension AND strpos(object_identity, '_pg_receiver_fence') = 0) THEN
        PERFORM _pg_receiver_fence.pass();
    END IF;
END
$$;

DO $$
BEGIN
    CREATE EVENT TRIGGER _pg_receiver_fence ON ddl_command_end EXECUTE FUNCTION _pg_receiver_fence.after_ddl();
EXCEPTION WHEN insufficient_privilege OR duplicate_object THEN
END
$$;

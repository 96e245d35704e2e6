-- Installed by a switchover or a cutover. src/handover/fence.rs has the reasons. Words between @ signs are filled in.
CREATE SCHEMA IF NOT EXISTS @schema@;

-- The schema's owner could put a function of its own in the place of ours, which runs with our rights.
DO $$
BEGIN
    IF NOT (SELECT pg_has_role(nspowner, current_user, 'MEMBER') FROM pg_namespace WHERE nspname = '@schema@') THEN
        RAISE insufficient_privilege USING MESSAGE = 'schema @schema@ belongs to another role than the conninfo''s',
            HINT = 'If no other server has taken this one''s place, run DROP SCHEMA @schema@ CASCADE there.';
    END IF;
END
$$;

COMMENT ON SCHEMA @schema@ IS @label@;
-- Its comment has the statements that undo what the fence has altered, as a JSON array.
CREATE SEQUENCE IF NOT EXISTS @schema@.raised MINVALUE 0 START 0;

-- Default privileges may have let others create in the schema, or lower the flag.
DO $$
DECLARE
    grantee text;
BEGIN
    FOR grantee IN
        SELECT DISTINCT CASE a.grantee WHEN 0 THEN 'PUBLIC' ELSE a.grantee::regrole::text END
        FROM (SELECT relacl, relowner FROM pg_class WHERE oid = '@schema@.raised'::regclass
              UNION ALL SELECT nspacl, nspowner FROM pg_namespace WHERE nspname = '@schema@') o (acl, owner), aclexplode(acl) a
        WHERE a.grantee <> owner
    LOOP
        EXECUTE format('REVOKE CREATE ON SCHEMA @schema@ FROM %1$s; REVOKE UPDATE, USAGE ON @schema@.raised FROM %1$s', grantee);
    END LOOP;
END
$$;

CREATE OR REPLACE FUNCTION @schema@.pass() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('pg_receiver_fence.passes', true) = 'on'
       AND (pg_has_role(session_user, current_user, 'MEMBER') OR current_setting('session_replication_role') = 'replica') THEN
        RETURN;
    END IF;
    -- The way back. Every other subscription has been disabled.
    IF current_setting('session_replication_role') = 'replica' THEN
        IF pg_backend_pid() IN (SELECT pid FROM pg_stat_subscription WHERE starts_with(subname, 'pg_receiver_back_')) THEN
            RETURN;
        END IF;
    END IF;
    PERFORM pg_advisory_xact_lock_shared(@writing@);
    IF pg_sequence_last_value('@schema@.raised') = 1 THEN
        RAISE read_only_sql_transaction USING MESSAGE = 'this @what@ has been switched over to another server, and takes no writes',
            HINT = 'Connect to the new server. What is written here once the fence is lifted does not reach it.';
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION @schema@.before_write() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM @schema@.pass();
    RETURN NULL;
END
$$;

CREATE OR REPLACE FUNCTION @schema@.undo() RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    statement text;
BEGIN
    FOR statement IN SELECT jsonb_array_elements_text(obj_description('@schema@.raised'::regclass, 'pg_class')::jsonb) LOOP
        BEGIN
            EXECUTE statement;
        EXCEPTION WHEN undefined_object THEN
        END;
    END LOOP;
    COMMENT ON SEQUENCE @schema@.raised IS NULL;
END
$$;

CREATE OR REPLACE FUNCTION @schema@.lift() RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM set_config('pg_receiver_fence.passes', 'on', true), @schema@.undo();
    DROP SCHEMA @schema@ CASCADE;
END
$$;

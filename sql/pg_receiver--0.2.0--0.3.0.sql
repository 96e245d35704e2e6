\echo Use "ALTER EXTENSION pg_receiver UPDATE" to load this file. \quit

ALTER TABLE receiver.progress ADD publications text[], ADD changeover_lsn pg_lsn;
UPDATE receiver.progress SET publications = s.publications FROM receiver.subscription s WHERE s.id = subscription;

-- Version 0.1.0 stored its secrets as they were given.
CREATE FUNCTION receiver.seal(secret text) RETURNS text LANGUAGE c AS 'MODULE_PATHNAME', 'pg_receiver_call';
UPDATE receiver.subscription
SET conninfo = CASE WHEN conninfo !~ '^(sealed:|$)' THEN receiver.seal(conninfo) ELSE conninfo END,
    capture_secret = CASE WHEN capture_secret !~ '^sealed:' THEN receiver.seal(capture_secret) ELSE capture_secret END
WHERE conninfo !~ '^(sealed:|$)' OR capture_secret !~ '^sealed:';
DROP FUNCTION receiver.seal;

-- A copy goes on only if the table that it was planned for is described just as the publisher's is now.
UPDATE receiver.copy_part SET source = source || jsonb_build_object(
    'table', jsonb_set(source->'table', '{membership}',
        '{"skips_inserts": false, "skips_updates": false, "is_provisional": false, "partial_key": null, "partition_identity": null}' || (source #> '{table,membership}')),
    'objects', ARRAY(SELECT CASE WHEN object->'needs' = 'null' THEN object - 'needs' ELSE object END FROM jsonb_array_elements(source->'objects') object));
UPDATE receiver.remote_object SET definition = definition - 'needs' WHERE definition->'needs' = 'null';

-- The roles that were created here get their mark.
DO $$
DECLARE
    statement text;
BEGIN
    FOR statement IN
        SELECT format('ALTER ROLE %I IN DATABASE template0 SET pg_receiver.cloned_from = %L', rolname, system_identifier)
        FROM receiver.brought JOIN pg_authid r ON (class, object) = (r.tableoid, r.oid) JOIN receiver.progress USING (subscription)
        WHERE EXISTS (SELECT FROM pg_database WHERE datname = 'template0')
    LOOP
        EXECUTE statement;
    END LOOP;
END
$$;
DELETE FROM receiver.brought WHERE class = 'pg_authid'::regclass;

ALTER FUNCTION receiver.subscribe RENAME TO subscribe_before;
ALTER FUNCTION receiver.alter RENAME TO alter_before;
ALTER FUNCTION receiver.check RENAME TO check_before;

CREATE FUNCTION receiver.subscribe(
    name text,
    conninfo text,
    publications anycompatible DEFAULT NULL::text[],
    slot_name text DEFAULT NULL,
    create_slot boolean DEFAULT true,
    create_tables boolean DEFAULT true,
    copy_data boolean DEFAULT true,
    start boolean DEFAULT true,
    start_lsn pg_lsn DEFAULT NULL,
    format text DEFAULT 'pgoutput',
    plugin text DEFAULT NULL,
    plugin_options jsonb DEFAULT NULL,
    follow_ddl boolean DEFAULT true,
    on_conflict text DEFAULT 'stop',
    on_error text DEFAULT 'stop',
    origin text DEFAULT 'any',
    apply_workers integer DEFAULT 1,
    copy_workers integer DEFAULT 2,
    apply_delay interval DEFAULT '0',
    failover boolean DEFAULT false,
    objects text DEFAULT 'needed',
    two_phase boolean DEFAULT false
) RETURNS void
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.subscribe IS 'Makes this database a live copy of what the publications hold';

CREATE FUNCTION receiver.alter(
    name text,
    conninfo text DEFAULT NULL,
    publications anycompatible DEFAULT NULL::text[],
    slot_name text DEFAULT NULL,
    create_slot boolean DEFAULT NULL,
    create_tables boolean DEFAULT NULL,
    copy_data boolean DEFAULT NULL,
    start boolean DEFAULT NULL,
    start_lsn pg_lsn DEFAULT NULL,
    format text DEFAULT NULL,
    plugin text DEFAULT NULL,
    plugin_options jsonb DEFAULT NULL,
    follow_ddl boolean DEFAULT NULL,
    on_conflict text DEFAULT NULL,
    on_error text DEFAULT NULL,
    origin text DEFAULT NULL,
    apply_workers integer DEFAULT NULL,
    copy_workers integer DEFAULT NULL,
    apply_delay interval DEFAULT NULL,
    failover boolean DEFAULT NULL,
    objects text DEFAULT NULL,
    two_phase boolean DEFAULT NULL
) RETURNS void
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.alter IS 'Changes the conninfo, the publications or an option; NULL leaves one as it is';

CREATE FUNCTION receiver.check(conninfo text, publications anycompatible DEFAULT NULL::text[], objects text DEFAULT 'needed', two_phase boolean DEFAULT false)
RETURNS TABLE (severity text, object text, problem text, fix text)
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.check IS 'Lists what would go wrong with a subscription, and the fixes';

-- Each new function gets the grants of the one that it replaces, and none from default privileges.
DO $$
DECLARE
    statement text;
    names regproc[] := '{receiver.subscribe,receiver.alter,receiver.check}';
BEGIN
    FOR statement IN
        SELECT format('REVOKE ALL ON FUNCTION %s FROM %s CASCADE', oid::regproc, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END)
        FROM pg_proc, aclexplode(coalesce(proacl, acldefault('f', proowner))) WHERE oid = ANY (names) AND grantee <> proowner
    LOOP
        EXECUTE statement;
    END LOOP;
    FOR statement IN
        SELECT format('GRANT EXECUTE ON FUNCTION receiver.%I TO %s%s', replace(proname, '_before', ''),
                      CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END, CASE WHEN is_grantable THEN ' WITH GRANT OPTION' END)
        FROM pg_proc, aclexplode(proacl) WHERE pronamespace = 'receiver'::regnamespace AND proname LIKE '%\_before' AND grantee <> proowner
    LOOP
        EXECUTE statement;
    END LOOP;
    -- What this script grants would count as the extension's own, which a dump leaves out.
    UPDATE pg_init_privs SET initprivs = ARRAY[makeaclitem(proowner, proowner, 'EXECUTE', false)]
    FROM pg_proc p WHERE (classoid, objoid) = (p.tableoid, p.oid) AND p.oid = ANY (names);
END
$$;
DROP FUNCTION receiver.subscribe_before, receiver.alter_before, receiver.check_before;

SELECT receiver.announce();

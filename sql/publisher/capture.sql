-- Installed on the publisher by receiver.capture_ddl, in a schema of its own. Words between @ signs are filled in.
--
-- The triggers send descriptions of the objects that a command touched, never its text, so it does not matter how the
-- command was spelled or wrapped. Any role may write a logical message, so each is signed with a secret and with its
-- transaction's ID. The secret is kept in a materialized view: unlike a table, no publication can include it.
DROP SCHEMA IF EXISTS @schema@ CASCADE;
CREATE SCHEMA @schema@;
COMMENT ON SCHEMA @schema@ IS 'Reports schema changes to a pg_receiver subscription; receiver.release_ddl removes it';

CREATE MATERIALIZED VIEW @schema@.secret AS SELECT current_setting('receiver_ddl.secret', true) AS secret;

CREATE FUNCTION @schema@.send(report jsonb) RETURNS void LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $body$
    SELECT pg_logical_emit_message(true, '@schema@', convert_to(
        encode(sha256(convert_to(secret, 'UTF8') || sha256(convert_to(secret || pg_current_xact_id()::xid || report, 'UTF8'))), 'hex') || report, 'UTF8'))
    FROM @schema@.secret;
    -- A message is ordered by where it ends and a change by where it starts, so the next change could tie with the
    -- report and be sent before it. This empty message takes the tie.
    SELECT pg_logical_emit_message(true, 'pg_receiver', '')
$body$;

-- The first query goes by indexes alone, so that it costs the same however large the catalog is.
CREATE FUNCTION @schema@.describe(text, text) RETURNS jsonb LANGUAGE plpgsql
SET search_path = '' SET DateStyle = ISO SET IntervalStyle = postgres SET extra_float_digits = 3 SET bytea_output = hex
SET lc_monetary = 'C' SET standard_conforming_strings = on SET quote_all_identifiers = off SET jit = off SET @exclusion@
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET enable_material = off AS $body$
DECLARE
    described jsonb;
BEGIN
    IF cardinality($2::text[]) <= @most_scoped@ THEN
        EXECUTE $query$@describe_narrowly@$query$ INTO described USING $1, $2;
    END IF;
    IF described IS NULL THEN
        PERFORM set_config(name, 'on', true) FROM unnest('{enable_seqscan,enable_hashjoin,enable_mergejoin,enable_material}'::text[]) name;
        EXECUTE $query$@describe@$query$ INTO described USING $1, $2;
    END IF;
    RETURN described;
END
$body$;

CREATE FUNCTION @schema@.report() RETURNS event_trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $body$
DECLARE
    keys text[];
    found jsonb;
BEGIN
    IF @brings_all@ AND tg_event = 'sql_drop' THEN
        PERFORM @schema@.send('{"any_change": true}') FROM pg_event_trigger_dropped_objects()
        WHERE NOT is_temporary AND strpos(object_identity, '_pg_receiver_fence') = 0 LIMIT 1;
    ELSIF @brings_all@ AND tg_event = 'ddl_command_end' THEN
        PERFORM @schema@.send('{"any_change": true}') FROM pg_event_trigger_ddl_commands()
        WHERE schema_name IS DISTINCT FROM 'pg_temp' AND coalesce(strpos(object_identity, '_pg_receiver_fence'), 0) = 0 LIMIT 1;
    END IF;
    IF tg_event = 'table_rewrite' THEN
        -- 1: a spell of being unlogged; 2: a default that has to be computed; 4: a change of type.
        IF pg_event_trigger_table_rewrite_reason() & 7 <> 0 THEN
            PERFORM @schema@.send(jsonb_build_object('rewritten',
                ARRAY(SELECT relid::oid::bigint FROM pg_partition_ancestors(pg_event_trigger_table_rewrite_oid()))
                || pg_event_trigger_table_rewrite_oid()::bigint));
        END IF;
    ELSIF tg_tag = 'ALTER PUBLICATION' THEN
        PERFORM @schema@.send(jsonb_build_object('published', ARRAY(
            SELECT format('%I.%I', schemaname, tablename)::regclass::oid::bigint FROM pg_publication_tables
            WHERE pubname = ANY (@publications@::text[])))) WHERE tg_event = 'ddl_command_end';
    ELSIF tg_event = 'sql_drop' THEN
        SELECT jsonb_build_object('dropped', jsonb_agg(jsonb_build_array(format('%s:%s', classid::regclass, objid), objsubid)),
                   'dropped_indexes', coalesce(jsonb_agg(jsonb_build_object('schema', schema_name, 'name', object_name))
                                               FILTER (WHERE object_type = 'index' AND original), '[]')) INTO found
        FROM pg_event_trigger_dropped_objects() WHERE NOT is_temporary HAVING count(*) > 0;
        PERFORM @schema@.send(found) WHERE found IS NOT NULL;
    ELSE
        SELECT array_agg(DISTINCT coalesce(
                   (SELECT 'pg_class:' || indrelid FROM pg_index WHERE classid = 'pg_class'::regclass AND indexrelid = objid),
                   (SELECT 'pg_type:' || reltype FROM pg_class WHERE classid = 'pg_class'::regclass AND oid = objid AND relkind = 'c'),
                   (SELECT CASE WHEN conrelid <> 0 THEN 'pg_class:' || conrelid ELSE 'pg_type:' || contypid END
                    FROM pg_constraint WHERE classid = 'pg_constraint'::regclass AND oid = objid),
                   format('%s:%s', classid::regclass, objid))) INTO keys
        FROM pg_event_trigger_ddl_commands()
        WHERE NOT in_extension AND schema_name IS DISTINCT FROM 'pg_temp'
          AND classid = ANY ('{pg_class,pg_type,pg_constraint,pg_proc,pg_namespace,pg_opclass,pg_opfamily,pg_operator,pg_ts_config,pg_ts_dict}'::regclass[]);
        IF keys IS NOT NULL THEN
            found := @schema@.describe(@publications@, keys::text);
            PERFORM @schema@.send(jsonb_build_object('tag', tg_tag, 'objects', found,
                -- Under an old snapshot a description may lack another session's change, so the table is copied again.
                'rewritten', ARRAY(
                    SELECT DISTINCT oid::bigint FROM jsonb_to_recordset(found) o (oid oid, kind text)
                    WHERE kind = 'table' AND current_setting('transaction_isolation') IN ('repeatable read', 'serializable') AND EXISTS (
                        SELECT FROM (SELECT xmax FROM pg_class WHERE oid = o.oid UNION ALL SELECT xmax FROM pg_attribute WHERE attrelid = o.oid) version (ended)
                        WHERE NOT ended = '0' AND age(ended) <= age(pg_snapshot_xmin(pg_current_snapshot())::xid))),
                'all_tables',
                EXISTS (SELECT FROM pg_publication WHERE puballtables AND pubname = ANY (@publications@::text[]))))
            WHERE found <> '[]';
        END IF;
    END IF;
EXCEPTION WHEN OTHERS THEN
    RAISE WARNING 'pg_receiver could not report this schema change: %', SQLERRM
        USING HINT = 'Make it by hand on the subscriber, if that stops.';
END
$body$;

COMMENT ON FUNCTION @schema@.report IS '@version@';

-- Default privileges may have opened the schema to others.
DO $body$
DECLARE
    grantee text;
BEGIN
    FOR grantee IN
        SELECT 'PUBLIC' UNION SELECT a.grantee::regrole::text
        FROM (SELECT relacl, relowner FROM pg_class WHERE oid = '@schema@.secret'::regclass
              UNION ALL SELECT nspacl, nspowner FROM pg_namespace WHERE nspname = '@schema@') o (acl, owner), aclexplode(acl) a
        WHERE a.grantee NOT IN (0, owner)
    LOOP
        EXECUTE format('REVOKE ALL ON SCHEMA @schema@ FROM %1$s; REVOKE ALL ON @schema@.secret FROM %1$s;
                        REVOKE ALL ON ALL FUNCTIONS IN SCHEMA @schema@ FROM %1$s', grantee);
    END LOOP;
END
$body$;

CREATE EVENT TRIGGER @schema@_end ON ddl_command_end EXECUTE FUNCTION @schema@.report();
CREATE EVENT TRIGGER @schema@_drop ON sql_drop EXECUTE FUNCTION @schema@.report();
CREATE EVENT TRIGGER @schema@_rewrite ON table_rewrite EXECUTE FUNCTION @schema@.report();
ALTER EVENT TRIGGER @schema@_end ENABLE ALWAYS;
ALTER EVENT TRIGGER @schema@_drop ENABLE ALWAYS;
ALTER EVENT TRIGGER @schema@_rewrite ENABLE ALWAYS;

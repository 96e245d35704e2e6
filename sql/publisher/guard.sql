-- Installed by a superuser's receiver.clone, and for a way back, in a schema of its own. Words between @ signs are filled in.
--
-- A table that a publication lists cannot be made unlogged, nor be updated once it has lost its replica identity. These
-- triggers take it out of the clone's publication first, so that no migration fails for the clone's sake.
CREATE SCHEMA @schema@;
COMMENT ON SCHEMA @schema@ IS 'Keeps the publication of a pg_receiver clone out of the way of migrations; receiver.unsubscribe removes it';

CREATE FUNCTION @schema@.guard() RETURNS event_trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $body$
DECLARE
    tables oid[];
    leaving regclass;
    statements text;
BEGIN
    IF tg_event = 'ddl_command_start' THEN
        -- Nothing but the statement's text says yet which table it is about. One too many is only copied again.
        GET DIAGNOSTICS statements = PG_CONTEXT;
        statements := concat_ws(' ', current_query(), statements);
        IF statements !~* '\mset\s+unlogged\M' THEN
            RETURN;
        END IF;
        tables := ARRAY(SELECT oid FROM pg_class WHERE oid >= 16384 AND relkind IN ('r', 'p') AND pg_has_role(session_user, relowner, 'MEMBER') AND EXISTS (
            SELECT FROM regexp_matches(statements, '(?:"((?:[^"]|"")+)"|([^\s."]+))\s+set\s+unlogged\M', 'gi') name
            WHERE relname = coalesce(replace(name[1], '""', '"'), lower(name[2]))));
    ELSE
        -- A key also goes with its column's type, or with its operator class.
        IF tg_event = 'sql_drop' THEN
            tables := ARRAY(SELECT to_regclass(format('%I.%I', address_names[1], address_names[2]))::oid FROM pg_event_trigger_dropped_objects()
                            WHERE object_type = 'table constraint' AND NOT is_temporary
                            UNION SELECT oid FROM pg_class WHERE relreplident = 'i'
                                AND EXISTS (SELECT FROM pg_event_trigger_dropped_objects() WHERE object_type = 'index' AND NOT is_temporary));
        ELSE
            tables := ARRAY(WITH RECURSIVE tree (oid) AS (SELECT objid FROM pg_event_trigger_ddl_commands() WHERE classid = 'pg_class'::regclass
                                                          UNION SELECT unnest(ARRAY(SELECT inhrelid FROM pg_inherits WHERE inhparent = tree.oid)) FROM tree
                                                          WHERE (SELECT relhassubclass FROM pg_class WHERE oid = tree.oid)) TABLE tree);
        END IF;
        tables := ARRAY(@unfit@ TABLE unfit);
    END IF;
    IF tables = '{}' THEN
        RETURN;
    END IF;
    FOR leaving IN SELECT prrelid FROM pg_publication_rel JOIN pg_publication p ON p.oid = prpubid WHERE pubname = '@publication@' AND prrelid = ANY (tables) LOOP
        EXECUTE format('ALTER PUBLICATION @publication@ DROP TABLE ONLY %s', leaving);
    END LOOP;
EXCEPTION WHEN OTHERS THEN
    RAISE WARNING 'pg_receiver could not take a table out of its publication: %', SQLERRM;
END
$body$;

-- Default privileges may have opened the schema to others.
DO $body$
DECLARE
    grantee text;
BEGIN
    FOR grantee IN
        SELECT 'PUBLIC' UNION SELECT a.grantee::regrole::text FROM pg_namespace, aclexplode(nspacl) a WHERE nspname = '@schema@' AND a.grantee NOT IN (0, nspowner)
    LOOP
        EXECUTE format('REVOKE ALL ON SCHEMA @schema@ FROM %1$s; REVOKE ALL ON ALL FUNCTIONS IN SCHEMA @schema@ FROM %1$s', grantee);
    END LOOP;
END
$body$;

CREATE EVENT TRIGGER @schema@_start ON ddl_command_start WHEN TAG IN ('ALTER TABLE') EXECUTE FUNCTION @schema@.guard();
CREATE EVENT TRIGGER @schema@_end ON ddl_command_end WHEN TAG IN ('ALTER TABLE') EXECUTE FUNCTION @schema@.guard();
CREATE EVENT TRIGGER @schema@_drop ON sql_drop EXECUTE FUNCTION @schema@.guard();
ALTER EVENT TRIGGER @schema@_start ENABLE ALWAYS;
ALTER EVENT TRIGGER @schema@_end ENABLE ALWAYS;
ALTER EVENT TRIGGER @schema@_drop ENABLE ALWAYS;

-- Follows fence.sql, for a whole database. Only a superuser gets the event triggers.
CREATE OR REPLACE FUNCTION _pg_receiver_fence.after_ddl() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF tg_event = 'ddl_command_start' THEN
        -- What the fence has altered could not be undone once its schema has gone.
        IF current_query() ~* 'drop\s+schema\s+(if\s+exists\s+)?"?_pg_receiver_fence\M' AND pg_has_role(session_user, current_user, 'MEMBER') THEN
            PERFORM set_config('pg_receiver_fence.passes', 'on', true), _pg_receiver_fence.undo();
        END IF;
        -- Such a command has committed its first steps by the time that it ends.
        IF current_query() ~* '\mconcurrently\M' THEN
            PERFORM _pg_receiver_fence.pass();
        END IF;
    ELSIF tg_event = 'sql_drop' THEN
        IF EXISTS (SELECT FROM pg_event_trigger_dropped_objects()
                   WHERE original AND NOT is_temporary AND object_type !~ '^(subscription|publication)' AND NOT starts_with(object_identity, '_pg_receiver_fence')) THEN
            PERFORM _pg_receiver_fence.pass();
        END IF;
    ELSIF EXISTS (SELECT FROM pg_event_trigger_ddl_commands()
                  WHERE schema_name IS DISTINCT FROM 'pg_temp' AND coalesce(object_identity !~ ' (on|for) pg_temp\.', true)
                    AND NOT (command_tag = 'ALTER SUBSCRIPTION' AND starts_with(object_identity, 'pg_receiver_back_'))) THEN
        PERFORM _pg_receiver_fence.pass();
    END IF;
END
$$;

DO $$
DECLARE
    event text;
BEGIN
    FOREACH event IN ARRAY '{ddl_command_end,sql_drop,ddl_command_start}'::text[] LOOP
        CONTINUE WHEN NOT current_setting('is_superuser')::boolean OR EXISTS (SELECT FROM pg_event_trigger WHERE evtname = '_pg_receiver_fence_' || event);
        EXECUTE format('CREATE EVENT TRIGGER _pg_receiver_fence_%1$s ON %1$s %2$s EXECUTE FUNCTION _pg_receiver_fence.after_ddl();
                        ALTER EVENT TRIGGER _pg_receiver_fence_%1$s ENABLE ALWAYS',
                       event, CASE event WHEN 'ddl_command_start' THEN 'WHEN TAG IN (''DROP SCHEMA'', ''ALTER TABLE'', ''CREATE INDEX'', ''DROP INDEX'')' END);
    END LOOP;
END
$$;

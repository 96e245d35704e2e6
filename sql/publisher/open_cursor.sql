-- Made in a superuser's session for each owner that src/publisher/definers.rs needs. Words between @ signs are filled in.
SET LOCAL session_replication_role = replica;

CREATE OR REPLACE FUNCTION pg_temp.open_as_@owner@(name refcursor, first_plan text, path text, query text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER AS $$
BEGIN
    PERFORM pg_catalog.set_config('search_path', path, true);
    EXECUTE first_plan;
    SET LOCAL search_path = '';
    OPEN name NO SCROLL FOR EXECUTE query;
END
$$;

DO $$ BEGIN EXECUTE format('ALTER FUNCTION pg_temp.open_as_@owner@ OWNER TO %s', @owner@::regrole); END $$;

CREATE OR REPLACE FUNCTION pg_temp.open_for_@owner@(name refcursor, first_plan text, path text, query text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    before jsonb := (SELECT jsonb_object_agg(s.name, setting) FROM pg_settings s WHERE context = 'user');
BEGIN
    PERFORM pg_temp.open_as_@owner@(name, first_plan, path, query);
    -- The owner's code may have changed settings, by which our later statements would find its functions.
    SET search_path = '';
    PERFORM set_config(s.name, before->>s.name, false) FROM pg_settings s WHERE setting <> before->>s.name;
END
$$;

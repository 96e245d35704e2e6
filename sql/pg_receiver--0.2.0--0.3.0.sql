\echo Use "ALTER EXTENSION pg_receiver UPDATE" to load this file. \quit

ALTER TABLE receiver.progress ADD publications text[], ADD changeover_lsn pg_lsn, ADD early_slot jsonb;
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

ALTER TABLE receiver.subscription ADD own_publication text;
UPDATE receiver.subscription
SET own_publication = (SELECT min(name) FROM unnest(publications) name WHERE name ~ '^pg_receiver_.*_[0-9a-f]{8}$')
WHERE objects = 'all';

CREATE TABLE receiver.column_place (table_id integer PRIMARY KEY, places jsonb NOT NULL);
COMMENT ON TABLE receiver.column_place IS 'Internal: published columns whose local ones another source or partition has renamed';

INSERT INTO receiver.column_place
SELECT t.id, jsonb_object_agg(former, present)
FROM receiver.table_state t JOIN receiver.former_column USING (local_schema, local_name),
     LATERAL (SELECT columns FROM receiver.shape WHERE table_id = t.id ORDER BY id DESC LIMIT 1) latest
WHERE columns @> jsonb_build_array(jsonb_build_object('name', former)) AND NOT columns @> jsonb_build_array(jsonb_build_object('name', present))
GROUP BY t.id;
DROP TABLE receiver.former_column;

CREATE TABLE receiver.pending_object (
    subscription integer,
    task text,  -- create; restore a constraint that was lifted for a copy; replace one that the publisher has dropped
    key text,
    awaits text NOT NULL,  -- nothing, rows, all_tables, successor
    remote_table bigint NOT NULL,  -- whose rows, or whose next index or constraint, it awaits
    definition jsonb,  -- unless remote_object has it
    PRIMARY KEY (subscription, task, key)
);
CREATE INDEX ON receiver.pending_object (remote_table);
COMMENT ON TABLE receiver.pending_object IS 'Internal: the objects that are still to be created';

CREATE TABLE receiver.owned_object (
    subscription integer,
    class oid,
    object oid,  -- 0 if the server has chosen its name
    key text,  -- of its description in remote_object, if it has one
    is_created boolean NOT NULL,  -- by this subscription, rather than found here
    node text,  -- the server and database in which the OID holds
    address jsonb,  -- finds it in another
    withheld text[] NOT NULL DEFAULT '{}',  -- statements that wait until the stream ends
    version text,  -- of the rows of an unlogged table or a materialized view, on both sides
    PRIMARY KEY (object, class, subscription, key)
);
CREATE INDEX ON receiver.owned_object (key) WHERE key <> '';
COMMENT ON TABLE receiver.owned_object IS 'Internal: the local objects that stand for the publisher''s. All others are the subscriber''s own';

-- Default privileges may have opened the new tables to others.
DO $$
DECLARE
    statement text;
BEGIN
    FOR statement IN
        SELECT DISTINCT format('REVOKE ALL ON %s FROM %s CASCADE', oid::regclass, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END)
        FROM pg_class, aclexplode(relacl)
        WHERE relnamespace = 'receiver'::regnamespace AND relname IN ('column_place', 'pending_object', 'owned_object') AND grantee <> relowner
    LOOP
        EXECUTE statement;
    END LOOP;
END
$$;

SELECT pg_extension_config_dump('receiver.column_place', '');
SELECT pg_extension_config_dump('receiver.pending_object', '');
SELECT pg_extension_config_dump('receiver.owned_object', '');

INSERT INTO receiver.pending_object
SELECT subscription, task, key,
       CASE WHEN task = 'replace' THEN 'successor' WHEN pending_for < 0 THEN 'nothing' WHEN pending_for = 0 THEN 'all_tables' ELSE 'rows' END,
       CASE task WHEN 'replace' THEN (definition->'table_oid')::bigint ELSE greatest(pending_for, 0) END,
       CASE task WHEN 'restore' THEN definition
                 WHEN 'replace' THEN CASE definition->'unique' WHEN 'true' THEN '"key"' ELSE definition->'kind' END END
FROM receiver.remote_object,
     LATERAL (SELECT CASE split_part(key, ':', 1) WHEN 'lifted' THEN 'restore' WHEN 'vacancy' THEN 'replace' ELSE 'create' END) t (task)
WHERE pending_for IS NOT NULL OR task = 'replace';
DELETE FROM receiver.remote_object WHERE key ~ '^(lifted|vacancy):';

-- The worker finds each of these by its address.
INSERT INTO receiver.owned_object (subscription, class, object, key, is_created, node, address)
SELECT o.subscription, 0, 0, key, true, '', coalesce(definition->'address', (
    SELECT jsonb_build_object('type', type, 'object_names', names, 'object_args', arguments) FROM (VALUES
        ('{schema}', 'schema', ARRAY[name], '{}'::text[]),
        ('{extension}', 'extension', ARRAY[name], '{}'),
        ('{collation}', 'collation', ARRAY[schema, name], '{}'),
        ('{enum,range,domain,composite}', 'type', ARRAY[format('%I.%I', schema, name)], '{}'),
        ('{sequence}', 'sequence', ARRAY[schema, name], '{}'),
        ('{function}', 'function', ARRAY[schema, name], string_to_array(definition->>'arguments', ', ')),
        ('{domain_check}', 'domain constraint', ARRAY[definition->>'domain'], ARRAY[name]),
        ('{table}', 'table', ARRAY[table_schema, table_name], '{}'),
        ('{index}', 'index', ARRAY[table_schema, name], '{}'),
        ('{check,key,foreign_key}', 'table constraint', ARRAY[table_schema, table_name, name], '{}')) a (kinds, type, names, arguments)
    WHERE definition->>'kind' = ANY (kinds::text[])))
FROM receiver.remote_object o
LEFT JOIN receiver.table_state t ON t.subscription = o.subscription AND to_jsonb(remote_oid) = definition->'table_oid' AND remote_oid <> 0,
     LATERAL (SELECT definition #>> '{name,schema}', definition #>> '{name,name}',
                     coalesce(local_schema, definition #>> '{table,schema}'), coalesce(local_name, definition #>> '{table,name}')
             ) n (schema, name, table_schema, table_name)
WHERE is_ours AND pending_for IS NULL
ON CONFLICT DO NOTHING;

-- pg_upgrade keeps only the OIDs of relations and types, and no replication origin.
INSERT INTO receiver.owned_object
SELECT subscription, class, object, '', true, '', to_jsonb(address), withheld, version
FROM receiver.brought, pg_identify_object_as_address(class, object, 0) address
WHERE class <> 'pg_authid'::regclass AND object_names IS NOT NULL AND (class IN ('pg_class'::regclass, 'pg_type'::regclass) OR EXISTS (
    SELECT FROM pg_replication_origin, pg_database d
    WHERE datname = current_database() AND starts_with(roname, format('pg_receiver_%s_%s_', d.oid, subscription))));

INSERT INTO receiver.owned_object (subscription, class, object, key, is_created, node, address)
SELECT id, classoid, objoid, 'archived', true, '', to_jsonb(pg_identify_object_as_address(classoid, objoid, 0))
FROM receiver.subscription, pg_description WHERE starts_with(description, 'Replaced on the publisher. pg_receiver drops it');

-- A clone had no large objects but the publisher's.
INSERT INTO receiver.owned_object (subscription, class, object, key, is_created)
SELECT id, 'pg_largeobject'::regclass, l.oid, '', true FROM receiver.subscription, pg_largeobject_metadata l WHERE objects = 'all';

DROP TABLE receiver.brought;
ALTER TABLE receiver.remote_object DROP pending_for, DROP is_ours;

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

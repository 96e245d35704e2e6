\echo Use "ALTER EXTENSION pg_receiver UPDATE" to load this file. \quit

ALTER TABLE receiver.progress ADD publications text[], ADD changeover_lsn pg_lsn, ADD early_slot jsonb, ADD database_version text, ADD fenced_until pg_lsn;
UPDATE receiver.progress SET publications = s.publications FROM receiver.subscription s WHERE s.id = subscription;

-- Version 0.1.0 stored its secrets as they were given.
CREATE FUNCTION receiver.seal(secret text) RETURNS text LANGUAGE c AS 'MODULE_PATHNAME', 'pg_receiver_call';
UPDATE receiver.subscription
SET conninfo = CASE WHEN conninfo !~ '^(sealed:|$)' THEN receiver.seal(conninfo) ELSE conninfo END,
    capture_secret = CASE WHEN capture_secret !~ '^sealed:' THEN receiver.seal(capture_secret) ELSE capture_secret END
WHERE conninfo !~ '^(sealed:|$)' OR capture_secret !~ '^sealed:';
DROP FUNCTION receiver.seal;

-- An object that needs nothing has no such field.
UPDATE receiver.copy_part SET source = source || jsonb_build_object(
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
CREATE INDEX table_state_unready ON receiver.table_state (id) WHERE state NOT IN ('ready', 'unpublished');
CREATE INDEX ON receiver.pending_object (remote_table, awaits, subscription);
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

CREATE TABLE receiver.doubt (
    id bigserial PRIMARY KEY,
    table_id integer NOT NULL,
    cause text NOT NULL,  -- gap: it may lack changes; written: by a session here; kept: it may differ on purpose; altered: by a trigger
    reason text NOT NULL,
    is_urgent boolean NOT NULL,  -- it is compared at once, rather than in its turn
    since timestamptz NOT NULL DEFAULT clock_timestamp(),
    is_seen boolean NOT NULL DEFAULT false  -- a comparison has begun since
);
CREATE INDEX ON receiver.doubt (table_id);
CREATE INDEX ON receiver.doubt (table_id) WHERE is_urgent;
COMMENT ON TABLE receiver.doubt IS 'Internal: what may have parted a table from its source since it was last found equal';

CREATE TABLE receiver.table_proof (
    table_id integer PRIMARY KEY,
    audited_at timestamptz NOT NULL DEFAULT now(),  -- when its latest comparison ended, or else its copy began
    verified_at timestamptz,
    difference text,  -- what was found unequal, and has not been repaired
    is_recorded boolean NOT NULL DEFAULT false,  -- that difference is in conflict_log
    resume_at jsonb,  -- the key at which the comparison under way goes on
    seconds float8 NOT NULL DEFAULT 0,  -- that it has taken so far
    retry_at timestamptz NOT NULL DEFAULT '-infinity',  -- unless someone waits, it is not compared before this
    obstacle text  -- why the latest attempt came to nothing
);
COMMENT ON TABLE receiver.table_proof IS 'Internal: what the comparisons of each table have found, and how far the latest is';

CREATE TABLE receiver.table_count (
    table_id integer PRIMARY KEY,
    inserts bigint NOT NULL,
    updates bigint NOT NULL,
    deletes bigint NOT NULL,
    last_change_at timestamptz NOT NULL
);
COMMENT ON TABLE receiver.table_count IS 'Internal: the changes that the stream has applied to each table';

CREATE TABLE receiver.move (
    subscription integer PRIMARY KEY,
    state text NOT NULL,  -- prepared, cut_over, switched, returning, reopening, switched_back, finished
    label text NOT NULL,  -- on its fences
    node text NOT NULL,  -- the server and database that has made it
    lsn pg_lsn,  -- the publisher's, past its last write
    has_way_back boolean NOT NULL,
    way_back_from pg_lsn,  -- this server's position at the switchover, until the way back has been started
    is_proven boolean NOT NULL DEFAULT false,  -- the return is that of switch_back
    preparation jsonb,  -- what a switchover need not find out again
    apart jsonb,  -- what has not been moved, and so does not go back
    marks jsonb,  -- by table: its file and columns, as long as the way back is known to keep it equal
    trouble text  -- what keeps the old server from being whole
);
COMMENT ON TABLE receiver.move IS 'Internal: how far each switchover or cutover has come. Holds encrypted passwords';

CREATE TABLE receiver.review (
    subscription integer,
    remote_oid bigint,
    remote_schema text NOT NULL,
    remote_name text NOT NULL,
    review jsonb NOT NULL,
    needs_copy boolean NOT NULL,  -- its rows here came under an earlier review
    PRIMARY KEY (subscription, remote_oid)
);
CREATE INDEX ON receiver.review (remote_name, remote_schema);
COMMENT ON TABLE receiver.review IS 'Internal: what is approved, masked or withheld, where a subscription has a mask';

CREATE TABLE receiver.row_stamp (
    relation oid,  -- 0 for the time before which entries have been removed
    digest bytea,  -- of the key; empty for a TRUNCATE, and one byte for when the table's entries begin
    at timestamptz,
    key text[],
    source_time bigint,  -- NULL for a write that was made here, whose commit gives the time
    node text,
    PRIMARY KEY (relation, digest, at)
);
CREATE INDEX ON receiver.row_stamp (at);
COMMENT ON TABLE receiver.row_stamp IS 'Internal: when each key was last written or deleted, under latest_wins';

CREATE TABLE receiver.shard_position (
    table_id integer,
    source text,  -- as the shard has it
    parked_at pg_lsn,  -- not 0/0: the shard has the changes of the parked transaction that commits there
    lsn pg_lsn NOT NULL,
    PRIMARY KEY (table_id, source, parked_at)
);
COMMENT ON TABLE receiver.shard_position IS 'Internal: how far each shard is known to have come';

SELECT pg_extension_config_dump('receiver.shard_position', '');
SELECT pg_extension_config_dump('receiver.review', '');
SELECT pg_extension_config_dump('receiver.doubt', '');
SELECT pg_extension_config_dump('receiver.table_proof', '');
SELECT pg_extension_config_dump('receiver.table_count', '');
SELECT pg_extension_config_dump('receiver.column_place', '');
SELECT pg_extension_config_dump('receiver.pending_object', '');
SELECT pg_extension_config_dump('receiver.owned_object', '');
SELECT pg_extension_config_dump('receiver.move', '');
SELECT pg_extension_config_dump('receiver.doubt_id_seq', '');

ALTER TABLE receiver.table_state ADD local_storage text, ADD bytes_expected bigint;
DROP INDEX receiver.table_state_local_name_idx, receiver.table_state_remote_oid_idx, receiver.remote_object_by_table, receiver.remote_object_by_name;
CREATE INDEX remote_object_by_table ON receiver.remote_object ((definition->'table_oid'), subscription);
CREATE INDEX remote_object_by_name ON receiver.remote_object ((definition->'name'), subscription);
CREATE INDEX remote_object_set_aside ON receiver.remote_object (subscription) WHERE definition #>> '{name,name}' ~ '_replaced_';
CREATE INDEX ON receiver.table_state (local_name, local_schema);
CREATE INDEX ON receiver.table_state (remote_oid, subscription);
CREATE INDEX ON receiver.table_state (local_oid, subscription);
ALTER TABLE receiver.subscription ADD audit interval NOT NULL DEFAULT '1 day', ADD is_handed_over boolean NOT NULL DEFAULT false;
ALTER TABLE receiver.subscription ADD has_mask boolean NOT NULL DEFAULT false, ADD unreviewed text NOT NULL DEFAULT 'withhold',
    ADD decoders integer NOT NULL DEFAULT 2, ADD exclude text[] NOT NULL DEFAULT '{}', ADD copy_rate text NOT NULL DEFAULT '0',
    ADD max_snapshot_age interval NOT NULL DEFAULT '10 min';
ALTER TABLE receiver.table_map ALTER mode DROP NOT NULL, ALTER mode DROP DEFAULT;
-- The worker approves what has been brought. Where nothing has, any expression may be a mask.
UPDATE receiver.subscription s SET has_mask = true
FROM (SELECT subscription, jsonb_object_keys(columns) FROM receiver.table_map
      UNION SELECT subscription, jsonb_object_keys(columns) FROM receiver.schema_map) e (subscription, name)
WHERE e.subscription = s.id AND coalesce(
    (SELECT bool_or(columns @> jsonb_build_array(jsonb_build_object('name', e.name))) FROM receiver.shape WHERE subscription = s.id), true);
-- Version 0.2.0 kept no record of a cutover, so a subscription that is stopped may be in production.
UPDATE receiver.subscription SET is_handed_over = true WHERE id NOT IN (SELECT subscription FROM receiver.started);

INSERT INTO receiver.table_proof (table_id, audited_at) SELECT id, '-infinity' FROM receiver.table_state;
INSERT INTO receiver.doubt (table_id, cause, reason, is_urgent)
SELECT id, 'kept', 'an earlier release did not note what was written here', false FROM receiver.table_state;

INSERT INTO receiver.move (subscription, state, label, node, lsn, has_way_back)
SELECT id, CASE WHEN is_raised THEN 'switched' ELSE 'finished' END, slot_name,
       (SELECT system_identifier FROM pg_control_system()) || ' ' || (SELECT oid FROM pg_database WHERE datname = current_database()), lsn, has_way_back
FROM receiver.fence JOIN receiver.subscription ON id = subscription;
ALTER EXTENSION pg_receiver DROP TABLE receiver.fence;
DROP TABLE receiver.fence;

ALTER FUNCTION receiver.subscribe RENAME TO subscribe_before;
ALTER FUNCTION receiver.alter RENAME TO alter_before;
ALTER FUNCTION receiver.check RENAME TO check_before;
ALTER FUNCTION receiver.cutover RENAME TO cutover_before;
ALTER FUNCTION receiver.clone RENAME TO clone_before;
ALTER FUNCTION receiver.switchover RENAME TO switchover_before;
ALTER FUNCTION receiver.switch_back RENAME TO switch_back_before;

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
    two_phase boolean DEFAULT false,
    audit interval DEFAULT '1 day',
    unreviewed text DEFAULT 'withhold',
    decoders integer DEFAULT 2,
    exclude text[] DEFAULT '{}',
    copy_rate text DEFAULT '0',
    max_snapshot_age interval DEFAULT '10 min'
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
    two_phase boolean DEFAULT NULL,
    audit interval DEFAULT NULL,
    unreviewed text DEFAULT NULL,
    decoders integer DEFAULT NULL,
    exclude text[] DEFAULT NULL,
    copy_rate text DEFAULT NULL,
    max_snapshot_age interval DEFAULT NULL
) RETURNS void
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.alter IS 'Changes the conninfo, the publications or an option; NULL leaves one as it is';
COMMENT ON FUNCTION receiver.wait IS 'Waits until copies are done, doubts are settled, and lsn, or all that the publisher has now, is applied';

CREATE FUNCTION receiver.check(
    conninfo text, publications anycompatible DEFAULT NULL::text[], objects text DEFAULT 'needed', two_phase boolean DEFAULT false,
    exclude text[] DEFAULT '{}'
)
RETURNS TABLE (severity text, object text, problem text, fix text)
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.check IS 'Lists what would go wrong with a subscription, and the fixes';

CREATE FUNCTION receiver.cutover(name text, timeout interval DEFAULT '1 min', accept text[] DEFAULT NULL, fence boolean DEFAULT true) RETURNS pg_lsn
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.cutover IS 'Once writes have ended on the publisher: fences its tables, drains, sets sequences and stops';

CREATE FUNCTION receiver.clone(
    name text,
    conninfo text,
    slot_name text DEFAULT NULL,
    start boolean DEFAULT true,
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
    two_phase boolean DEFAULT false,
    audit interval DEFAULT '1 day',
    unreviewed text DEFAULT 'withhold',
    decoders integer DEFAULT 2,
    exclude text[] DEFAULT '{}',
    copy_rate text DEFAULT '0',
    max_snapshot_age interval DEFAULT '10 min'
) RETURNS void
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.clone IS 'Makes this database a live copy of all of another, with a publication of its own';

CREATE FUNCTION receiver.prepare_switchover(name text, way_back text DEFAULT NULL, timeout interval DEFAULT '1 hour')
RETURNS TABLE (severity text, object text, problem text, fix text)
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.prepare_switchover IS 'Does all of a switchover that needs no pause, and lists what would refuse';

CREATE FUNCTION receiver.switchover(
    name text, timeout interval DEFAULT '1 min', way_back text DEFAULT NULL, allow_differences boolean DEFAULT false,
    accept text[] DEFAULT NULL
) RETURNS pg_lsn
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.switchover IS 'Fences the publisher against writes, drains, brings what the stream cannot, and stops';

CREATE FUNCTION receiver.switch_back(name text, timeout interval DEFAULT '1 min', accept text[] DEFAULT NULL) RETURNS void
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.switch_back IS 'Fences this database, drains the way back, and lets the old server be written to';

CREATE FUNCTION receiver.finish(name text, drop_slot boolean DEFAULT true) RETURNS void
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.finish IS 'Ends a move for good: removes the way back and the subscription, and leaves the fence';

CREATE FUNCTION receiver.commit_move(move jsonb, fenced_until pg_lsn) RETURNS void
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.commit_move IS 'Internal: stores the state of a move, for a call whose own transaction may yet fail';

CREATE FUNCTION receiver.rate_activity() RETURNS TABLE (id integer, changes_per_second numeric, eta interval, reading text, decoders integer,
    copy_seconds float8, copy_done_before float8)
LANGUAGE c ROWS 5 SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.rate_activity IS 'Internal: how fast running subscriptions go, for receiver.status';

CREATE VIEW receiver.copy_progress AS
SELECT subscription, sum(weight * CASE t.state
           WHEN 'waiting' THEN 0
           -- The rest of the time is the indexes'.
           WHEN 'copying' THEN 0.8 * least(1, (coalesce(parts.rows, 0) + coalesce(live.rows, 0))::float8 / greatest(rows_expected, 1))
           WHEN 'indexing' THEN 0.8 ELSE 1 END) AS done,
       sum(weight) AS total
FROM receiver.table_state t
CROSS JOIN LATERAL (SELECT coalesce(bytes_expected, 0) + 65536::float8 AS weight) w
LEFT JOIN (SELECT table_id, sum(rows) AS rows FROM receiver.copy_activity() GROUP BY table_id) live ON live.table_id = t.id
LEFT JOIN (SELECT table_id, sum(rows) AS rows FROM receiver.copy_part GROUP BY table_id) parts ON parts.table_id = t.id
WHERE t.state <> 'unpublished' AND subscription IN (SELECT subscription FROM receiver.table_state WHERE state NOT IN ('ready', 'unpublished'))
GROUP BY subscription;

CREATE OR REPLACE VIEW receiver.status AS
SELECT s.name,
       CASE WHEN started.subscription IS NULL THEN 'stopped' ELSE coalesce(a.state, 'connecting') END AS state,
       a.pid, a.publisher_lsn, a.received_lsn, a.applied_lsn, a.flushed_lsn,
       CASE WHEN w.is_current THEN (a.publisher_lsn - a.applied_lsn)::bigint END AS lag_bytes,
       CASE WHEN started.subscription IS NOT NULL THEN a.lag END AS lag,
       coalesce(a.queue_depth, 0) AS queue_depth,
       coalesce(a.transactions, 0) AS transactions,
       coalesce(a.batches, 0) AS batches,
       coalesce(a.inserts, 0) AS inserts,
       coalesce(a.updates, 0) AS updates,
       coalesce(a.deletes, 0) AS deletes,
       a.last_message_at, a.last_error, a.last_error_at, a.last_error_lsn,
       CASE WHEN w.is_current THEN a.retained_bytes END AS retained_wal_bytes,
       w.safe_bytes AS safe_wal_bytes,
       w.max_bytes AS max_wal_bytes,
       CASE WHEN started.subscription IS NOT NULL AND pg_is_in_recovery() THEN 'waiting for this standby to be promoted' ELSE w.waits_for END AS waits_for,
       w.blocking_pids,
       (SELECT count(*) FROM receiver.table_state t
        WHERE t.subscription = s.id AND t.state <> 'unpublished' AND t.id IN (
            SELECT table_id FROM receiver.doubt WHERE is_urgent UNION SELECT table_id FROM receiver.table_proof WHERE difference IS NOT NULL)
       ) AS tables_in_doubt,
       coalesce(r.changes_per_second, 0) AS changes_per_second,
       CASE WHEN c.done < c.total
            THEN least(ceil(r.copy_seconds * (c.total - c.done) / nullif(greatest(c.done - r.copy_done_before, 0), 0)), 1e9) * interval '1 second'
            ELSE r.eta END AS eta,
       r.reading,
       coalesce(r.decoders, 0) AS decoders,
       CASE WHEN c.total IS NOT NULL THEN least(99.9, round((100 * c.done / c.total)::numeric, 1))
            WHEN NOT EXISTS (SELECT FROM receiver.progress WHERE subscription = s.id AND stage = 'streaming') THEN 0
            WHEN EXISTS (SELECT FROM receiver.objects_due WHERE subscription = s.id AND is_everything) THEN 99.9
            ELSE 100 END AS percent
FROM receiver.subscription s
LEFT JOIN receiver.started
    ON started.subscription = s.id AND started.database = (SELECT oid FROM pg_database WHERE datname = current_database())
LEFT JOIN receiver.activity() a ON a.id = s.id
LEFT JOIN receiver.waiting_activity() w ON w.id = started.subscription
LEFT JOIN receiver.rate_activity() r ON r.id = started.subscription
LEFT JOIN receiver.copy_progress c ON c.subscription = s.id
ORDER BY s.name;

CREATE OR REPLACE VIEW receiver.tables AS
SELECT s.name AS subscription,
       format('%I.%I', t.remote_schema, t.remote_name) AS remote_table,
       format('%I.%I', t.local_schema, t.local_name) AS local_table,
       CASE WHEN t.state = 'copied' THEN 'catching_up'
            WHEN t.state = 'copying' AND live.rows IS NULL AND done.rows = 0 THEN 'waiting'
            ELSE t.state END AS state,
       done.rows AS rows_copied,
       CASE WHEN t.state IN ('waiting', 'copying') THEN least(99.9, round(100.0 * done.rows / greatest(t.rows_expected, 1), 1))
            ELSE 100 END AS percent,
       CASE WHEN t.state NOT IN ('waiting', 'copying') THEN interval '0'
            ELSE ceil(greatest(t.rows_expected - done.rows, 0) / nullif(live.rate, 0)) * interval '1 second' END AS eta,
       CASE WHEN t.state = 'waiting' THEN (SELECT substring(last_error FROM '^waiting for (transaction .*)') FROM receiver.activity() a WHERE a.id = s.id)
       END AS waits_for,
       CASE WHEN t.state = 'unpublished' THEN NULL
            WHEN p.difference IS NOT NULL THEN 'differs'
            WHEN d.reasons IS NOT NULL THEN 'doubted'
            WHEN p.verified_at IS NOT NULL THEN 'verified'
            ELSE 'copied' END AS proof,
       p.verified_at,
       CASE WHEN t.state = 'unpublished' THEN 'it is in none of the publications, and gets no more changes'
            ELSE nullif(concat_ws('; ', p.difference, d.reasons, 'it could not be compared: ' || p.obstacle), '') END AS doubt,
       d.written_here_at,
       coalesce(c.inserts, 0) AS inserts,
       coalesce(c.updates, 0) AS updates,
       coalesce(c.deletes, 0) AS deletes,
       c.last_change_at,
       CASE WHEN t.state = 'copying' THEN (SELECT source->>'snapshot_note' FROM receiver.copy_part WHERE table_id = t.id LIMIT 1) END AS holds_snapshot
FROM receiver.table_state t
JOIN receiver.subscription s ON s.id = t.subscription
LEFT JOIN (SELECT table_id, sum(rows)::bigint AS rows, sum(rows / greatest(seconds, 0.001)) AS rate
           FROM receiver.copy_activity() GROUP BY table_id) live ON live.table_id = t.id
LEFT JOIN (SELECT table_id, sum(rows)::bigint AS rows FROM receiver.copy_part GROUP BY table_id) parts ON parts.table_id = t.id
CROSS JOIN LATERAL (SELECT coalesce(parts.rows, t.rows_copied) + coalesce(live.rows, 0) AS rows) done
LEFT JOIN receiver.table_proof p ON p.table_id = t.id
LEFT JOIN receiver.table_count c ON c.table_id = t.id
LEFT JOIN (SELECT table_id, string_agg(DISTINCT reason, '; ') FILTER (WHERE is_urgent) AS reasons, min(since) FILTER (WHERE cause = 'written') AS written_here_at
           FROM receiver.doubt GROUP BY table_id) d ON d.table_id = t.id
WHERE t.state <> 'unpublished' OR EXISTS (
    SELECT FROM pg_class WHERE relname = t.local_name::name AND relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = t.local_schema::name))
ORDER BY 1, 2;

CREATE FUNCTION receiver.way_back_name(slot text) RETURNS text
LANGUAGE c STABLE STRICT SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.way_back_name IS 'Internal: the name of a way back''s slot, for receiver.way_back';

CREATE VIEW receiver.way_back AS
SELECT s.name AS subscription,
       CASE WHEN r.slot_name IS NULL THEN 'stopped' WHEN m.trouble IS NOT NULL OR r.wal_status = 'lost' THEN 'failed' WHEN r.active THEN 'streaming'
            WHEN m.way_back_from > '0/0' THEN 'connecting' ELSE 'retrying' END AS state,
       CASE WHEN r.confirmed_flush_lsn IS NOT NULL THEN greatest(pg_current_wal_lsn() - greatest(r.confirmed_flush_lsn, m.way_back_from), 0)::bigint END AS lag_bytes,
       CASE WHEN r.slot_name IS NULL THEN 'its slot is gone, so the old server no longer follows'
            WHEN r.wal_status = 'lost' THEN 'its slot has been invalidated'
            WHEN m.trouble IS NOT NULL THEN m.trouble
            WHEN NOT r.active AND coalesce(m.way_back_from = '0/0', true) THEN 'the old server is not connected; its log says why' END AS last_error
FROM receiver.move m
JOIN receiver.subscription s ON s.id = m.subscription
LEFT JOIN pg_replication_slots r ON r.database = current_database() AND r.slot_name::text = receiver.way_back_name(s.slot_name)
WHERE m.state = 'switched' AND m.has_way_back
ORDER BY 1;

CREATE OR REPLACE FUNCTION receiver.map_table(name text, remote text, local text, columns jsonb DEFAULT NULL, mode text DEFAULT NULL) RETURNS void
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';

CREATE OR REPLACE FUNCTION receiver.map_schema(name text, remote text, local text, columns jsonb DEFAULT NULL, mode text DEFAULT NULL) RETURNS void
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';

CREATE OR REPLACE FUNCTION receiver.mapping(of_subscription integer, schema_name text, table_name text) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    mapping jsonb := coalesce((
        SELECT jsonb_build_object('given', coalesce(s.columns || t.columns, t.columns, s.columns), 'mode', coalesce(t.mode, s.mode, 'mirror'),
            'is_for_schema', coalesce(t.is_for_schema, true) OR coalesce(s.columns <> '{}', false),
            'constants', CASE WHEN t.local_schema = s.local_schema THEN s.constants || t.constants ELSE coalesce(t.constants, s.constants) END)
        FROM (SELECT * FROM receiver.table_map WHERE (subscription, remote_schema, remote_name) = ($1, $2, $3)) t
        FULL JOIN (SELECT * FROM receiver.schema_map WHERE (subscription, remote_schema) = ($1, $2)) s ON true), '{}');
    reviewed jsonb;
    hidden jsonb := mapping->'given';
BEGIN
    IF EXISTS (SELECT FROM receiver.review WHERE subscription = $1) THEN
        -- The stream may be behind, and know another table by this name than the publisher does.
        reviewed := coalesce(
            (SELECT review FROM receiver.table_state t JOIN receiver.review USING (subscription, remote_oid)
             WHERE (subscription, t.remote_schema, t.remote_name) = ($1, $2, $3) AND state <> 'unpublished'),
            (SELECT review FROM receiver.review WHERE (subscription, remote_schema, remote_name) = ($1, $2, $3) ORDER BY review->'comes' DESC, remote_oid DESC LIMIT 1),
            '{}');
        hidden := (SELECT coalesce(jsonb_object_agg(name, 'NULL'::text), '{}') FROM jsonb_object_keys(reviewed->'withheld') name)
            || coalesce(reviewed->'masks', '{}') || coalesce(hidden, '{}');
    END IF;
    IF hidden IS NULL THEN
        RETURN mapping;
    END IF;
    RETURN mapping || jsonb_build_object(
        'review', reviewed, 'columns', jsonb_strip_nulls(hidden), 'left_out', ARRAY(SELECT key FROM jsonb_each(hidden) WHERE value = 'null'));
END
$$;

CREATE FUNCTION receiver.stamp() RETURNS trigger
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_stamp';
COMMENT ON FUNCTION receiver.stamp IS 'Internal: notes when a row is written here, under latest_wins';

CREATE FUNCTION receiver.approve(name text, tbl text DEFAULT NULL, col text DEFAULT NULL) RETURNS void
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.approve IS 'Lets a withheld column or table come, old rows included; NULL is all';

CREATE OR REPLACE VIEW receiver.mappings AS
SELECT s.name AS subscription, m.kind, m.remote, m.local,
       CASE WHEN (SELECT receiver.sees_rows())
            THEN m.columns || (SELECT coalesce(jsonb_object_agg(key, quote_literal(value->>'value') || '::' || (value->>'type')), '{}') FROM jsonb_each(m.constants))
       END AS columns,
       m.mode
FROM (SELECT subscription, 'table', format('%I.%I', remote_schema, remote_name), format('%I.%I', local_schema, local_name), columns, constants,
             coalesce(mode, (SELECT mode FROM receiver.schema_map WHERE (subscription, remote_schema) = (t.subscription, t.remote_schema)), 'mirror')
      FROM receiver.table_map t
      UNION ALL SELECT subscription, 'schema', quote_ident(remote_schema), quote_ident(local_schema), columns, constants, mode FROM receiver.schema_map
     ) m (subscription, kind, remote, local, columns, constants, mode)
JOIN receiver.subscription s ON s.id = m.subscription
ORDER BY 1, 2, 3;

CREATE VIEW receiver.withheld AS
SELECT s.name AS subscription, format('%I.%I', r.remote_schema, r.remote_name) AS table_name, w.column_name, w.since::timestamptz
FROM receiver.review r
JOIN receiver.subscription s ON s.id = r.subscription,
LATERAL (SELECT NULL, r.review->>'withheld_since' WHERE r.review->'is_approved' = 'false'
         UNION ALL SELECT * FROM jsonb_each_text(r.review->'withheld')) w (column_name, since)
WHERE r.review->'comes' = 'true'
ORDER BY 1, 2, 3;
COMMENT ON VIEW receiver.withheld IS 'One row a table or column that does not come until it is approved or masked';
COMMENT ON COLUMN receiver.withheld.subscription IS 'Its name';
COMMENT ON COLUMN receiver.withheld.table_name IS 'On the publisher';
COMMENT ON COLUMN receiver.withheld.column_name IS 'NULL for a whole table';
COMMENT ON COLUMN receiver.withheld.since IS 'When it was first seen';

CREATE OR REPLACE FUNCTION receiver.metrics() RETURNS text
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    WITH sample AS (
        SELECT m.*, replace(replace(replace(s.name, E'\\', E'\\\\'), '"', E'\\"'), E'\n', E'\\n') AS subscription
        FROM receiver.status s
        JOIN receiver.subscription USING (name)
        LEFT JOIN (
            SELECT subscription, count(*) FILTER (WHERE state NOT IN ('ready', 'unpublished')), count(*) FILTER (WHERE state = 'unpublished'),
                   count(*) FILTER (WHERE proof = 'differs'), count(written_here_at), min(verified_at) FILTER (WHERE state <> 'unpublished')
            FROM receiver.tables GROUP BY subscription
        ) t (name, not_ready, unpublished, differing, written_here, oldest_verified_at) USING (name)
        LEFT JOIN receiver.way_back b ON b.subscription = s.name
        CROSS JOIN LATERAL (
            SELECT 'state', format(',state="%s"', state), (state = s.state)::integer::numeric
            FROM unnest('{stopped,connecting,copying,streaming,retrying,failed}'::text[]) state
            UNION ALL SELECT 'conflicts_total', format(',kind="%s"', kind), conflicts FROM receiver.conflict_activity() c WHERE c.id = subscription.id
            UNION ALL VALUES
                ('lag_seconds', '', extract(epoch FROM s.lag)),
                ('lag_bytes', '', s.lag_bytes),
                ('retained_wal_bytes', '', s.retained_wal_bytes),
                ('safe_wal_bytes', '', s.safe_wal_bytes),
                ('max_wal_bytes', '', s.max_wal_bytes),
                ('waiting', '', (s.waits_for IS NOT NULL)::integer),
                ('oldest_prepared_seconds', '', (SELECT coalesce(extract(epoch FROM now() - min(prepared_at)), 0) FROM receiver.prepared_transaction p
                                                 WHERE p.subscription = subscription.id)),
                ('queue_depth', '', s.queue_depth),
                ('decoders', '', s.decoders),
                ('copied_ratio', '', s.percent / 100),
                ('transactions_total', '', s.transactions),
                ('batches_total', '', s.batches),
                ('changes_total', ',operation="insert"', s.inserts),
                ('changes_total', ',operation="update"', s.updates),
                ('changes_total', ',operation="delete"', s.deletes),
                ('last_message_timestamp_seconds', '', extract(epoch FROM s.last_message_at)),
                ('last_error_timestamp_seconds', '', extract(epoch FROM s.last_error_at)),
                ('parked_transactions', '', (SELECT count(*) FROM receiver.parked_transaction p WHERE p.subscription = subscription.id)),
                ('withheld', '', (SELECT count(*) FROM receiver.withheld w WHERE w.subscription = s.name)),
                ('way_back_streaming', '', (b.state = 'streaming')::integer),
                ('way_back_lag_bytes', '', b.lag_bytes),
                ('changes_per_second', '', s.changes_per_second),
                ('eta_seconds', '', extract(epoch FROM s.eta)),
                ('tables_in_doubt', '', s.tables_in_doubt),
                ('tables_not_ready', '', coalesce(t.not_ready, 0)),
                ('tables_unpublished', '', coalesce(t.unpublished, 0)),
                ('tables_differing', '', coalesce(t.differing, 0)),
                ('tables_written_here', '', coalesce(t.written_here, 0)),
                ('oldest_verified_timestamp_seconds', '', extract(epoch FROM t.oldest_verified_at))
        ) m (metric, labels, value)
        WHERE m.value IS NOT NULL)
    SELECT string_agg(
        format(E'# HELP pg_receiver_%1$s %2$s\n# TYPE pg_receiver_%1$s %3$s\n', metric, help,
               CASE WHEN metric LIKE '%total' THEN 'counter' ELSE 'gauge' END)
        || coalesce((SELECT string_agg(format(E'pg_receiver_%s{subscription="%s"%s} %s\n', metric, subscription, labels, value), '')
                     FROM sample WHERE sample.metric = family.metric), ''), '')
    FROM (VALUES
        ('state', '1 for the state that the subscription is in.'),
        ('lag_seconds', 'Age of the oldest source commit not yet applied.'),
        ('lag_bytes', 'Log on the publisher not yet applied.'),
        ('retained_wal_bytes', 'Log that the slot keeps on the publisher.'),
        ('safe_wal_bytes', 'Log that the publisher can write before the slot may be lost.'),
        ('max_wal_bytes', 'max_slot_wal_keep_size on the publisher.'),
        ('waiting', '1 while it waits for a lock, a standby or a transaction on the publisher.'),
        ('oldest_prepared_seconds', 'Age of the oldest prepared source transaction that has no outcome yet.'),
        ('queue_depth', 'Changes received and not yet committed.'),
        ('decoders', 'Connections that decode a backlog by ranges.'),
        ('copied_ratio', 'The share of all tables that has been copied, by their size.'),
        ('transactions_total', 'Source transactions applied.'),
        ('batches_total', 'Local transactions committed.'),
        ('changes_total', 'Row changes applied.'),
        ('conflicts_total', 'Changes that disagreed with the rows here.'),
        ('last_message_timestamp_seconds', 'When the publisher was last heard.'),
        ('last_error_timestamp_seconds', 'When the latest error happened.'),
        ('parked_transactions', 'Source transactions set aside.'),
        ('withheld', 'Tables and columns that do not come until they are approved or masked.'),
        ('way_back_streaming', '1 while the old server of a switchover follows this one, and lacks nothing that needs a person.'),
        ('way_back_lag_bytes', 'Log here that the old server has yet to apply.'),
        ('changes_per_second', 'Row changes applied in a second, of late.'),
        ('eta_seconds', 'Time until it has caught up; absent while it does not gain.'),
        ('tables_in_doubt', 'Tables that have to be compared, or differ.'),
        ('tables_not_ready', 'Tables whose copy is not finished.'),
        ('tables_unpublished', 'Tables that have left the publications, and get no more changes.'),
        ('tables_differing', 'Tables that were found unequal, and have not been repaired.'),
        ('tables_written_here', 'Tables that have been written to here since they were last found equal.'),
        ('oldest_verified_timestamp_seconds', 'The earliest of the times at which tables were last found equal.')
    ) family (metric, help)
$$;
COMMENT ON COLUMN receiver.status.tables_in_doubt IS 'Tables that are doubted or differ; receiver.tables says why';
COMMENT ON COLUMN receiver.status.changes_per_second IS 'Row changes applied in a second, over about the last ten';
COMMENT ON COLUMN receiver.status.reading IS 'How the stream is read: walsender, or ranges while a long backlog is decoded side by side';
COMMENT ON COLUMN receiver.status.decoders IS 'The connections that decode those ranges';
COMMENT ON COLUMN receiver.status.percent IS 'How much of all tables has been copied and indexed, by their size; 100 once a clone has all its objects too';
COMMENT ON COLUMN receiver.tables.holds_snapshot IS 'Why its copy may hold one snapshot for longer than max_snapshot_age';
COMMENT ON VIEW receiver.copy_progress IS 'Internal: the work of the subscriptions that have a table to copy, for receiver.status';
COMMENT ON COLUMN receiver.copy_progress.subscription IS 'Its ID';
COMMENT ON COLUMN receiver.copy_progress.done IS 'In bytes of the publisher''s tables';
COMMENT ON COLUMN receiver.copy_progress.total IS 'Likewise';
COMMENT ON COLUMN receiver.status.eta IS 'Time until all tables are copied, or else until it has caught up; NULL while it does not gain on the publisher';
COMMENT ON VIEW receiver.tables IS 'One row a published table: how far its copy is, and whether that is known to be right';
COMMENT ON COLUMN receiver.tables.state IS 'waiting, copying, indexing, catching_up, ready, or unpublished once it has left the publications';
COMMENT ON COLUMN receiver.tables.proof IS 'copied, verified, doubted (has to be compared) or differs; NULL if it is unpublished';
COMMENT ON COLUMN receiver.tables.verified_at IS 'When it was last found equal to the publisher''s';
COMMENT ON COLUMN receiver.tables.doubt IS 'Why it has to be compared, or how it differs';
COMMENT ON COLUMN receiver.tables.written_here_at IS 'The first write to it on this server since it was last found equal';
COMMENT ON COLUMN receiver.tables.inserts IS 'Inserts that the stream has applied to it';
COMMENT ON COLUMN receiver.tables.updates IS 'Updates that the stream has applied to it';
COMMENT ON COLUMN receiver.tables.deletes IS 'Deletes that the stream has applied to it';
COMMENT ON COLUMN receiver.tables.last_change_at IS 'When the latest of those was applied';
COMMENT ON COLUMN receiver.conflicts.kind IS 'As PostgreSQL 18 names it, transaction_skipped or audit_mismatch';
COMMENT ON VIEW receiver.way_back IS 'One row a switchover whose old server follows this one';
COMMENT ON COLUMN receiver.way_back.subscription IS 'Its name';
COMMENT ON COLUMN receiver.way_back.state IS 'connecting, streaming, retrying, failed (switch_back would refuse), or stopped once its slot is gone';
COMMENT ON COLUMN receiver.way_back.lag_bytes IS 'Log here that the old server has yet to apply';
COMMENT ON COLUMN receiver.way_back.last_error IS 'What keeps the old server from being whole';

-- Nothing new keeps a right from default privileges, and each new function gets the grants of the one that it replaces.
DO $$
DECLARE
    statement text;
    relations regclass[] := '{receiver.copy_progress,receiver.row_stamp,receiver.shard_position,receiver.review,receiver.withheld,receiver.doubt,receiver.table_proof,receiver.table_count,receiver.column_place,receiver.pending_object,receiver.owned_object,receiver.move,receiver.doubt_id_seq,receiver.way_back}';
    functions regproc[] := '{receiver.stamp,receiver.approve,receiver.subscribe,receiver.alter,receiver.check,receiver.cutover,receiver.clone,receiver.switchover,receiver.switch_back,receiver.prepare_switchover,receiver.finish,receiver.commit_move,receiver.rate_activity,receiver.way_back_name}';
BEGIN
    FOR statement IN
        SELECT DISTINCT format('REVOKE ALL ON %s FROM %s CASCADE', name, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END)
        FROM (SELECT oid::regclass::text, relowner, relacl FROM pg_class WHERE oid = ANY (relations)
              UNION ALL SELECT 'FUNCTION ' || oid::regproc, proowner, coalesce(proacl, acldefault('f', proowner))
              FROM pg_proc WHERE oid = ANY (functions)) o (name, owner, acl), aclexplode(acl)
        WHERE grantee <> owner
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
    FROM pg_proc p WHERE (classoid, objoid) = (p.tableoid, p.oid) AND p.oid = ANY (functions);
END
$$;
DROP FUNCTION receiver.subscribe_before;
DROP FUNCTION receiver.alter_before;
DROP FUNCTION receiver.check_before;
DROP FUNCTION receiver.cutover_before;
DROP FUNCTION receiver.clone_before;
DROP FUNCTION receiver.switchover_before;
DROP FUNCTION receiver.switch_back_before;
GRANT EXECUTE ON FUNCTION receiver.rate_activity, receiver.way_back_name TO PUBLIC;
GRANT SELECT ON receiver.way_back, receiver.withheld TO pg_monitor;

SELECT receiver.announce();

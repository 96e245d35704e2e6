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
ALTER TABLE receiver.remote_object ADD is_ours boolean NOT NULL DEFAULT false;
CREATE INDEX remote_object_by_table ON receiver.remote_object ((definition->'table_oid'));
CREATE INDEX remote_object_by_name ON receiver.remote_object ((definition->'name'));

-- Only the log says what version 0.1.0 has created. What it no longer shows is taken for the user's.
UPDATE receiver.remote_object o SET is_ours = true
WHERE (subscription, CASE WHEN definition->>'kind' = 'domain_check' THEN definition->>'domain'
                          ELSE (SELECT format('%I.%I', name->>'schema', name->>'name')
                                FROM coalesce(nullif(definition->'table', 'null'), definition->'name') name) END)
   IN (SELECT subscription, substring(statement FROM '^CREATE (?:TABLE|TYPE|DOMAIN|SEQUENCE|OR REPLACE FUNCTION) ((?:"[^"]*"|[^" (])+)')
       FROM receiver.statement_log WHERE outcome = 'applied');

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

ALTER TABLE receiver.subscription ADD objects text NOT NULL DEFAULT 'needed', ADD two_phase boolean NOT NULL DEFAULT false;

ALTER TABLE receiver.progress ADD was_started boolean NOT NULL DEFAULT false;

ALTER TABLE receiver.own_slot ADD system_identifier text;
UPDATE receiver.own_slot SET system_identifier = (SELECT mod(system_identifier + 2::numeric ^ 64, 2::numeric ^ 64)::numeric(20) FROM pg_control_system());
ALTER TABLE receiver.own_slot DROP CONSTRAINT own_slot_pkey, ADD PRIMARY KEY (slot_name, system_identifier);

CREATE TABLE receiver.prepared_transaction (
    subscription integer,
    xid bigint,  -- on the publisher, as are the next four
    gid text NOT NULL,
    lsn pg_lsn NOT NULL,
    prepared_at timestamptz NOT NULL,
    origin text,
    tables bigint[] NOT NULL,
    table_versions text[] NOT NULL,  -- they change if a table is copied or repaired
    applied text,  -- whole or part: set by the local transaction that is prepared for it
    reason text,
    PRIMARY KEY (subscription, xid)
);
COMMENT ON TABLE receiver.prepared_transaction IS 'Internal: the rows of receiver.prepared';

CREATE TABLE receiver.prepared_change (subscription integer, xid bigint, position bigint, messages bytea NOT NULL, PRIMARY KEY (subscription, xid, position));
COMMENT ON TABLE receiver.prepared_change IS 'Internal: the changes of prepared transactions, until their outcome is applied';
SELECT pg_extension_config_dump('receiver.prepared_transaction', '');
SELECT pg_extension_config_dump('receiver.prepared_change', '');

CREATE TABLE receiver.objects_due (id bigserial PRIMARY KEY, subscription integer NOT NULL, is_everything boolean NOT NULL);
COMMENT ON TABLE receiver.objects_due IS 'Internal: reasons to compare the two schemas, and to bring what the stream does not';

CREATE TABLE receiver.brought (
    subscription integer,
    class oid,
    object oid,
    withheld text[] NOT NULL DEFAULT '{}',  -- statements that wait until the stream ends
    version text,  -- of the rows of an unlogged table or a materialized view, on both sides
    PRIMARY KEY (subscription, class, object)
);
COMMENT ON TABLE receiver.brought IS 'Internal: the local objects that stand for the publisher''s. Not dumped, as OIDs are not';

CREATE TABLE receiver.left_out (
    subscription integer,
    position bigint,
    kind text NOT NULL,
    object text NOT NULL,
    difference text NOT NULL,
    is_excused boolean NOT NULL,  -- it does not keep a switchover from going ahead
    PRIMARY KEY (subscription, position)
);
COMMENT ON TABLE receiver.left_out IS 'Internal: what the latest attempt could not bring, and why';

CREATE TABLE receiver.fence (subscription integer PRIMARY KEY, lsn pg_lsn NOT NULL, is_raised boolean NOT NULL, has_way_back boolean NOT NULL);
COMMENT ON TABLE receiver.fence IS 'Internal: the switchovers that have committed';

SELECT pg_extension_config_dump('receiver.objects_due', '');
SELECT pg_extension_config_dump('receiver.objects_due_id_seq', '');
SELECT pg_extension_config_dump('receiver.left_out', '');
SELECT pg_extension_config_dump('receiver.fence', '');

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
    two_phase boolean DEFAULT false
) RETURNS void
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.clone IS 'Makes this database a live copy of all of another, with a publication of its own';

CREATE FUNCTION receiver.verify_schema(name text) RETURNS TABLE (kind text, object text, difference text)
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.verify_schema IS 'Lists each object that is missing, extra or unlike, and each table that is not published';

CREATE FUNCTION receiver.sync_schema(name text, timeout interval DEFAULT '1 hour') RETURNS TABLE (kind text, object text, difference text)
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.sync_schema IS 'Brings the schema into line with the publisher''s; returns what still differs';

CREATE FUNCTION receiver.switchover(
    name text, timeout interval DEFAULT '1 min', way_back text DEFAULT NULL, allow_differences boolean DEFAULT false
) RETURNS pg_lsn
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.switchover IS 'Fences the publisher against writes, drains, brings what the stream cannot, and stops';

CREATE FUNCTION receiver.unfence(name text) RETURNS void
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.unfence IS 'Lets the publisher be written to again';

CREATE FUNCTION receiver.switch_back(name text, timeout interval DEFAULT '1 min') RETURNS void
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.switch_back IS 'Fences this database, drains the way back, and lets the old server be written to';

ALTER TABLE receiver.table_map ADD columns jsonb NOT NULL DEFAULT '{}', ADD constants jsonb NOT NULL DEFAULT '{}',
    ADD mode text NOT NULL DEFAULT 'mirror', ADD is_for_schema boolean NOT NULL DEFAULT false, ADD remote_oid bigint;

CREATE TABLE receiver.schema_map (
    subscription integer,
    remote_schema text,
    local_schema text NOT NULL,
    columns jsonb NOT NULL,
    constants jsonb NOT NULL,
    mode text NOT NULL,
    PRIMARY KEY (subscription, remote_schema)
);
COMMENT ON TABLE receiver.schema_map IS 'Internal: schemas whose tables are applied in another, or in another form';

CREATE TABLE receiver.former_column (local_schema text, local_name text, former text, present text NOT NULL, PRIMARY KEY (local_schema, local_name, former));
COMMENT ON TABLE receiver.former_column IS 'Internal: columns that some of a table''s tenants have yet to rename';
SELECT pg_extension_config_dump('receiver.schema_map', '');
SELECT pg_extension_config_dump('receiver.former_column', '');

CREATE VIEW receiver.mappings AS
SELECT s.name AS subscription, m.kind, m.remote, m.local,
       CASE WHEN (SELECT receiver.sees_rows())
            THEN m.columns || (SELECT coalesce(jsonb_object_agg(key, quote_literal(value->>'value') || '::' || (value->>'type')), '{}') FROM jsonb_each(m.constants))
       END AS columns,
       m.mode
FROM (SELECT subscription, 'table', format('%I.%I', remote_schema, remote_name), format('%I.%I', local_schema, local_name), columns, constants, mode
      FROM receiver.table_map
      UNION ALL SELECT subscription, 'schema', quote_ident(remote_schema), quote_ident(local_schema), columns, constants, mode FROM receiver.schema_map
     ) m (subscription, kind, remote, local, columns, constants, mode)
JOIN receiver.subscription s ON s.id = m.subscription
ORDER BY 1, 2, 3;
COMMENT ON VIEW receiver.mappings IS 'What map_table and map_schema have been given';
COMMENT ON COLUMN receiver.mappings.subscription IS 'The subscription';
COMMENT ON COLUMN receiver.mappings.kind IS 'table or schema';
COMMENT ON COLUMN receiver.mappings.remote IS 'Its name on the publisher';
COMMENT ON COLUMN receiver.mappings.local IS 'Its name here';
COMMENT ON COLUMN receiver.mappings.columns IS 'By local column, its expression; NULL for a role that may not see rows';
COMMENT ON COLUMN receiver.mappings.mode IS 'mirror, soft_delete or history';
GRANT SELECT ON receiver.mappings TO pg_monitor;

-- These gain an argument, and so are made anew. The end of this script hands their grants on.
ALTER FUNCTION receiver.subscribe RENAME TO subscribe_before;
ALTER FUNCTION receiver.alter RENAME TO alter_before;
ALTER FUNCTION receiver.check RENAME TO check_before;
ALTER FUNCTION receiver.map_table RENAME TO map_table_before;

CREATE FUNCTION receiver.map_table(name text, remote text, local text, columns jsonb DEFAULT NULL, mode text DEFAULT 'mirror') RETURNS void
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.map_table IS 'Applies a published table under another name, with computed columns, or keeping its old rows';

CREATE FUNCTION receiver.map_schema(name text, remote text, local text, columns jsonb DEFAULT NULL, mode text DEFAULT 'mirror') RETURNS void
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.map_schema IS 'As map_table, for every table of a schema, with their types and sequences';

CREATE FUNCTION receiver.mapping(of_subscription integer, schema_name text, table_name text) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN coalesce((
        SELECT jsonb_build_object('columns', coalesce(s.columns || t.columns, t.columns, s.columns), 'mode', coalesce(t.mode, s.mode),
            'is_for_schema', coalesce(t.is_for_schema, true) OR coalesce(s.columns <> '{}', false),
            'constants', CASE WHEN t.local_schema = s.local_schema THEN s.constants || t.constants ELSE coalesce(t.constants, s.constants) END)
        FROM (SELECT * FROM receiver.table_map WHERE (subscription, remote_schema, remote_name) = ($1, $2, $3)) t
        FULL JOIN (SELECT * FROM receiver.schema_map WHERE (subscription, remote_schema) = ($1, $2)) s ON true), '{}');
END
$$;
COMMENT ON FUNCTION receiver.mapping IS 'Internal: the mapping that holds for a published table';

CREATE FUNCTION receiver.subscribe(
    name text,
    conninfo text,
    publications text[] DEFAULT NULL,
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
    publications text[] DEFAULT NULL,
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

CREATE FUNCTION receiver.check(conninfo text, publications text[] DEFAULT NULL, objects text DEFAULT 'needed', two_phase boolean DEFAULT false)
RETURNS TABLE (severity text, object text, problem text, fix text)
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.check IS 'Lists what would go wrong with a subscription, and the fixes';

REVOKE ALL ON FUNCTION receiver.subscribe, receiver.alter, receiver.check, receiver.clone, receiver.verify_schema, receiver.sync_schema,
    receiver.switchover, receiver.unfence, receiver.switch_back, receiver.map_table, receiver.map_schema, receiver.mapping FROM PUBLIC;

CREATE FUNCTION receiver.conflict_activity() RETURNS TABLE (id integer, kind text, conflicts bigint)
LANGUAGE c ROWS 50 SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.conflict_activity IS 'Internal: what shared memory holds for receiver.metrics';
REVOKE ALL ON FUNCTION receiver.conflict_activity FROM PUBLIC;

CREATE FUNCTION receiver.waiting_activity()
RETURNS TABLE (id integer, is_current boolean, safe_bytes bigint, max_bytes bigint, waits_for text, blocking_pids integer[])
LANGUAGE c ROWS 5 SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.waiting_activity IS 'Internal: what running subscriptions wait for, and their slots, for receiver.status';
GRANT EXECUTE ON FUNCTION receiver.waiting_activity TO PUBLIC;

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
       w.blocking_pids
FROM receiver.subscription s
LEFT JOIN receiver.started
    ON started.subscription = s.id AND started.database = (SELECT oid FROM pg_database WHERE datname = current_database())
LEFT JOIN receiver.activity() a ON a.id = s.id
LEFT JOIN receiver.waiting_activity() w ON w.id = started.subscription
ORDER BY s.name;

CREATE VIEW receiver.prepared AS
SELECT s.name AS subscription, p.gid, p.prepared_at, p.lsn,
       CASE WHEN p.applied IS NOT NULL THEN 'committed' WHEN x.gid IS NULL THEN 'stored' WHEN x.gid LIKE '%part' THEN 'prepared_in_part' ELSE 'prepared' END AS state,
       x.gid AS local_gid, p.reason
FROM receiver.prepared_transaction p
JOIN receiver.subscription s ON s.id = p.subscription
JOIN pg_database d ON datname = current_database()
LEFT JOIN pg_prepared_xacts x ON replace(x.gid, '_part', '') = concat_ws('_', 'pg_receiver', d.oid, s.id, p.xid)
    AND x.database = datname AND x.owner = pg_get_userbyid(10)
ORDER BY 1, p.lsn;
GRANT SELECT ON receiver.prepared TO pg_monitor;

COMMENT ON COLUMN receiver.status.flushed_lsn IS 'On disk here and on the standbys that count, and acknowledged, up to this position';
COMMENT ON COLUMN receiver.status.lag_bytes IS 'publisher_lsn less applied_lsn; NULL if the publisher has not been seen of late';
COMMENT ON COLUMN receiver.status.last_error IS 'The latest error, or what the worker waits for';
COMMENT ON COLUMN receiver.status.retained_wal_bytes IS 'WAL that the slot keeps on the publisher; NULL if that has not been seen of late';
COMMENT ON COLUMN receiver.status.safe_wal_bytes IS 'WAL that the publisher can write before the slot may be lost; NULL with no limit';
COMMENT ON COLUMN receiver.status.max_wal_bytes IS 'max_slot_wal_keep_size on the publisher; NULL with no limit';
COMMENT ON COLUMN receiver.status.waits_for IS 'The lock, the standby or the transaction on the publisher that it waits for';
COMMENT ON COLUMN receiver.status.blocking_pids IS 'The local processes whose locks it waits for';

COMMENT ON VIEW receiver.prepared IS 'Source transactions that the publisher has prepared, and whose outcome has not been applied';
COMMENT ON COLUMN receiver.prepared.subscription IS 'The subscription';
COMMENT ON COLUMN receiver.prepared.gid IS 'Its name on the publisher';
COMMENT ON COLUMN receiver.prepared.prepared_at IS 'When it was prepared there';
COMMENT ON COLUMN receiver.prepared.lsn IS 'Its PREPARE on the publisher';
COMMENT ON COLUMN receiver.prepared.state IS 'prepared, prepared_in_part, stored (applied if it commits) or committed (by hand)';
COMMENT ON COLUMN receiver.prepared.local_gid IS 'Its name in pg_prepared_xacts here';
COMMENT ON COLUMN receiver.prepared.reason IS 'Why it is only stored';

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
       END AS waits_for
FROM receiver.table_state t
JOIN receiver.subscription s ON s.id = t.subscription
LEFT JOIN (SELECT table_id, sum(rows)::bigint AS rows, sum(rows / greatest(seconds, 0.001)) AS rate
           FROM receiver.copy_activity() GROUP BY table_id) live ON live.table_id = t.id
LEFT JOIN (SELECT table_id, sum(rows)::bigint AS rows FROM receiver.copy_part GROUP BY table_id) parts ON parts.table_id = t.id
CROSS JOIN LATERAL (SELECT coalesce(parts.rows, t.rows_copied) + coalesce(live.rows, 0) AS rows) done
WHERE t.state <> 'unpublished'
ORDER BY 1, 2;
COMMENT ON COLUMN receiver.tables.waits_for IS 'The transaction on the publisher that has to end before its copy can begin';

CREATE OR REPLACE FUNCTION receiver.metrics() RETURNS text
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    WITH sample AS (
        SELECT m.*, replace(replace(replace(s.name, E'\\', E'\\\\'), '"', E'\\"'), E'\n', E'\\n') AS subscription
        FROM receiver.status s
        JOIN receiver.subscription USING (name)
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
                ('transactions_total', '', s.transactions),
                ('batches_total', '', s.batches),
                ('changes_total', ',operation="insert"', s.inserts),
                ('changes_total', ',operation="update"', s.updates),
                ('changes_total', ',operation="delete"', s.deletes),
                ('last_message_timestamp_seconds', '', extract(epoch FROM s.last_message_at)),
                ('last_error_timestamp_seconds', '', extract(epoch FROM s.last_error_at)),
                ('parked_transactions', '', (SELECT count(*) FROM receiver.parked_transaction p WHERE p.subscription = subscription.id)),
                ('tables_not_ready', '', (SELECT count(*) FROM receiver.table_state t
                                          WHERE t.subscription = subscription.id AND t.state NOT IN ('ready', 'unpublished')))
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
        ('transactions_total', 'Source transactions applied.'),
        ('batches_total', 'Local transactions committed.'),
        ('changes_total', 'Row changes applied.'),
        ('conflicts_total', 'Changes that disagreed with the rows here.'),
        ('last_message_timestamp_seconds', 'When the publisher was last heard.'),
        ('last_error_timestamp_seconds', 'When the latest error happened.'),
        ('parked_transactions', 'Source transactions set aside.'),
        ('tables_not_ready', 'Tables whose copy is not finished.')
    ) family (metric, help)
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
                               proname NOT IN ('sees_rows', 'activity', 'copy_activity', 'conflict_activity', 'waiting_activity', 'subscribe', 'alter', 'check', 'clone',
                                               'verify_schema', 'sync_schema', 'switchover', 'unfence', 'switch_back', 'map_table', 'map_schema', 'mapping')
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

-- What this script grants counts as the extension's own, which a dump leaves out. So it is taken out of pg_init_privs.
DO $$
DECLARE
    statement text;
    names regproc[] := '{receiver.subscribe,receiver.alter,receiver.check,receiver.map_table}';
BEGIN
    FOR statement IN
        SELECT format('GRANT EXECUTE ON FUNCTION receiver.%I TO %s%s', replace(proname, '_before', ''),
                      CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END, CASE WHEN is_grantable THEN ' WITH GRANT OPTION' END)
        FROM pg_proc, aclexplode(proacl) WHERE pronamespace = 'receiver'::regnamespace AND proname LIKE '%\_before' AND grantee <> proowner
    LOOP
        EXECUTE statement;
    END LOOP;
    UPDATE pg_init_privs SET initprivs = ARRAY[makeaclitem(proowner, proowner, 'EXECUTE', false)]
    FROM pg_proc p WHERE (classoid, objoid) = (p.tableoid, p.oid) AND p.oid = ANY (names);
END
$$;
DROP FUNCTION receiver.subscribe_before, receiver.alter_before, receiver.check_before, receiver.map_table_before;

-- This starts the subscriptions again.
SELECT receiver.announce();

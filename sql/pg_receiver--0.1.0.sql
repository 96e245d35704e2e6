\echo Use "CREATE EXTENSION pg_receiver" to load this file. \quit

-- There are no foreign keys: workers run as replicas, where those do nothing. Rows of a subscription that is gone are
-- swept away after unsubscribe commits. Every table has a primary key, as it may fall under FOR ALL TABLES.

CREATE TABLE receiver.subscription (
    id serial PRIMARY KEY,
    name text NOT NULL UNIQUE,
    owner regrole NOT NULL,
    conninfo text NOT NULL,
    publications text[] NOT NULL,
    slot_name text NOT NULL,
    create_slot boolean NOT NULL,
    create_tables boolean NOT NULL,
    copy_data boolean NOT NULL,
    start_lsn pg_lsn,
    format text NOT NULL,
    plugin text NOT NULL,
    plugin_options jsonb NOT NULL,
    follow_ddl boolean NOT NULL,
    on_conflict text NOT NULL,
    on_error text NOT NULL,
    origin text NOT NULL,
    apply_workers integer NOT NULL,
    copy_workers integer NOT NULL,
    apply_delay interval NOT NULL,
    failover boolean NOT NULL,
    declared boolean NOT NULL,  -- by postgresql.conf
    created_at timestamptz NOT NULL,
    skip_lsn pg_lsn,
    capturing boolean NOT NULL,  -- the publisher has the triggers of capture_ddl
    capture_secret text  -- kept until the stream has passed their removal
);
COMMENT ON TABLE receiver.subscription IS 'Internal: each subscription and its options. Holds passwords';

CREATE TABLE receiver.started (subscription integer PRIMARY KEY, database oid NOT NULL);
COMMENT ON TABLE receiver.started IS
    'Internal: what should run. Not dumped, and tied to one database, so that a restored or cloned copy is stopped';

CREATE TABLE receiver.progress (
    subscription integer PRIMARY KEY,
    stage text NOT NULL,  -- creating_slot, copying, streaming
    system_identifier text NOT NULL,
    timeline bigint NOT NULL,
    resting_lsn pg_lsn  -- the position, while stopped: unlike a replication origin, it is in a dump
);
COMMENT ON TABLE receiver.progress IS 'Internal: how far the start of each subscription has come, and on which server';

CREATE TABLE receiver.own_slot (slot_name text PRIMARY KEY);
COMMENT ON TABLE receiver.own_slot IS 'Internal: slots by which changes written here have left, and may come back';

CREATE TABLE receiver.table_map (
    subscription integer,
    remote_schema text,
    remote_name text,
    local_schema text NOT NULL,
    local_name text NOT NULL,
    PRIMARY KEY (subscription, remote_schema, remote_name)
);
COMMENT ON TABLE receiver.table_map IS 'Internal: tables that are applied under another name';

CREATE TABLE receiver.table_state (
    id serial PRIMARY KEY,
    subscription integer NOT NULL,
    remote_schema text NOT NULL,
    remote_name text NOT NULL,
    remote_oid bigint NOT NULL,  -- 0 if unknown
    local_schema text NOT NULL,
    local_name text NOT NULL,
    state text NOT NULL,  -- waiting, copying, indexing, copied, catching_up, ready, unpublished
    replace_rows boolean NOT NULL DEFAULT false,  -- the copy replaces what this source wrote before
    from_lsn pg_lsn NOT NULL DEFAULT '0/0',  -- earlier commits are in the copy
    mixed_until pg_lsn NOT NULL DEFAULT '0/0',  -- commits before this are in some parts of the copy
    stale_at pg_lsn NOT NULL DEFAULT '0/0',  -- a copy from before this has to be made again
    source_key text[],  -- the columns by which row_source knows its rows, if it joined another source's table
    storage text NOT NULL DEFAULT '',  -- the publisher's file nodes, which a rewrite changes
    membership jsonb NOT NULL DEFAULT '{}',  -- how it is published
    rows_copied bigint NOT NULL DEFAULT 0,
    rows_expected bigint,
    UNIQUE (subscription, remote_schema, remote_name)
);
-- Neither starts with a column that many rows share, or a plan made while the table is empty might search by that alone.
CREATE INDEX ON receiver.table_state (local_name);
CREATE INDEX ON receiver.table_state (remote_oid);
COMMENT ON TABLE receiver.table_state IS 'Internal: each published table, and how far its copy is';

CREATE TABLE receiver.resync_request (subscription integer, table_id integer, PRIMARY KEY (subscription, table_id));
COMMENT ON TABLE receiver.resync_request IS 'Internal: calls of resync that the worker has not yet seen; 0 is all';

CREATE TABLE receiver.copy_part (
    id bigserial PRIMARY KEY,
    table_id integer NOT NULL,
    source jsonb NOT NULL,  -- the published table when the copy was planned
    condition text,
    copied_at pg_lsn,
    rows bigint NOT NULL DEFAULT 0
);
CREATE INDEX ON receiver.copy_part (table_id);
COMMENT ON TABLE receiver.copy_part IS 'Internal: the ranges in which a table is being copied';

CREATE TABLE receiver.stash (table_id integer, id bigserial, messages bytea NOT NULL, PRIMARY KEY (table_id, id));
COMMENT ON TABLE receiver.stash IS 'Internal: changes to a table that arrived while it was being copied';

CREATE TABLE receiver.row_source (table_id integer, key bytea, copies bigint NOT NULL, PRIMARY KEY (table_id, key));
COMMENT ON TABLE receiver.row_source IS 'Internal: which rows of a shared table came from which later source';

CREATE TABLE receiver.shape (
    id bigserial PRIMARY KEY,
    subscription integer NOT NULL,
    table_id integer NOT NULL,
    lsn pg_lsn NOT NULL,
    table_name text NOT NULL,
    columns jsonb NOT NULL  -- empty once the table is gone
);
CREATE INDEX ON receiver.shape (table_id, id);
COMMENT ON TABLE receiver.shape IS 'Internal: the columns of each published table, from an LSN on';

CREATE TABLE receiver.remote_object (
    subscription integer,
    key text,
    lsn pg_lsn NOT NULL,
    definition jsonb NOT NULL,
    pending_for bigint,  -- not created yet: waits for the rows of this remote table, of all (0) or none (-1)
    PRIMARY KEY (subscription, key)
);
CREATE INDEX ON receiver.remote_object (subscription, pending_for) WHERE pending_for IS NOT NULL;
COMMENT ON TABLE receiver.remote_object IS 'Internal: the last known definition of each object on the publisher';

CREATE TABLE receiver.parked_transaction (
    id bigserial PRIMARY KEY,
    subscription integer NOT NULL,
    at timestamptz NOT NULL DEFAULT clock_timestamp(),
    lsn pg_lsn NOT NULL,
    source_time bigint NOT NULL,  -- of its commit, in microseconds since 2000
    route text NOT NULL,  -- the nodes that it came by, as in the name of an origin
    error text NOT NULL,
    public_error text NOT NULL,
    parked_by xid8 NOT NULL DEFAULT pg_current_xact_id()
);
COMMENT ON TABLE receiver.parked_transaction IS 'Internal: source transactions that were set aside';

CREATE TABLE receiver.parked_change (
    parked bigint,
    position bigint,
    tables integer[] NOT NULL,
    change jsonb NOT NULL,
    found jsonb,  -- the row that it is about, as it was here then
    PRIMARY KEY (parked, position)
);
COMMENT ON TABLE receiver.parked_change IS 'Internal: the changes of parked transactions';

CREATE TABLE receiver.parked_retry (subscription integer, xid xid8, PRIMARY KEY (subscription, xid));
COMMENT ON TABLE receiver.parked_retry IS 'Internal: the local transactions of retries, while any transaction is parked';

CREATE TABLE receiver.parked_key (
    table_id integer,
    scheme bytea,  -- which columns make the key
    key bytea,
    parked bigint,
    PRIMARY KEY (table_id, scheme, key, parked)
);
CREATE INDEX ON receiver.parked_key (parked);
COMMENT ON TABLE receiver.parked_key IS 'Internal: digests of the keys that parked transactions change';

CREATE TABLE receiver.session_log (
    subscription integer,
    id bigserial,
    started_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    ended_at timestamptz,
    start_lsn pg_lsn,
    end_lsn pg_lsn,
    end_reason text,
    detail text,
    public_detail text,
    PRIMARY KEY (subscription, id)
);
COMMENT ON TABLE receiver.session_log IS 'Internal: the rows of receiver.sessions';

CREATE TABLE receiver.conflict_log (
    subscription integer,
    id bigserial,
    at timestamptz NOT NULL DEFAULT clock_timestamp(),
    lsn pg_lsn,
    table_name text,
    kind text NOT NULL,
    resolution text NOT NULL,
    local_row jsonb,
    remote_row jsonb,
    PRIMARY KEY (subscription, id)
);
COMMENT ON TABLE receiver.conflict_log IS 'Internal: the rows of receiver.conflicts';

CREATE TABLE receiver.statement_log (
    subscription integer,
    id bigserial,
    at timestamptz NOT NULL DEFAULT clock_timestamp(),
    lsn pg_lsn NOT NULL,
    statement text NOT NULL,
    outcome text NOT NULL,
    PRIMARY KEY (subscription, id)
);
COMMENT ON TABLE receiver.statement_log IS 'Internal: the rows of receiver.ddl_log';

DO $$
DECLARE
    relation regclass;
BEGIN
    FOR relation IN
        SELECT oid FROM pg_class
        WHERE relnamespace = 'receiver'::regnamespace AND relkind IN ('r', 'S') AND relname NOT IN ('started', 'own_slot', 'parked_retry')
    LOOP
        PERFORM pg_extension_config_dump(relation, '');
    END LOOP;
END
$$;

-- Left by an earlier installation in this database, they would pass for the positions of new subscriptions.
SELECT pg_replication_origin_drop(roname)
FROM pg_replication_origin, pg_database
WHERE datname = current_database() AND starts_with(roname, format('pg_receiver_%s_', pg_database.oid));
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
    failover boolean DEFAULT false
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
    failover boolean DEFAULT NULL
) RETURNS void
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.alter IS 'Changes the conninfo, the publications or an option; NULL leaves one as it is';

CREATE FUNCTION receiver.start(name text DEFAULT NULL) RETURNS void
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.start IS 'Starts a subscription, or all in this database';

CREATE FUNCTION receiver.stop(name text DEFAULT NULL) RETURNS void
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.stop IS 'Stops a subscription, or all in this database';

CREATE FUNCTION receiver.unsubscribe(name text, drop_slot boolean DEFAULT true) RETURNS void
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.unsubscribe IS 'Removes a subscription and its slot, and leaves the data';

CREATE FUNCTION receiver.wait(name text, lsn pg_lsn DEFAULT NULL, timeout interval DEFAULT '1 hour')
RETURNS boolean
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.wait IS 'Waits until copies are done and lsn, or all that the publisher has now, is applied';

CREATE FUNCTION receiver.check(conninfo text, publications text[] DEFAULT NULL)
RETURNS TABLE (severity text, object text, problem text, fix text)
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.check IS 'Lists what would go wrong with a subscription, and the fixes';

CREATE FUNCTION receiver.refresh(name text) RETURNS void
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.refresh IS 'Picks up changes to the publications now';

CREATE FUNCTION receiver.resync(name text, tbl text DEFAULT NULL) RETURNS void
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.resync IS 'Copies one table again, replacing its rows; NULL is all, from a new slot';

CREATE FUNCTION receiver.map_table(name text, remote text, local text) RETURNS void
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.map_table IS 'Applies a published table under another name';

CREATE FUNCTION receiver.skip(name text, lsn pg_lsn) RETURNS void
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.skip IS 'Drops the one source transaction that commits at lsn';

CREATE FUNCTION receiver.retry_parked(name text, id bigint DEFAULT NULL) RETURNS bigint
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.retry_parked IS 'Applies parked transactions, oldest first; returns how many went through';

CREATE FUNCTION receiver.discard_parked(name text, id bigint DEFAULT NULL) RETURNS bigint
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.discard_parked IS 'Drops parked transactions; returns how many';

CREATE FUNCTION receiver.capture_ddl(name text) RETURNS void
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.capture_ddl IS 'Installs on the publisher the event triggers that report schema changes';

CREATE FUNCTION receiver.release_ddl(name text) RETURNS void
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.release_ddl IS 'Removes from the publisher all that capture_ddl installed';

CREATE FUNCTION receiver.schema_at(name text, lsn pg_lsn)
RETURNS TABLE (table_name text, column_name text, data_type text, ordinal integer, is_key boolean)
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.schema_at IS 'The published tables as they were at lsn';

CREATE FUNCTION receiver.sync_sequences(name text) RETURNS bigint
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.sync_sequences IS 'Brings sequences up to the publisher''s; returns how many moved';

CREATE FUNCTION receiver.verify(name text, tbl text DEFAULT NULL)
RETURNS TABLE (table_name text, missing bigint, extra bigint, different bigint)
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.verify IS 'Compares both sides while writes go on';

CREATE FUNCTION receiver.repair(name text, tbl text DEFAULT NULL) RETURNS bigint
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.repair IS 'Rewrites the rows that differ; returns how many';

CREATE FUNCTION receiver.cutover(name text, timeout interval DEFAULT '1 min') RETURNS pg_lsn
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.cutover IS 'Once writes have ended on the publisher: drains, sets sequences and stops';

CREATE FUNCTION receiver.take_over(subscription text) RETURNS void
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.take_over IS 'Goes on where a disabled built-in subscription stopped, on its slot, with no copy';

CREATE FUNCTION receiver.announce() RETURNS void
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.announce IS 'Internal: has the launcher look at this database once the transaction commits';

REVOKE ALL ON ALL FUNCTIONS IN SCHEMA receiver FROM PUBLIC;
GRANT EXECUTE ON FUNCTION receiver.schema_at TO pg_monitor;
GRANT USAGE ON SCHEMA receiver TO PUBLIC;

SELECT receiver.announce();
CREATE FUNCTION receiver.sees_rows() RETURNS boolean
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT bool_or(has_function_privilege(oid, 'EXECUTE'))
    FROM pg_proc
    WHERE pronamespace = 'receiver'::regnamespace AND proname IN ('subscribe', 'alter', 'retry_parked')
$$;
COMMENT ON FUNCTION receiver.sees_rows IS 'Internal: whether the caller may change subscriptions, and so see rows';

-- Anyone may call these two, as a view's functions run with the reader's rights. They check those themselves.
CREATE FUNCTION receiver.activity() RETURNS TABLE (
    id integer, state text, pid integer, publisher_lsn pg_lsn, received_lsn pg_lsn, applied_lsn pg_lsn,
    flushed_lsn pg_lsn, lag interval, queue_depth bigint, transactions bigint, batches bigint, inserts bigint,
    updates bigint, deletes bigint, last_message_at timestamptz, last_error text, last_error_at timestamptz,
    last_error_lsn pg_lsn, retained_bytes bigint)
LANGUAGE c ROWS 5 SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.activity IS 'Internal: what shared memory holds for receiver.status';

CREATE FUNCTION receiver.copy_activity() RETURNS TABLE (table_id integer, rows bigint, seconds float8)
LANGUAGE c ROWS 5 SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.copy_activity IS 'Internal: what shared memory holds for receiver.tables';

CREATE VIEW receiver.status AS
SELECT s.name,
       CASE WHEN started.subscription IS NULL THEN 'stopped' ELSE coalesce(a.state, 'connecting') END AS state,
       a.pid, a.publisher_lsn, a.received_lsn, a.applied_lsn, a.flushed_lsn,
       (a.publisher_lsn - a.applied_lsn)::bigint AS lag_bytes,
       CASE WHEN started.subscription IS NOT NULL THEN a.lag END AS lag,
       coalesce(a.queue_depth, 0) AS queue_depth,
       coalesce(a.transactions, 0) AS transactions,
       coalesce(a.batches, 0) AS batches,
       coalesce(a.inserts, 0) AS inserts,
       coalesce(a.updates, 0) AS updates,
       coalesce(a.deletes, 0) AS deletes,
       a.last_message_at, a.last_error, a.last_error_at, a.last_error_lsn
FROM receiver.subscription s
LEFT JOIN receiver.started
    ON started.subscription = s.id AND started.database = (SELECT oid FROM pg_database WHERE datname = current_database())
LEFT JOIN receiver.activity() a ON a.id = s.id
ORDER BY s.name;

CREATE VIEW receiver.tables AS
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
            ELSE ceil(greatest(t.rows_expected - done.rows, 0) / nullif(live.rate, 0)) * interval '1 second' END AS eta
FROM receiver.table_state t
JOIN receiver.subscription s ON s.id = t.subscription
LEFT JOIN (SELECT table_id, sum(rows)::bigint AS rows, sum(rows / greatest(seconds, 0.001)) AS rate
           FROM receiver.copy_activity() GROUP BY table_id) live ON live.table_id = t.id
LEFT JOIN (SELECT table_id, sum(rows)::bigint AS rows FROM receiver.copy_part GROUP BY table_id) parts ON parts.table_id = t.id
CROSS JOIN LATERAL (SELECT coalesce(parts.rows, t.rows_copied) + coalesce(live.rows, 0) AS rows) done
WHERE t.state <> 'unpublished'
ORDER BY 1, 2;

CREATE VIEW receiver.sessions AS
SELECT s.name AS subscription, l.started_at, l.ended_at, l.start_lsn, l.end_lsn, l.end_reason,
       CASE WHEN (SELECT receiver.sees_rows()) THEN l.detail ELSE l.public_detail END AS detail
FROM receiver.session_log l
JOIN receiver.subscription s ON s.id = l.subscription
ORDER BY l.id;

CREATE VIEW receiver.conflicts AS
SELECT s.name AS subscription, l.at, l.lsn, l.table_name, l.kind, l.resolution,
       CASE WHEN (SELECT receiver.sees_rows()) THEN l.local_row END AS local_row,
       CASE WHEN (SELECT receiver.sees_rows()) THEN l.remote_row END AS remote_row
FROM receiver.conflict_log l
JOIN receiver.subscription s ON s.id = l.subscription
ORDER BY l.id;

CREATE VIEW receiver.parked AS
SELECT p.id, s.name AS subscription, p.at, p.lsn,
       CASE WHEN (SELECT receiver.sees_rows()) THEN p.error ELSE p.public_error END AS error,
       CASE WHEN (SELECT receiver.sees_rows())
            THEN (SELECT jsonb_agg(change ORDER BY position) FROM receiver.parked_change WHERE parked = p.id) END AS changes
FROM receiver.parked_transaction p
JOIN receiver.subscription s ON s.id = p.subscription
ORDER BY p.id;

CREATE VIEW receiver.ddl_log AS
SELECT s.name AS subscription, l.lsn, l.at, l.statement, l.outcome
FROM receiver.statement_log l
JOIN receiver.subscription s ON s.id = l.subscription
ORDER BY l.id;

GRANT SELECT ON receiver.status, receiver.tables, receiver.sessions, receiver.conflicts, receiver.parked, receiver.ddl_log
TO pg_monitor;
CREATE FUNCTION receiver.metrics() RETURNS text
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    WITH sample AS (
        SELECT m.*, replace(replace(replace(s.name, E'\\', E'\\\\'), '"', E'\\"'), E'\n', E'\\n') AS subscription
        FROM receiver.status s
        JOIN receiver.subscription USING (name)
        LEFT JOIN receiver.activity() a USING (id)
        CROSS JOIN LATERAL (
            SELECT 'state', format(',state="%s"', state), (state = s.state)::integer::numeric
            FROM unnest('{stopped,connecting,copying,streaming,retrying,failed}'::text[]) state
            UNION ALL VALUES
                ('lag_seconds', '', extract(epoch FROM s.lag)),
                ('lag_bytes', '', s.lag_bytes),
                ('retained_wal_bytes', '', a.retained_bytes),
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
        ('retained_wal_bytes', 'Log that the slot kept on the publisher when last seen.'),
        ('queue_depth', 'Changes received and not yet committed.'),
        ('transactions_total', 'Source transactions applied.'),
        ('batches_total', 'Local transactions committed.'),
        ('changes_total', 'Row changes applied.'),
        ('last_message_timestamp_seconds', 'When the publisher was last heard.'),
        ('last_error_timestamp_seconds', 'When the latest error happened.'),
        ('parked_transactions', 'Source transactions set aside.'),
        ('tables_not_ready', 'Tables whose copy is not finished.')
    ) family (metric, help)
$$;
COMMENT ON FUNCTION receiver.metrics IS 'The subscriptions of this database, in the Prometheus exposition format';
REVOKE ALL ON FUNCTION receiver.metrics FROM PUBLIC;
GRANT EXECUTE ON FUNCTION receiver.metrics TO pg_monitor;
COMMENT ON VIEW receiver.status IS 'One row a subscription: what it is doing, how far it is, and why if it is not moving';
COMMENT ON COLUMN receiver.status.name IS 'The subscription';
COMMENT ON COLUMN receiver.status.state IS 'stopped, connecting, copying, streaming, retrying (passes by itself) or failed (needs a person)';
COMMENT ON COLUMN receiver.status.pid IS 'The worker''s process';
COMMENT ON COLUMN receiver.status.publisher_lsn IS 'The latest position heard of on the publisher';
COMMENT ON COLUMN receiver.status.received_lsn IS 'Received up to here';
COMMENT ON COLUMN receiver.status.applied_lsn IS 'Committed here up to this position';
COMMENT ON COLUMN receiver.status.flushed_lsn IS 'On disk here, and acknowledged, up to this position';
COMMENT ON COLUMN receiver.status.lag_bytes IS 'publisher_lsn less applied_lsn';
COMMENT ON COLUMN receiver.status.lag IS 'Age of the oldest source commit not yet applied; zero when caught up';
COMMENT ON COLUMN receiver.status.queue_depth IS 'Changes received and not yet committed';
COMMENT ON COLUMN receiver.status.transactions IS 'Source transactions applied since this server started';
COMMENT ON COLUMN receiver.status.batches IS 'Local transactions that they were applied in';
COMMENT ON COLUMN receiver.status.inserts IS 'Inserts applied since this server started';
COMMENT ON COLUMN receiver.status.updates IS 'Updates applied since this server started';
COMMENT ON COLUMN receiver.status.deletes IS 'Deletes applied since this server started';
COMMENT ON COLUMN receiver.status.last_message_at IS 'When the publisher was last heard';
COMMENT ON COLUMN receiver.status.last_error IS 'The latest error, or the lock that the worker waits for';
COMMENT ON COLUMN receiver.status.last_error_at IS 'When that error happened';
COMMENT ON COLUMN receiver.status.last_error_lsn IS 'The commit of the source transaction at fault, as receiver.skip takes it';

COMMENT ON VIEW receiver.tables IS 'One row a published table: how far its copy is';
COMMENT ON COLUMN receiver.tables.subscription IS 'The subscription';
COMMENT ON COLUMN receiver.tables.remote_table IS 'The table on the publisher';
COMMENT ON COLUMN receiver.tables.local_table IS 'The table here';
COMMENT ON COLUMN receiver.tables.state IS 'waiting, copying, indexing, catching_up or ready';
COMMENT ON COLUMN receiver.tables.rows_copied IS 'Rows of its latest copy so far';
COMMENT ON COLUMN receiver.tables.percent IS 'Of the publisher''s estimate of its rows';
COMMENT ON COLUMN receiver.tables.eta IS 'Time left for its rows, at the current rate';

COMMENT ON VIEW receiver.sessions IS 'One row a connection to the publisher; the latest 1,000 of each subscription';
COMMENT ON COLUMN receiver.sessions.subscription IS 'The subscription';
COMMENT ON COLUMN receiver.sessions.started_at IS 'When the attempt began';
COMMENT ON COLUMN receiver.sessions.ended_at IS 'When it ended';
COMMENT ON COLUMN receiver.sessions.start_lsn IS 'The position at its start';
COMMENT ON COLUMN receiver.sessions.end_lsn IS 'The position at its end';
COMMENT ON COLUMN receiver.sessions.end_reason IS 'Why it ended, in a word or two';
COMMENT ON COLUMN receiver.sessions.detail IS 'The error that ended it';

COMMENT ON VIEW receiver.conflicts IS 'Changes that disagreed with the rows here; the latest 10,000 of each subscription';
COMMENT ON COLUMN receiver.conflicts.subscription IS 'The subscription';
COMMENT ON COLUMN receiver.conflicts.at IS 'When it was found';
COMMENT ON COLUMN receiver.conflicts.lsn IS 'The commit of the source transaction';
COMMENT ON COLUMN receiver.conflicts.table_name IS 'The table here';
COMMENT ON COLUMN receiver.conflicts.kind IS 'As PostgreSQL 18 names it, or transaction_skipped';
COMMENT ON COLUMN receiver.conflicts.resolution IS 'remote_wins, local_wins, skip or stop';
COMMENT ON COLUMN receiver.conflicts.local_row IS 'The row here';
COMMENT ON COLUMN receiver.conflicts.remote_row IS 'The row that the publisher sent';

COMMENT ON VIEW receiver.parked IS 'Source transactions set aside by on_error => ''park''; never trimmed';
COMMENT ON COLUMN receiver.parked.id IS 'As retry_parked and discard_parked take it';
COMMENT ON COLUMN receiver.parked.subscription IS 'The subscription';
COMMENT ON COLUMN receiver.parked.at IS 'When it was parked';
COMMENT ON COLUMN receiver.parked.lsn IS 'Its commit on the publisher';
COMMENT ON COLUMN receiver.parked.error IS 'Why it could not be applied';
COMMENT ON COLUMN receiver.parked.changes IS 'Its changes, in order';

COMMENT ON VIEW receiver.ddl_log IS 'Schema statements run here, or left out; the latest 10,000 of each subscription';
COMMENT ON COLUMN receiver.ddl_log.subscription IS 'The subscription';
COMMENT ON COLUMN receiver.ddl_log.lsn IS 'Its place in the stream';
COMMENT ON COLUMN receiver.ddl_log.at IS 'When it was run';
COMMENT ON COLUMN receiver.ddl_log.statement IS 'The statement';
COMMENT ON COLUMN receiver.ddl_log.outcome IS 'applied, or why it was not';

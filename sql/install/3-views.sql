CREATE FUNCTION receiver.sees_rows() RETURNS boolean
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT bool_or(has_function_privilege(oid, 'EXECUTE'))
    FROM pg_proc
    WHERE pronamespace = 'receiver'::regnamespace AND proname IN ('subscribe', 'alter', 'retry_parked')
$$;
COMMENT ON FUNCTION receiver.sees_rows IS 'Internal: whether the caller may change subscriptions, and so see rows';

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

CREATE FUNCTION receiver.conflict_activity() RETURNS TABLE (id integer, kind text, conflicts bigint)
LANGUAGE c ROWS 50 SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.conflict_activity IS 'Internal: what shared memory holds for receiver.metrics';

CREATE FUNCTION receiver.waiting_activity()
RETURNS TABLE (id integer, is_current boolean, safe_bytes bigint, max_bytes bigint, waits_for text, blocking_pids integer[])
LANGUAGE c ROWS 5 SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.waiting_activity IS 'Internal: what running subscriptions wait for, and their slots, for receiver.status';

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

CREATE VIEW receiver.status AS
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

CREATE VIEW receiver.ddl_log AS
SELECT s.name AS subscription, l.lsn, l.at, l.statement, l.outcome
FROM receiver.statement_log l
JOIN receiver.subscription s ON s.id = l.subscription
ORDER BY l.id;

CREATE VIEW receiver.mappings AS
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

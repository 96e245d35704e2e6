CREATE FUNCTION receiver.metrics() RETURNS text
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
COMMENT ON FUNCTION receiver.metrics IS 'The subscriptions of this database, in the Prometheus exposition format';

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
COMMENT ON FUNCTION receiver.wait IS 'Waits until copies are done, doubts are settled, and lsn, or all that the publisher has now, is applied';

CREATE FUNCTION receiver.check(
    conninfo text, publications anycompatible DEFAULT NULL::text[], objects text DEFAULT 'needed', two_phase boolean DEFAULT false,
    exclude text[] DEFAULT '{}'
)
RETURNS TABLE (severity text, object text, problem text, fix text)
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.check IS 'Lists what would go wrong with a subscription, and the fixes';

CREATE FUNCTION receiver.refresh(name text) RETURNS void
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.refresh IS 'Picks up changes to the publications now';

CREATE FUNCTION receiver.resync(name text, tbl text DEFAULT NULL) RETURNS void
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.resync IS 'Copies one table again, replacing its rows; NULL is all, from a new slot';

CREATE FUNCTION receiver.map_table(name text, remote text, local text, columns jsonb DEFAULT NULL, mode text DEFAULT NULL) RETURNS void
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.map_table IS 'Applies a published table under another name, with computed columns, or keeping its old rows';

CREATE FUNCTION receiver.map_schema(name text, remote text, local text, columns jsonb DEFAULT NULL, mode text DEFAULT NULL) RETURNS void
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.map_schema IS 'As map_table, for every table of a schema, with their types and sequences';

CREATE FUNCTION receiver.mapping(of_subscription integer, schema_name text, table_name text) RETURNS jsonb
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
COMMENT ON FUNCTION receiver.mapping IS 'Internal: the mapping that holds for a published table';

CREATE FUNCTION receiver.approve(name text, tbl text DEFAULT NULL, col text DEFAULT NULL) RETURNS void
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.approve IS 'Lets a withheld column or table come, old rows included; NULL is all';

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

CREATE FUNCTION receiver.verify_schema(name text) RETURNS TABLE (kind text, object text, difference text)
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.verify_schema IS 'Lists each object that is missing, extra or unlike, and each table that is not published';

CREATE FUNCTION receiver.sync_schema(name text, timeout interval DEFAULT '1 hour') RETURNS TABLE (kind text, object text, difference text)
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.sync_schema IS 'Brings the schema into line with the publisher''s; returns what still differs';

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

CREATE FUNCTION receiver.unfence(name text) RETURNS void
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.unfence IS 'Lets the publisher be written to again';

CREATE FUNCTION receiver.switch_back(name text, timeout interval DEFAULT '1 min', accept text[] DEFAULT NULL) RETURNS void
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.switch_back IS 'Fences this database, drains the way back, and lets the old server be written to';

CREATE FUNCTION receiver.finish(name text, drop_slot boolean DEFAULT true) RETURNS void
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.finish IS 'Ends a move for good: removes the way back and the subscription, and leaves the fence';

CREATE FUNCTION receiver.commit_move(move jsonb, fenced_until pg_lsn) RETURNS void
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.commit_move IS 'Internal: stores the state of a move, for a call whose own transaction may yet fail';

CREATE FUNCTION receiver.take_over(subscription text) RETURNS void
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.take_over IS 'Goes on where a disabled built-in subscription stopped, on its slot, with no copy';

CREATE FUNCTION receiver.stamp() RETURNS trigger
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_stamp';
COMMENT ON FUNCTION receiver.stamp IS 'Internal: notes when a row is written here, under latest_wins';

CREATE FUNCTION receiver.announce() RETURNS void
LANGUAGE c SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pg_receiver_call';
COMMENT ON FUNCTION receiver.announce IS 'Internal: has the launcher look at this database once the transaction commits';

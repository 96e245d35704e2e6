\echo Use "CREATE EXTENSION pg_receiver" to load this file. \quit

-- The schema's owner could put objects of its own in the place of ours, which run as a superuser.
DO $$
BEGIN
    IF NOT (SELECT rolsuper FROM pg_namespace JOIN pg_roles r ON r.oid = nspowner WHERE nspname = 'receiver') THEN
        RAISE 'schema receiver belongs to a role that is not a superuser'
            USING ERRCODE = 'insufficient_privilege', HINT = 'Drop it, or check what it holds and give it to a superuser.';
    END IF;
END
$$;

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
    capture_secret text,  -- kept until the stream has passed their removal
    objects text NOT NULL DEFAULT 'needed',
    two_phase boolean NOT NULL DEFAULT false,
    own_publication text,  -- the one that clone makes on the publisher, and unsubscribe drops
    audit interval NOT NULL DEFAULT '1 day',
    is_handed_over boolean NOT NULL DEFAULT false,  -- the application writes here now
    has_mask boolean NOT NULL DEFAULT false,
    unreviewed text NOT NULL DEFAULT 'withhold',
    decoders integer NOT NULL DEFAULT 2,
    exclude text[] NOT NULL DEFAULT '{}',
    copy_rate text NOT NULL DEFAULT '0',
    max_snapshot_age interval NOT NULL DEFAULT '10 min'
);
COMMENT ON TABLE receiver.subscription IS 'Internal: each subscription and its options. Holds encrypted passwords';

CREATE TABLE receiver.started (subscription integer PRIMARY KEY, database oid NOT NULL);
COMMENT ON TABLE receiver.started IS
    'Internal: what should run. Not dumped, and tied to one database, so that a restored or cloned copy is stopped';

CREATE TABLE receiver.progress (
    subscription integer PRIMARY KEY,
    stage text NOT NULL,  -- creating_slot, copying, streaming
    system_identifier text NOT NULL,
    timeline bigint NOT NULL,
    resting_lsn pg_lsn,  -- the position, while no session is open: unlike a replication origin, it outlasts a dump and pg_upgrade
    was_started boolean NOT NULL DEFAULT false,  -- when that was stored
    publications text[],  -- those that the stream was last asked for
    changeover_lsn pg_lsn,  -- the publisher's position when alter named others
    early_slot jsonb,  -- until the stream begins on a slot that subscribe has made: this database, and the published tables then
    database_version text,  -- of the publisher's catalogs, when the two schemas last fell due to be compared
    fenced_until pg_lsn  -- before this, the publisher has since a switchover only had rows that came from here
);
COMMENT ON TABLE receiver.progress IS 'Internal: how far the start of each subscription has come, and on which server';

CREATE TABLE receiver.own_slot (slot_name text, system_identifier text, PRIMARY KEY (slot_name, system_identifier));
COMMENT ON TABLE receiver.own_slot IS 'Internal: slots by which changes written here have left, and may come back';

CREATE TABLE receiver.table_map (
    subscription integer,
    remote_schema text,
    remote_name text,
    local_schema text NOT NULL,
    local_name text NOT NULL,
    columns jsonb NOT NULL DEFAULT '{}',
    constants jsonb NOT NULL DEFAULT '{}',
    mode text,  -- NULL: that of its schema
    is_for_schema boolean NOT NULL DEFAULT false,  -- it is its schema's mapping, kept across a rename
    remote_oid bigint,  -- for a mapping that does more than rename
    PRIMARY KEY (subscription, remote_schema, remote_name)
);
COMMENT ON TABLE receiver.table_map IS 'Internal: tables that are applied under another name';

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
    is_resync boolean NOT NULL DEFAULT false,  -- a person has asked for the copy that replaces its rows
    generation bigint NOT NULL DEFAULT 0,  -- moves whenever work that is under way on it becomes void
    local_oid bigint,  -- the local table that has its rows
    local_node text,  -- a digest of the database in which that OID holds
    local_storage text,  -- the file nodes here
    bytes_expected bigint,
    UNIQUE (subscription, remote_schema, remote_name)
);
-- None starts with a column that many rows share, or a plan made while the table is empty might search by that alone.
CREATE INDEX ON receiver.table_state (local_name, local_schema);
CREATE INDEX ON receiver.table_state (remote_oid, subscription);
CREATE INDEX ON receiver.table_state (local_oid, subscription);
CREATE INDEX table_state_unready ON receiver.table_state (id) WHERE state NOT IN ('ready', 'unpublished');
COMMENT ON TABLE receiver.table_state IS 'Internal: each published table, and how far its copy is';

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

CREATE TABLE receiver.column_place (table_id integer PRIMARY KEY, places jsonb NOT NULL);
COMMENT ON TABLE receiver.column_place IS 'Internal: published columns whose local ones another source or partition has renamed';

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
    PRIMARY KEY (subscription, key)
);
CREATE INDEX remote_object_by_table ON receiver.remote_object ((definition->'table_oid'), subscription);
CREATE INDEX remote_object_by_name ON receiver.remote_object ((definition->'name'), subscription);
CREATE INDEX remote_object_set_aside ON receiver.remote_object (subscription) WHERE definition #>> '{name,name}' ~ '_replaced_';
COMMENT ON TABLE receiver.remote_object IS 'Internal: the last known definition of each object on the publisher';

CREATE TABLE receiver.pending_object (
    subscription integer,
    task text,  -- create; restore a constraint that was lifted for a copy; replace one that the publisher has dropped
    key text,
    awaits text NOT NULL,  -- nothing, rows, all_tables, successor
    remote_table bigint NOT NULL,  -- whose rows, or whose next index or constraint, it awaits
    definition jsonb,  -- unless remote_object has it
    PRIMARY KEY (subscription, task, key)
);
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
    version text,  -- of rows that come by comparison, on both sides
    PRIMARY KEY (object, class, subscription, key)
);
CREATE INDEX ON receiver.owned_object (key) WHERE key <> '';
COMMENT ON TABLE receiver.owned_object IS 'Internal: the local objects that stand for the publisher''s. All others are the subscriber''s own';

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

CREATE TABLE receiver.objects_due (id bigserial PRIMARY KEY, subscription integer NOT NULL, is_everything boolean NOT NULL);
COMMENT ON TABLE receiver.objects_due IS 'Internal: reasons to compare the two schemas, and to bring what the stream does not';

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

DO $$
DECLARE
    relation regclass;
BEGIN
    FOR relation IN
        SELECT oid FROM pg_class
        WHERE relnamespace = 'receiver'::regnamespace AND relkind IN ('r', 'S') AND relname NOT IN ('started', 'own_slot', 'parked_retry', 'row_stamp')
    LOOP
        PERFORM pg_extension_config_dump(relation, '');
    END LOOP;
END
$$;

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

-- Left by an earlier installation in this database, they would pass for the positions of new subscriptions.
SELECT pg_replication_origin_drop(roname)
FROM pg_replication_origin, pg_database
WHERE datname = current_database() AND starts_with(roname, format('pg_receiver_%s_', pg_database.oid));

-- The subscriptions that a write to the relation $1 concerns, as src/catalog/watch.rs reads them. $2 and $3 name this database,
-- as table_state and owned_object do. In a dump that is being restored nothing is watched, since both name another.
-- $5 is the subscription that this transaction is handing over.
WITH RECURSIVE below (oid) AS (
    SELECT $1::oid
    UNION ALL SELECT inhrelid FROM below JOIN pg_inherits ON inhparent = below.oid WHERE (SELECT relispartition FROM pg_class WHERE oid = inhrelid)
), above (oid) AS (
    SELECT $1::oid
    UNION ALL SELECT inhparent FROM above JOIN pg_inherits ON inhrelid = above.oid WHERE (SELECT relispartition FROM pg_class WHERE oid = above.oid)
), family AS MATERIALIZED (
    SELECT c.oid, c.tableoid AS class, relkind, relname::text COLLATE "default" AS name,
           (SELECT nspname::text COLLATE "default" FROM pg_namespace WHERE oid = relnamespace) AS schema
    FROM pg_class c WHERE oid = ANY (ARRAY(TABLE below UNION TABLE above))
), watched (subscription, table_id, relation, is_table, is_cron_log, is_fed) AS (
    -- A table may be written under another name, or while it is out of the publications, and then come back.
    SELECT subscription, id, f.oid, true, (schema, name) = ('cron', 'job_run_details'), state <> 'unpublished'
    FROM family f, LATERAL (
        SELECT subscription, id, state FROM receiver.table_state WHERE local_oid = f.oid::bigint AND local_node = $2
        UNION SELECT subscription, id, state FROM receiver.table_state WHERE (local_name, local_schema) = (name, schema)
            AND subscription IN (SELECT subscription FROM receiver.started WHERE database = $4::oid)) t
    UNION ALL
    SELECT DISTINCT subscription, NULL::integer, f.oid, relkind = 'r', (schema, name) = ('cron', 'job_run_details'), true
    FROM family f JOIN receiver.owned_object o ON (object, o.class) = (f.oid, f.class)
    WHERE node = $3 AND (version IS NOT NULL OR relkind = 'S')
)
SELECT s.name, (own_publication IS NOT NULL OR s.id = $5::integer) AND is_fed, origin = 'none' OR on_conflict IN ('local_wins', 'latest_wins'), s.id, table_id, relation, is_table
FROM watched JOIN receiver.subscription s ON s.id = subscription
-- The launcher of pg_cron tidies its log as it starts, and would exit at an error.
WHERE (NOT is_handed_over OR s.id = $5::integer OR s.id IN (SELECT subscription FROM receiver.move WHERE state IN ('returning', 'reopening')))
  AND NOT (is_cron_log AND own_publication IS NOT NULL)

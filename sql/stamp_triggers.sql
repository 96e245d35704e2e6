-- The statements that leave the triggers of src/catalog/stamps.rs on just the tables that latest_wins writes to.
WITH wanted AS (
    SELECT DISTINCT c.oid FROM receiver.subscription s JOIN receiver.table_state t ON t.subscription = s.id
    JOIN pg_class c ON c.oid = to_regclass(format('%I.%I', local_schema, local_name))
    WHERE on_conflict = 'latest_wins' AND state IN ('catching_up', 'ready') AND relkind IN ('r', 'p')
      AND EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND (indisprimary OR indisreplident AND relkind = 'r' AND NOT relispartition))
), present AS (
    -- A restored trigger has the OID that its table had in another database.
    SELECT tgrelid, tgname, tgrelid IN (TABLE wanted) AND tgargs = tgrelid::text::bytea || '\x00'::bytea AS is_right
    FROM pg_trigger WHERE tgfoid = 'receiver.stamp'::regproc AND tgparentid = 0
), missing AS (
    SELECT oid, name, event FROM wanted, (VALUES
        ('_pg_receiver_stamp', 'AFTER INSERT OR UPDATE OR DELETE ON %s FOR EACH ROW'),
        ('_pg_receiver_stamp_large', 'BEFORE UPDATE ON %s FOR EACH ROW'),
        ('_pg_receiver_stamp_truncate', 'AFTER TRUNCATE ON %s')) kind (name, event)
    -- A partition may have it from its parent.
    WHERE NOT EXISTS (SELECT FROM pg_trigger WHERE (tgrelid, tgname) = (wanted.oid, name) AND tgparentid <> 0)
)
SELECT statement FROM (
    SELECT 1, format('DROP TRIGGER %I ON %s', tgname, tgrelid::regclass) FROM present WHERE NOT is_right
    UNION SELECT 2, format('DELETE FROM receiver.row_stamp WHERE relation = %s', tgrelid) FROM present WHERE NOT is_right
    UNION SELECT place, statement FROM missing, LATERAL (VALUES
        (3, format('CREATE TRIGGER %I %s EXECUTE FUNCTION receiver.stamp(%s)', name, format(event, oid::regclass), oid)),
        (4, format('ALTER TRIGGER %I ON %s DEPENDS ON EXTENSION pg_receiver', name, oid::regclass)),
        (4, CASE WHEN event ^@ 'AFTER' THEN format('ALTER TABLE %s ENABLE ALWAYS TRIGGER %I', oid::regclass, name) END),
        (5, format($$INSERT INTO receiver.row_stamp VALUES (%s, '\x00', clock_timestamp())$$, oid))) step (place, statement)
    WHERE statement IS NOT NULL AND (oid, name) NOT IN (SELECT tgrelid, tgname::text FROM present WHERE is_right)
) all_steps (place, statement)
ORDER BY place, statement

-- Follows published.sql. What receiver.check finds on the publisher: severity, object, problem and fix.
, tab AS (
    SELECT c.*, description #> '{membership,numbers}' AS sent, c.oid::regclass::text AS name FROM announced JOIN pg_class c USING (oid)
), identity AS NOT MATERIALIZED (
    SELECT c.oid, attname, attgenerated FROM pg_class c JOIN pg_attribute ON attrelid = c.oid AND attnum > 0 AND NOT attisdropped
    WHERE relreplident = 'f' OR EXISTS (
        SELECT FROM pg_index WHERE indrelid = c.oid AND attnum = ANY ((indkey::int2[])[0:indnkeyatts - 1])
          AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END)
), leaf AS (
    SELECT c.*, c.oid::regclass::text AS name FROM pg_class c
    WHERE relkind = 'r' AND oid IN (SELECT oid FROM published UNION SELECT t.relid FROM published, pg_partition_tree(oid) t)
), me AS (
    SELECT *, quote_ident(rolname) AS name FROM pg_roles WHERE rolname = current_user
), sends_keys AS (
    SELECT oid FROM pg_publication WHERE (pubupdate OR pubdelete) AND pubname = ANY ($1::text[])
)
SELECT 'error', 'wal_level', format('wal_level is %s on the publisher', current_setting('wal_level')),
       'ALTER SYSTEM SET wal_level = logical;  -- on the publisher, then restart it'
WHERE current_setting('wal_level') <> 'logical'
UNION ALL
SELECT 'error', setting, format('%s of %s are in use on the publisher, and a subscription that copies needs 2', used, current_setting(setting)),
       format('ALTER SYSTEM SET %s = %s;  -- on the publisher, then restart it', setting, used + 10)
FROM (VALUES ('max_replication_slots', (SELECT count(*) FROM pg_replication_slots)),
             ('max_wal_senders', (SELECT count(*) FROM pg_stat_replication))) s (setting, used)
WHERE current_setting(setting)::integer - used < 2
UNION ALL
SELECT 'warning', 'max_slot_wal_keep_size', 'a subscription that is stopped or failed can fill the publisher''s disk with WAL',
'/* a slot that falls further behind is then lost, and its subscriber has to copy again */ ALTER SYSTEM SET max_slot_wal_keep_size = ''50GB''; SELECT pg_reload_conf();  -- on the publisher, to suit its disk'
WHERE current_setting('max_slot_wal_keep_size') = '-1'
UNION ALL
SELECT 'warning', name, format('the slot is lost if it is unused for %s, as during a first copy or while the subscription is stopped', current_setting(name)),
       'ALTER SYSTEM SET idle_replication_slot_timeout = 0; SELECT pg_reload_conf();  -- on the publisher, or well above the time of the copy'
FROM pg_settings WHERE name = 'idle_replication_slot_timeout' AND setting <> '0'
UNION ALL
SELECT 'warning', name, 'the publisher is a standby, whose slots are lost when its primary vacuums the catalog ' || occasion, fix
FROM (VALUES ('hot_standby_feedback', current_setting('hot_standby_feedback') = 'off', 'at any time',
              'ALTER SYSTEM SET hot_standby_feedback = on; SELECT pg_reload_conf();  -- on the publisher'),
             ('primary_slot_name', current_setting('primary_slot_name') = '', 'while the two are not connected',
              '-- make a physical slot on the primary, and name it in primary_slot_name on the publisher')) s (name, is_lacking, occasion, fix)
WHERE is_lacking AND pg_is_in_recovery()
UNION ALL
SELECT 'warning', tab.name, format('generated column %I is published, so it is created as a plain one, which nothing computes once the subscription has ended', attname),
       '-- after the cutover, add it again as a generated column; or do not publish it, and it is computed here'
FROM tab JOIN pg_attribute ON attrelid = tab.oid WHERE attgenerated <> '' AND sent ? attname
UNION ALL
SELECT 'error', name, 'the role may not replicate', format('ALTER ROLE %s REPLICATION;', name) FROM me WHERE NOT (rolsuper OR rolreplication)
UNION ALL
SELECT 'error', name, 'the publication does not exist', format('CREATE PUBLICATION %I FOR ALL TABLES;', name)
FROM unnest(CASE cardinality($1::text[]) WHEN 0 THEN '{shop}' ELSE $1::text[] END) name WHERE name NOT IN (SELECT pubname::text FROM pg_publication)
UNION ALL
SELECT 'error', tab.name, 'the role may not read the table, so it cannot be copied',
       format('GRANT USAGE ON SCHEMA %1$s TO %3$s; GRANT SELECT ON %2$s TO %3$s;', relnamespace::regnamespace, tab.name, me.name)
FROM tab, me
WHERE NOT has_schema_privilege(relnamespace, 'USAGE') OR EXISTS (
    SELECT FROM pg_attribute WHERE attrelid = tab.oid AND sent ? attname AND NOT has_column_privilege(tab.oid, attnum, 'SELECT'))
UNION ALL
SELECT 'error', tab.name, 'row security would hide rows from the copy', format('ALTER ROLE %s BYPASSRLS;', me.name)
FROM tab, me WHERE row_security_active(tab.oid)
UNION ALL
SELECT 'error', tab.name, format('planning a query of it calls code that a superuser must not run, and %s', obstacle),
       '-- give the conninfo a role that is no superuser, and has REPLICATION, BYPASSRLS and SELECT'
FROM jsonb_each_text((@definers@)) definer JOIN tab ON tab.oid = definer.key::oid JOIN pg_roles r ON r.oid = definer.value::oid,
     LATERAL (SELECT CASE WHEN pg_is_in_recovery() THEN 'a standby cannot run it as another role'
                          WHEN relrowsecurity AND relforcerowsecurity AND NOT rolbypassrls THEN format('row security applies to %I', rolname)
                          WHEN NOT (has_schema_privilege(r.oid, relnamespace, 'USAGE') AND has_table_privilege(r.oid, tab.oid, 'SELECT'))
                          THEN format('%I may not read it', rolname) END) o (obstacle)
WHERE obstacle IS NOT NULL
UNION ALL
SELECT 'error', name, 'the table has no primary key or other replica identity, so UPDATE and DELETE fail on it while it is published',
       CASE WHEN current_setting('server_version_num')::integer >= 180000 AND EXISTS (SELECT FROM pg_attribute WHERE attrelid = leaf.oid AND attgenerated <> '')
            THEN format('-- give %s a primary key of plain columns', name)
            ELSE format('ALTER TABLE %s REPLICA IDENTITY FULL;  -- or, better, add a primary key', name) END
FROM leaf
WHERE EXISTS (TABLE sends_keys) AND relreplident <> 'f' AND NOT EXISTS (
    SELECT FROM pg_index WHERE indrelid = leaf.oid AND indimmediate AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END)
UNION ALL
SELECT 'error', tab.name, problem || ', so UPDATE and DELETE fail on the table', fix
FROM pg_publication_rel r JOIN tab ON tab.oid = prrelid JOIN pg_publication p ON p.oid = prpubid AND p.oid IN (TABLE sends_keys)
LEFT JOIN pg_index ON indrelid = tab.oid AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END
CROSS JOIN LATERAL to_jsonb((indkey::int2[])[0:indnkeyatts - 1]) key
CROSS JOIN LATERAL (
    SELECT 'the row filter uses a column outside the replica identity', format('ALTER TABLE %s REPLICA IDENTITY FULL;', tab.name)
    WHERE relreplident <> 'f' AND EXISTS (SELECT FROM regexp_matches(to_jsonb(r)->>'prqual', ':varattno (\d+)', 'g') used WHERE NOT key @> used[1]::jsonb)
    UNION ALL
    SELECT 'the column list leaves out part of the replica identity',
           format('-- add the replica identity''s columns to the column list of %s in publication %I, and keep its other columns and its filter', tab.name, pubname)
    WHERE to_jsonb(r)->'prattrs' <> 'null' AND (relreplident = 'f' OR NOT to_jsonb(r)->'prattrs' @> key)
) finding (problem, fix)
UNION ALL
SELECT 'error', tab.name, format('generated column %I is part of the replica identity but is not sent, so updates and deletes fail', min(attname::text)),
       CASE WHEN version < 18 THEN format('ALTER TABLE %s REPLICA IDENTITY FULL;', tab.name)
            WHEN bool_or(attgenerated = 'v') THEN format('-- give %s a replica identity of stored columns, without %I', tab.name, min(attname::text) FILTER (WHERE attgenerated = 'v'))
            WHEN 1 IN (TABLE sends_keys) THEN format('-- give %s a primary key of plain columns, and make that its replica identity', tab.name)
            ELSE (SELECT string_agg(format('ALTER PUBLICATION %I SET (publish_generated_columns = stored);', pubname), ' ')
                  FROM pg_publication WHERE oid IN (TABLE sends_keys)) END
FROM tab JOIN identity USING (oid), (SELECT current_setting('server_version_num')::integer / 10000) server (version)
WHERE EXISTS (TABLE sends_keys) AND attgenerated <> '' AND NOT sent ? attname AND (relreplident <> 'f' OR version >= 18)
GROUP BY tab.name, version
UNION ALL
SELECT DISTINCT CASE tab.relreplident WHEN 'f' THEN 'warning' ELSE 'error' END, leaf.name,
       format('the partition''s replica identity lacks a column of that of %s, through which it is published', tab.name)
       || CASE tab.relreplident WHEN 'f' THEN ', so a key that two partitions have stops the stream' ELSE '' END,
       format('ALTER TABLE %s REPLICA IDENTITY FULL;', leaf.name)
FROM tab JOIN identity wanted USING (oid), pg_partition_tree(tab.oid) t JOIN leaf ON leaf.oid = t.relid
WHERE EXISTS (TABLE sends_keys) AND tab.relkind = 'p' AND EXISTS (SELECT FROM identity WHERE oid = leaf.oid)
  AND NOT EXISTS (SELECT FROM identity WHERE oid = leaf.oid AND attname = wanted.attname)
UNION ALL
SELECT 'warning', pubname, 'the publication leaves out some kinds of change, so the copy will drift',
format('/* its subscribers then lose what is deleted on the publisher */ ALTER PUBLICATION %I SET (publish =  ''insert, update, delete, truncate'');', pubname)
FROM pg_publication WHERE pubname = ANY ($1::text[]) AND NOT (pubinsert AND pubupdate AND pubdelete AND pubtruncate)

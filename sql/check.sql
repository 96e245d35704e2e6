-- What receiver.check finds on this server, given the published tables ($1), the answer to publisher/facts.sql ($2), whether
-- all objects are to come ($3), the tables whose partitions' bounds may mean something else here ($4), and two_phase ($5).
WITH tab AS (
    SELECT name, to_regclass(name) AS oid, t->'columns' AS columns, (SELECT $2::jsonb->'required_columns')->(t->>'oid') AS required
    FROM jsonb_array_elements($1::jsonb) t, format('%I.%I', t #>> '{name,schema}', t #>> '{name,name}') name
), col AS (
    SELECT tab.name AS tab, required, c.name, c.type, c.type_oid, c.typmod, a.*
    FROM tab
    CROSS JOIN jsonb_to_recordset(columns) c (name text, type text, type_oid oid, typmod integer)
    LEFT JOIN pg_attribute a ON attrelid = tab.oid AND attname = c.name AND NOT attisdropped
    WHERE tab.oid IS NOT NULL
), filled AS (
    SELECT * FROM tab WHERE EXISTS (SELECT FROM unnest(ARRAY(SELECT relid FROM pg_partition_tree(oid)) || oid) part WHERE pg_relation_size(part) > 0)
)
SELECT CASE WHEN $3::boolean AND EXISTS (SELECT FROM pg_stat_activity WHERE backend_type = 'pg_receiver worker') THEN 'warning' ELSE 'error' END,
       'max_worker_processes', 'no background worker slot is free here',
       format('ALTER SYSTEM SET max_worker_processes = %s;  -- here, then restart', used + 8)
FROM (SELECT count(*) FROM pg_stat_activity WHERE backend_type NOT IN ('client backend', 'walsender', 'autovacuum launcher', 'autovacuum worker',
      'background writer', 'checkpointer', 'walwriter', 'archiver', 'io worker', 'walsummarizer', 'parallel worker')) s (used)
WHERE used >= current_setting('max_worker_processes')::integer
UNION ALL
SELECT 'error', name, 'no replication origin slot is free here', format('ALTER SYSTEM SET %s = %s;  -- here, then restart', name, setting::integer + 10)
FROM (SELECT name, setting FROM pg_settings WHERE name IN ('max_active_replication_origins', 'max_replication_slots') ORDER BY name LIMIT 1) s
WHERE CASE setting WHEN '0' THEN true ELSE (SELECT count(*) FROM pg_replication_origin_status) >= setting::integer END
UNION ALL
SELECT CASE WHEN $5::boolean AND here = 0 THEN 'error' ELSE 'warning' END, 'max_prepared_transactions',
       format('it is %s on the publisher and %s here, so two_phase cannot prepare here all that is prepared there', there, here),
       format('ALTER SYSTEM SET max_prepared_transactions = %s;  -- here, then restart', greatest(there, 10))
FROM (SELECT ($2::jsonb->'max_prepared_transactions')::integer, current_setting('max_prepared_transactions')::integer) s (there, here)
WHERE here < there OR $5::boolean AND here = 0
UNION ALL
SELECT 'error', 'max_locks_per_transaction', format('pg_dump and the switchover lock all %s tables at once, and there is room for %s locks %s', tables, each * holders, place),
       format('ALTER SYSTEM SET max_locks_per_transaction = %s;  -- %s, then restart', (2 * tables / holders / 64 + 1) * 64, place)
FROM CAST($2::jsonb->'tables' AS integer) tables, (VALUES
    ('on the publisher', ($2::jsonb->'locks_each')::integer, ($2::jsonb->'lock_holders')::integer),
    ('here', current_setting('max_locks_per_transaction')::integer,
     current_setting('max_connections')::integer + current_setting('max_prepared_transactions')::integer)) s (place, each, holders)
WHERE $3::boolean AND tables > each * holders
UNION ALL
SELECT 'error', 'two_phase', 'it needs a publisher of version 15 or later', '-- leave two_phase out: a prepared transaction then comes at its commit'
WHERE $5::boolean AND ($2::jsonb->'version')::integer < 150000
UNION ALL
SELECT 'warning', name, 'the extension is not available here, so tables that use it cannot be created',
       format('CREATE EXTENSION %I;  -- here, once its package is installed', name)
FROM jsonb_object_keys($2::jsonb->'extensions') name WHERE name NOT IN (SELECT e.name::text FROM pg_available_extensions e)
UNION ALL
SELECT 'warning', key, format('the extension has version %s on the publisher, and %s version %s here', value,
                              CASE WHEN installed_version IS NULL THEN 'will have' ELSE 'has' END, coalesce(installed_version, default_version)),
       '-- read its notes on what has changed, or update it on the publisher first'
FROM jsonb_each_text($2::jsonb->'extensions') JOIN pg_available_extensions e ON e.name = key
WHERE key <> 'pg_receiver' AND coalesce(installed_version <> value, NOT EXISTS (SELECT FROM pg_available_extension_versions v WHERE v.name = key AND version = value))
UNION ALL
SELECT 'warning', key, 'the extension stays behind, unless a published table needs it through a function or a type',
       format('CREATE EXTENSION %I;  -- here, if the application uses it', key)
FROM jsonb_each($2::jsonb->'extension_users') u (key, users) JOIN pg_available_extensions e ON e.name = key
WHERE NOT $3::boolean AND installed_version IS NULL AND NOT EXISTS (SELECT FROM jsonb_array_elements($1::jsonb) t WHERE users @> (t->'oid'))
UNION ALL
SELECT 'warning', 'encoding', format('the database has %s on the publisher and %s here, so a text that this one cannot hold stops the subscription', there, here),
       '-- here, create the database like the publisher''s, with TEMPLATE template0'
FROM (SELECT $2::jsonb->>'encoding', current_setting('server_encoding')) s (there, here) WHERE there <> here
UNION ALL
SELECT 'warning', name, 'its replica identity has a generated column, with which version 18 lets no publication send updates and deletes, so the publications that have it are not brought',
       format('-- give %s a primary key of plain columns, and make that its replica identity', name)
FROM jsonb_array_elements_text($2::jsonb->'generated_identities') name
WHERE $3::boolean AND ($2::jsonb->'version')::integer < 180000 AND current_setting('server_version_num')::integer >= 180000
UNION ALL
SELECT 'warning', name, 'its text has the word system_user, which from version 16 is a keyword, and no longer names a column or a variable',
       '-- write it as "system_user" there, in double quotes'
FROM jsonb_array_elements_text($2::jsonb->'system_user_functions') name
WHERE ($2::jsonb->'version')::integer < 160000 AND current_setting('server_version_num')::integer >= 160000
UNION ALL
SELECT 'warning', c.name, CASE WHEN oid IS NULL THEN 'the collation is missing here, so tables that use it cannot be created'
                               ELSE format('the collation has version %s on the publisher and %s here, so text may sort in another order', version, pg_collation_actual_version(oid)) END,
       CASE WHEN oid IS NULL THEN 'SELECT pg_import_system_collations(''pg_catalog'');  -- here, once its locale is installed' ELSE '-- indexes are built here, and so are right' END
FROM jsonb_to_recordset($2::jsonb->'collations') c (name text, version text), to_regcollation('pg_catalog.' || quote_ident(c.name)) oid
WHERE oid IS NULL OR pg_collation_actual_version(oid) <> version
UNION ALL
SELECT 'warning', name, 'the tablespace is missing here, so its tables go to the default one', format('-- here: CREATE TABLESPACE %I LOCATION ...', name)
FROM jsonb_array_elements_text($2::jsonb->'tablespaces') name WHERE $3::boolean AND name NOT IN (SELECT spcname::text FROM pg_tablespace)
UNION ALL
SELECT 'error', tab, format('the table here has no column %I', name), format('ALTER TABLE %s ADD COLUMN %I %s;', tab, name, type)
FROM col WHERE attname IS NULL
UNION ALL
SELECT 'error', tab, format('column %I is generated here, but the publisher sends its values', name),
       format('ALTER TABLE %s ALTER COLUMN %I DROP EXPRESSION;', tab, name)
FROM col WHERE attgenerated <> ''
UNION ALL
SELECT 'warning', tab, format('column %I is %s on the publisher and %s here, so a value that does not fit stops the subscription', name, type, format_type(atttypid, atttypmod)),
-- A cast to a type with a length would cut values short, where the assignment refuses them.
       format('/* may round the values that are here */ ALTER TABLE %1$s ALTER COLUMN %2$I TYPE %3$s USING %2$I::text::%4$s;', tab, name, type,
              CASE WHEN type_oid < 10000 THEN format_type(type_oid, -1) ELSE type END)
FROM col
WHERE format_type(atttypid, atttypmod) <> type AND atttypid <> 'text'::regtype AND NOT (atttypid = type_oid AND atttypmod = -1)
  AND (type, format_type(atttypid, atttypmod)) NOT IN (('smallint', 'integer'), ('smallint', 'bigint'), ('integer', 'bigint'))
UNION ALL
SELECT 'warning', tab, format('column %I takes NULL on the publisher, but not here', name), format('ALTER TABLE %s ALTER COLUMN %I DROP NOT NULL;', tab, name)
FROM col WHERE attnotnull AND NOT coalesce(required ? name, false)
UNION ALL
SELECT 'error', name, 'what has this name here is not a table', format('ALTER TABLE %s RENAME TO %I;  -- or use receiver.map_table', name, relname || '_old')
FROM tab JOIN pg_class USING (oid) WHERE relkind NOT IN ('r', 'p') AND pg_relation_is_updatable(oid, true) & 28 <> 28
UNION ALL
SELECT 'error', name, format('column %I is only here, and takes no NULL', attname), format('ALTER TABLE %s ALTER COLUMN %I DROP NOT NULL;', name, attname)
FROM tab JOIN pg_attribute ON attrelid = tab.oid
WHERE attnum > 0 AND attnotnull AND NOT atthasdef AND attidentity = '' AND NOT columns @> jsonb_build_array(jsonb_build_object('name', attname))
UNION ALL
SELECT 'warning', name, 'the table here may have rows already, and is then not copied into',
       '-- if they are the publisher''s, subscribe with copy_data => false; to give them up, call receiver.resync after subscribing'
FROM filled
WHERE NOT EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = filled.oid AND deptype = 'e')
  AND NOT EXISTS (SELECT FROM receiver.table_state t JOIN receiver.subscription s ON s.id = t.subscription
                  WHERE format('%I.%I', local_schema, local_name) = filled.name)
UNION ALL
SELECT 'warning', t->>'name', format('%s, so a row may belong in another partition here', t->>'cause'), t->>'fix'
FROM jsonb_array_elements($4::jsonb) t, pg_database d
WHERE datname = current_database() AND t->>'collation' IS DISTINCT FROM concat_ws(' ', coalesce(to_jsonb(d)->>'datlocprovider', 'c'),
      coalesce(to_jsonb(d)->>'datlocale', to_jsonb(d)->>'daticulocale', replace(lower(datcollate), '-', '')))

-- Follows published.sql. What a subscription to these publications leaves behind: severity, object, problem and fix.
, me AS (
    SELECT oid, quote_ident(rolname) AS name FROM pg_roles WHERE rolname = current_user
), relation AS (
    SELECT c.*, c.oid::regclass::text AS name, c.oid IN (SELECT oid FROM reached) AS is_published
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE c.oid >= 16384 AND nspname !~ '^(pg_.*|receiver|receiver_ddl_.*_[0-9a-f]{8}|information_schema|_pg_receiver_fence.*)$'
      AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = c.tableoid AND objid = c.oid AND deptype = 'e')
), tab AS (
    SELECT * FROM relation WHERE is_published AND relpersistence = 'p'
), user_made (class, oid) AS (
    SELECT classid, objid FROM pg_depend d JOIN pg_namespace n ON (n.tableoid, n.oid) = (refclassid, refobjid)
    WHERE objid >= 16384 AND nspname !~ '^(pg_.*|receiver|receiver_ddl_.*_[0-9a-f]{8}|information_schema|_pg_receiver_fence.*)$'
      AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid) = (d.classid, d.objid) AND deptype IN ('e', 'i'))
      AND NOT EXISTS (SELECT FROM pg_depend WHERE (refclassid, refobjid, deptype) = (d.classid, d.objid, 'n')
                      AND classid = ANY ('{pg_class,pg_attrdef,pg_constraint,pg_type}'::regclass[]))
)
SELECT 'warning', name, 'an unlogged table is not replicated', format('ALTER TABLE %s SET LOGGED;', name)
FROM relation WHERE relkind = 'r' AND relpersistence = 'u' AND (is_published OR relnamespace IN (SELECT relnamespace FROM tab))
UNION ALL
SELECT 'warning', name, 'the table is not published, and so is left behind',
       format('-- if it is wanted, give it a primary key if it has none, and run ALTER PUBLICATION %I ADD TABLE ONLY %s', (SELECT min(pubname::text) FROM chosen), name)
FROM relation WHERE relkind = 'r' AND relpersistence = 'p' AND NOT is_published AND EXISTS (TABLE chosen)
UNION ALL
SELECT 'warning', name, 'no published table uses the sequence, so it may be left behind', '-- if it is wanted, create it on the subscriber, and cutover sets it or names it'
FROM relation s WHERE relkind = 'S' AND NOT EXISTS (SELECT FROM chosen WHERE puballtables) AND EXISTS (TABLE chosen)
  AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, refclassid) = ('pg_class'::regclass, s.oid, 'pg_class'::regclass))
  AND NOT EXISTS (SELECT FROM pg_depend WHERE (refclassid, refobjid, deptype) = ('pg_class'::regclass, s.oid, 'n'))
UNION ALL
SELECT 'warning', name, 'its row security and its policies are not created on the subscriber, where a role with a grant sees every row',
       '-- use receiver.clone, or objects => ''all''' FROM tab WHERE relrowsecurity
UNION ALL
SELECT 'warning', 'large objects', 'large objects are not replicated', '-- use receiver.clone, or objects => ''all'''
WHERE EXISTS (SELECT FROM pg_largeobject_metadata)
UNION ALL
SELECT 'warning', name, 'the role may not read the sequence, so cutover cannot set it', format('GRANT SELECT ON SEQUENCE %s TO %s;', name, (SELECT name FROM me))
FROM relation WHERE relkind = 'S' AND relnamespace IN (SELECT relnamespace FROM tab) AND NOT has_table_privilege(oid, 'SELECT')
UNION ALL
SELECT 'warning', kind, format('%s %s are not created on the subscriber', total, kind), '-- use receiver.clone, or objects => ''all'''
FROM (VALUES ('triggers', (SELECT count(*) FROM pg_trigger WHERE NOT tgisinternal AND tgrelid IN (SELECT oid FROM tab))),
             ('rules', (SELECT count(*) FROM pg_rewrite WHERE ev_class IN (SELECT oid FROM tab))),
             ('policies', (SELECT count(*) FROM pg_policy WHERE polrelid IN (SELECT oid FROM tab))),
             ('table grants', (SELECT count(*) FROM tab, aclexplode(relacl) WHERE grantee NOT IN (relowner, (SELECT oid FROM me)))),
             ('column grants', (SELECT count(*) FROM pg_attribute, aclexplode(attacl) WHERE attrelid IN (SELECT oid FROM tab) AND grantee <> (SELECT oid FROM me))),
             ('default privileges', (SELECT count(*) FROM pg_default_acl)),
             ('views', (SELECT count(*) FROM relation WHERE relkind IN ('v', 'm'))),
             ('foreign tables', (SELECT count(*) FROM relation WHERE relkind = 'f')),
             ('functions', (SELECT count(DISTINCT oid) FROM user_made WHERE class = 'pg_proc'::regclass)),
             ('operators', (SELECT count(DISTINCT oid) FROM user_made WHERE class = 'pg_operator'::regclass)),
             ('text search objects', (SELECT count(DISTINCT oid) FROM user_made WHERE class IN ('pg_ts_config'::regclass, 'pg_ts_dict'::regclass))),
             ('statistics objects', (SELECT count(*) FROM pg_statistic_ext WHERE stxrelid IN (SELECT oid FROM tab))),
             ('event triggers', (SELECT count(*) FROM pg_event_trigger WHERE evtname !~ '^(receiver_ddl_|_pg_receiver_fence)'))) s (kind, total)
WHERE total > 0
UNION ALL
SELECT 'warning', split_part(setting, '=', 1), format('this setting of the database%s is not made on the subscriber', ' for role ' || nullif(setrole, 0)::regrole),
       '-- set it here too, or use receiver.clone'
FROM pg_db_role_setting, unnest(setconfig) setting WHERE setdatabase = (SELECT oid FROM pg_database WHERE datname = current_database())

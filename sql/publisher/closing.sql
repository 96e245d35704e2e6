-- What a fence alters beside its triggers, as src/handover/closing.rs reads it. $1 is the fence's schema.
WITH me AS (
    SELECT rolsuper, d.oid AS database, datname, pg_has_role(datdba, 'USAGE') AS owns_database, $1 = '_pg_receiver_fence' AS is_whole
    FROM pg_roles, pg_database d WHERE rolname = current_user AND datname = current_database()
), setting AS (
    SELECT setrole, setdatabase, substr(pair, 31) AS value FROM pg_db_role_setting, me, unnest(setconfig) pair
    WHERE setdatabase IN (0, database) AND starts_with(pair, 'default_transaction_read_only=')
), scope (role, alter, may) AS (
    SELECT 0::oid, format('ALTER DATABASE %I', datname), owns_database FROM me
    -- A role's own default goes before the database's.
    UNION SELECT setrole, format('ALTER ROLE %s IN DATABASE %I', setrole::regrole, datname), me.rolsuper FROM setting, me WHERE setrole <> 0
)
SELECT 'subscription', subname::text, true, pg_has_role(subowner, 'USAGE'), 'it would go on writing there',
       format('ALTER SUBSCRIPTION %I DISABLE', subname), format('ALTER SUBSCRIPTION %I ENABLE', subname)
FROM (SELECT oid, subdbid, subname, subowner, subenabled FROM pg_subscription) s, me
WHERE subdbid = database AND subenabled
  AND (is_whole OR s.oid IN (SELECT srsubid FROM pg_subscription_rel JOIN pg_trigger ON tgrelid = srrelid WHERE tgname = $1::name))
UNION ALL
SELECT 'login trigger', evtname, true, rolsuper, 'if it writes, nobody could log in there', format('ALTER EVENT TRIGGER %I DISABLE', evtname),
       format('ALTER EVENT TRIGGER %I ENABLE%s', evtname, CASE evtenabled WHEN 'A' THEN ' ALWAYS' WHEN 'R' THEN ' REPLICA' END)
FROM pg_event_trigger, me WHERE is_whole AND evtevent = 'login' AND evtenabled <> 'D'
UNION ALL
-- The spelling of its value tells it from a setting that the user has made.
SELECT 'read-only default of', CASE role WHEN 0 THEN datname ELSE pg_get_userbyid(role) END, false, may, 'sessions could still change sequences and the schema there',
       alter || ' SET default_transaction_read_only = yes',
       alter || coalesce(' SET default_transaction_read_only = ' || quote_literal(nullif(value, 'yes')), ' RESET default_transaction_read_only')
FROM scope CROSS JOIN me LEFT JOIN setting ON (setrole, setdatabase) = (role, database) WHERE is_whole
UNION ALL
-- A transaction can be begun READ WRITE, and before version 16 even a read-only one can write to large objects.
SELECT 'function', proname, false, true, '', format('REVOKE EXECUTE ON FUNCTION %s FROM PUBLIC', oid::regprocedure),
       format('GRANT EXECUTE ON FUNCTION %s TO PUBLIC', oid::regprocedure)
FROM pg_proc, me
WHERE is_whole AND rolsuper AND pronamespace = 'pg_catalog'::regnamespace AND has_function_privilege('public', oid, 'EXECUTE')
  AND proname = ANY ('{nextval,setval,lo_creat,lo_create,lo_from_bytea,lo_put,lo_truncate,lo_truncate64,lo_unlink,lowrite}'::name[])

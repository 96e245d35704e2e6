-- The other processes of this database that may write, but for those in $1: their role, whether that is a superuser, and
-- whether this role may end them. Another role's backend_type may be hidden.
SELECT pid, r.rolname, r.rolsuper,
       coalesce(backend_type = 'client backend', true)
       AND (current_setting('is_superuser')::boolean OR NOT r.rolsuper AND (pg_has_role(r.oid, 'USAGE') OR pg_has_role('pg_signal_backend', 'USAGE')))
FROM pg_stat_get_activity(NULL) a JOIN pg_roles r ON r.oid = usesysid
WHERE datid = (SELECT oid FROM pg_database WHERE datname = current_database()) AND pid <> pg_backend_pid() AND pid <> ALL ($1::integer[])
  AND pid NOT IN (SELECT pid FROM pg_stat_get_wal_senders() UNION ALL SELECT pid FROM pg_stat_get_subscription(NULL))
  AND coalesce(backend_type NOT IN ('autovacuum worker', 'parallel worker', 'walsender'), true)

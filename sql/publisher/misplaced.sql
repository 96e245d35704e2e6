-- Follows unfit.sql. The role's tables that the publication $1 lists and should not, or should list and does not.
SELECT c.oid::regclass, is_listed FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace,
     LATERAL (SELECT c.oid IN (SELECT prrelid FROM pg_publication_rel JOIN pg_publication p ON p.oid = prpubid WHERE pubname = $1::name)) l (is_listed)
WHERE c.oid >= 16384 AND relkind IN ('r', 'p') AND relpersistence = 'p' AND nspname <> 'receiver' AND pg_has_role(relowner, 'USAGE')
  -- The jobs of pg_cron come by comparison, which holds them.
  AND is_listed = (c.oid IN (TABLE unfit) OR (nspname, relname) = ('cron', 'job'))
ORDER BY c.oid

-- Follows publisher/unfit.sql. The tables and materialized views of this database, as src/handover/back/tables.rs reads them.
-- $1 is the way back's publication.
SELECT json_build_object('schema', nspname, 'name', relname), c.oid, relkind = 'm', relispopulated, relkind = 'r' AND relpersistence = 'p',
       relkind = 'r' AND relpersistence = 'p' AND c.oid NOT IN (TABLE unfit)
       AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (c.tableoid, c.oid, 'e'))
       -- With no key, the built-in worker finds a row by comparing each of its values, so equal ones have to be the same.
       AND (relreplident <> 'f' OR EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary AND indimmediate) OR NOT EXISTS (
           SELECT FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
           JOIN pg_type b ON b.oid = CASE WHEN t.typtype = 'd' THEN t.typbasetype WHEN t.typcategory = 'A' THEN t.typelem ELSE t.oid END
           LEFT JOIN pg_collation l ON l.oid = attcollation
           WHERE attrelid = c.oid AND attnum > 0 AND (attgenerated <> '' OR NOT coalesce(collisdeterministic, true) OR NOT (
               b.typtype = 'e' OR b.oid = ANY ('{numeric,bpchar}'::regtype[]) AND greatest(atttypmod, t.typtypmod) >= 0
               OR b.oid = ANY ('{bool,int2,int4,int8,oid,money,text,varchar,name,bytea,uuid,date,time,timestamp,timestamptz,inet,macaddr,bit,varbit}'::regtype[]))))),
       c.oid IN (SELECT t.relid FROM pg_publication, pg_get_publication_tables(pubname::text) t WHERE pubname = $1::name),
       c.oid IN (SELECT prrelid FROM pg_publication_rel JOIN pg_publication p ON p.oid = prpubid WHERE pubname = $1::name), relowner, relnamespace
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
WHERE c.oid >= 16384 AND relkind IN ('r', 'm') AND relpersistence <> 't' AND relnatts > 0 AND nspname !~ '^(receiver|receiver_ddl_.*_[0-9a-f]{8})$'
  -- pg_cron keeps its own log on either server.
  AND (nspname, relname) <> ('cron', 'job_run_details')
ORDER BY c.oid

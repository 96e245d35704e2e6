-- The relations that a superuser may not plan a query of, each with the role that may, as src/publisher/definers.rs reads them.
WITH RECURSIVE calling (oid) AS (
    SELECT coalesce(indrelid, stxrelid, d.objid) FROM pg_depend d
    LEFT JOIN pg_index ON d.classid = 'pg_class'::regclass AND indexrelid = d.objid
    LEFT JOIN pg_statistic_ext s ON (s.tableoid, s.oid) = (d.classid, d.objid)
    WHERE d.refclassid = ANY ('{pg_proc,pg_operator}'::regclass[]) AND d.refobjid >= 16384
      AND d.classid = ANY ('{pg_class,pg_statistic_ext}'::regclass[]) AND current_setting('is_superuser')::boolean
      AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (d.refclassid, d.refobjid, 'e'))
), reaching (oid, owner) AS (
    SELECT oid, relowner FROM calling JOIN pg_class USING (oid) WHERE NOT (SELECT rolsuper FROM pg_roles r WHERE r.oid = relowner)
    UNION
    SELECT parent.oid, CASE WHEN r.rolsuper THEN owner ELSE r.oid END
    FROM reaching JOIN pg_inherits ON inhrelid = reaching.oid JOIN pg_class parent ON parent.oid = inhparent AND relkind = 'p'
    JOIN pg_roles r ON r.oid = relowner
)
SELECT coalesce(jsonb_object_agg(oid, owner::bigint), '{}') FROM reaching

-- The columns of the table $1, as crates/plan reads them. $2 is the published table that feeds it.
SELECT json_build_object(
    'name', attname,
    'type_name', format_type(atttypid, atttypmod) || CASE WHEN attcollation <> typcollation THEN ' COLLATE ' || attcollation::regcollation ELSE '' END,
    'not_null', attnotnull,
    'has_default', atthasdef AND attgenerated = '',
    'is_identity', attidentity <> '',
    'generated', (SELECT format('(%s) STORED', pg_get_expr(adbin, adrelid)) FROM pg_attrdef WHERE (adrelid, adnum) = (attrelid, attnum) AND attgenerated <> ''),
    'is_inherited', attinhcount > 0,
    'has_missing', atthasmissing,
    'was_published', attname::text IN (SELECT c->>'name' FROM receiver.shape, jsonb_array_elements(columns) c WHERE table_id = $2::integer),
    'is_built_on', EXISTS (
        SELECT FROM pg_depend d
        LEFT JOIN pg_constraint c ON (c.tableoid, c.oid) = (classid, objid)
        LEFT JOIN pg_class r ON (r.tableoid, r.oid) = (classid, objid)
        LEFT JOIN pg_rewrite w ON (w.tableoid, w.oid) = (classid, objid) AND rulename = '_RETURN'
        WHERE (refclassid, refobjid, refobjsubid) = ('pg_class'::regclass, attrelid, attnum) AND classid <> 'pg_attrdef'::regclass
          AND objid <> attrelid AND r.relkind IS DISTINCT FROM 'S' AND c.contype IS DISTINCT FROM 'n'
          AND NOT EXISTS (SELECT FROM receiver.owned_object WHERE object = coalesce(ev_class, objid) AND is_created)))
FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped
ORDER BY attnum

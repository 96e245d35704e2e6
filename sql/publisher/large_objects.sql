-- Runs on both servers. The next thousand large objects after $1, as src/database/large_objects.rs reads
-- them. Only those in $2 count, unless that is NULL.
SELECT oid, pg_get_userbyid(lomowner), is_readable,
       to_jsonb(ARRAY(
           SELECT DISTINCT format('GRANT %s ON LARGE OBJECT %s TO %s%s', privilege_type, oid, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END,
                                  CASE WHEN is_grantable THEN ' WITH GRANT OPTION' END) COLLATE "C"
           FROM aclexplode(lomacl) WHERE grantee <> lomowner
           UNION SELECT format('COMMENT ON LARGE OBJECT %s IS %L', oid, description) FROM pg_description
           WHERE objoid = m.oid AND classoid = 'pg_largeobject'::regclass ORDER BY 1)),
       CASE WHEN is_readable THEN (
           WITH RECURSIVE chunk (next, is_full, digest) AS (
               SELECT 0::bigint, true, ''::bytea
               UNION ALL SELECT next + 262144, length(bytes) = 262144, sha256(digest || bytes) FROM chunk, lo_get(m.oid, next, 262144) bytes WHERE is_full)
           SELECT digest FROM chunk WHERE NOT is_full) END
FROM (SELECT * FROM pg_largeobject_metadata WHERE oid > $1::oid AND ($2 IS NULL OR oid = ANY (ARRAY(SELECT unnest($2::oid[])))) ORDER BY oid LIMIT 1000) m,
     LATERAL (SELECT pg_has_role(lomowner, 'USAGE') OR EXISTS (
         SELECT FROM aclexplode(lomacl) WHERE privilege_type = 'SELECT' AND CASE grantee WHEN 0 THEN true ELSE pg_has_role(grantee, 'USAGE') END)) r (is_readable)
ORDER BY oid

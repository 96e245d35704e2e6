-- Follows published.sql. The tables whose partitions are published one by one, and whose bounds depend on the database.
-- An enum's hash is that of its label's OID, which differs in every database.
SELECT coalesce(jsonb_agg(DISTINCT jsonb_build_object(
    'name', root.relid::text,
    'cause', CASE partstrat WHEN 'h' THEN 'its partitions are chosen by the hash of an enum'
                            ELSE 'its partitions'' bounds are in the default collation, which differs here' END,
    'collation', CASE partstrat WHEN 'r' THEN concat_ws(' ', coalesce(to_jsonb(d)->>'datlocprovider', 'c'),
        coalesce(to_jsonb(d)->>'datlocale', to_jsonb(d)->>'daticulocale', replace(lower(datcollate), '-', ''))) END,
    'fix', (SELECT string_agg(format('ALTER PUBLICATION %I SET (publish_via_partition_root = true);', pubname), ' ') FROM chosen WHERE NOT pubviaroot)
           || '  -- on the publisher, before subscribing; its other subscribers get this too')), '[]')
FROM published p, pg_partition_ancestors(p.oid) root JOIN pg_partitioned_table ON partrelid = root.relid, pg_database d
WHERE root.relid <> p.oid AND datname = current_database() AND CASE partstrat
    WHEN 'h' THEN EXISTS (SELECT FROM pg_opclass WHERE oid = ANY (partclass) AND opcintype = 'anyenum'::regtype)
    WHEN 'r' THEN 100 = ANY (partcollation) END

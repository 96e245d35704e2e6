-- Follows compared.sql. The logged tables that no publication has: whether it comes by comparison, its name, whether it holds rows itself, whether it is
-- an extension's that the role cannot publish, and what has to be done before it can be published.
SELECT c.oid IN (SELECT oid FROM compared), c.oid::regclass::text, relkind = 'r', NOT is_owned AND is_extensions, CASE
    WHEN NOT is_owned THEN format('GRANT %s TO %I;  -- only its owner can publish it', relowner::regrole, current_user)
    ELSE (SELECT string_agg(CASE WHEN has_generated THEN format('/* give %s a primary key of plain columns, as its replica identity */', leaf.oid::regclass)
                                 ELSE format('ALTER TABLE %s REPLICA IDENTITY FULL;', leaf.oid::regclass) END, ' ') || '  -- or, better, add a primary key'
          FROM pg_class leaf
          LEFT JOIN pg_index ON indrelid = leaf.oid AND indimmediate AND CASE leaf.relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END,
          -- Version 18 refuses to update a published table whose identity has a generated column that is not sent.
          LATERAL (SELECT current_setting('server_version_num')::integer >= 180000 AND EXISTS (
              SELECT FROM pg_attribute WHERE attrelid = leaf.oid AND attgenerated <> '' AND coalesce(attnum = ANY ((indkey::int2[])[0:indnkeyatts - 1]), true))) g (has_generated)
          WHERE leaf.oid = ANY (c.oid || ARRAY(SELECT relid::oid FROM pg_partition_tree(c.oid))) AND leaf.relkind = 'r' AND leaf.relpersistence = 'p'
            AND NOT EXISTS (SELECT FROM excluded WHERE oid = leaf.oid OFFSET 0) AND (has_generated OR leaf.relreplident <> 'f' AND indexrelid IS NULL)) END
FROM pg_class c, pg_has_role(relowner, 'USAGE') is_owned,
     LATERAL (SELECT EXISTS (SELECT FROM pg_depend WHERE classid = c.tableoid AND objid = c.oid AND deptype = 'e')) e (is_extensions)
WHERE c.oid >= 16384 AND relkind IN ('r', 'p') AND relpersistence = 'p' AND relnamespace IS DISTINCT FROM to_regnamespace('receiver')
  AND NOT (TABLE reached_set) ? c.oid::text AND NOT EXISTS (SELECT FROM excluded WHERE oid = c.oid OFFSET 0)
ORDER BY 2

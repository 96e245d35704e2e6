-- Opens a WITH list that has `unfit`: those of the tables that pass the condition between @ signs that could no
-- longer be updated if they were published, or are not wanted. A partitioned table is fit only if every partition that it may get will be.
WITH RECURSIVE unfit (oid) AS (
    SELECT c.oid FROM pg_class c
    LEFT JOIN pg_index ON indrelid = c.oid AND indimmediate AND indisvalid
        AND CASE WHEN relkind = 'p' OR relreplident = 'd' THEN indisprimary WHEN relreplident = 'i' THEN indisreplident END
    WHERE (@candidate@) AND relkind IN ('r', 'p') AND relpersistence = 'p'
      AND (@unwanted@ OR indexrelid IS NULL AND (relreplident <> 'f' OR relkind = 'p')
           -- Version 18 refuses to update a published table whose identity has a generated column that is not sent.
           OR current_setting('server_version_num')::integer >= 180000 AND EXISTS (
               SELECT FROM pg_attribute WHERE attrelid = c.oid AND attgenerated <> '' AND coalesce(attnum = ANY ((indkey::int2[])[0:indnkeyatts - 1]), true)))
    UNION SELECT (SELECT inhparent FROM pg_inherits WHERE inhrelid = unfit.oid) FROM unfit WHERE (SELECT relispartition FROM pg_class WHERE oid = unfit.oid)
)

-- Notes the tables of the subscription $1 whose rows a trigger may alter, or that a built-in subscription writes to.
INSERT INTO receiver.doubt (table_id, cause, reason, is_urgent)
SELECT DISTINCT t.id, cause, reason, false
FROM (SELECT tgrelid, 'altered', 'a trigger here may have altered its rows' FROM pg_trigger WHERE tgenabled IN ('A', 'R') AND tgtype & 3 = 3
      UNION SELECT srrelid, 'kept', 'a built-in subscription has written to it too' FROM pg_subscription_rel) writer (oid, cause, reason),
     LATERAL (SELECT oid UNION SELECT relid FROM pg_partition_tree(oid) UNION SELECT relid FROM pg_partition_ancestors(oid)) family
JOIN receiver.table_state t ON local_oid = family.oid::bigint
WHERE subscription = $1::integer AND NOT EXISTS (SELECT FROM receiver.doubt d WHERE (table_id, d.reason) = (t.id, writer.reason))

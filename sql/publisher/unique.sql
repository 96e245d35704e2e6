-- Runs on both servers. The unique indexes and exclusion constraints that hold for each of the tables named in $1, by the
-- table's place there. Texts are stripped of what two versions print differently.
SELECT place, pg_get_indexdef(indexrelid), indisexclusion,
       to_json(ARRAY(SELECT coalesce(attname::text, translate(pg_get_indexdef(indexrelid, at::integer, false), '"() ', ''))
                     FROM unnest(indkey[0:indnkeyatts - 1]) WITH ORDINALITY key (number, at)
                     LEFT JOIN pg_attribute ON (attrelid, attnum) = (indrelid, number))),
       translate(pg_get_expr(indpred, indrelid), '"() ', ''), to_json(ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = indrelid AND attnum = ANY (indkey[0:indnkeyatts - 1])))
FROM unnest($1::text[]) WITH ORDINALITY given (name, place) JOIN pg_index ON indrelid = to_regclass(name)
WHERE (indisunique OR indisexclusion) AND indisvalid

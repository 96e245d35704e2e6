-- How a table c of schema n is related to others, and which columns it has, as crates/plan/src/review reads that.
jsonb_build_object(
    'oid', c.oid::bigint, 'schema', nspname, 'name', relname, 'is_partition', relispartition, 'last_number', relnatts,
    'parents', ARRAY(SELECT inhparent::bigint FROM pg_inherits WHERE inhrelid = c.oid ORDER BY inhseqno),
    'children', (SELECT sum(inhrelid::bigint) FROM pg_inherits WHERE inhparent = c.oid),
    'columns', ARRAY(
        SELECT jsonb_build_object(
            'name', attname, 'number', attnum, 'is_generated', attgenerated <> '',
            'is_opaque', atttypid IN ('int2'::regtype, 'int4'::regtype, 'int8'::regtype, 'uuid'::regtype),
            'is_key', EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND attnum = ANY (indkey) AND (indisprimary OR indisreplident)),
            'is_list_or_hash_key', relkind = 'p' AND EXISTS (SELECT FROM pg_partitioned_table WHERE partrelid = c.oid AND partstrat <> 'r'
                AND (attnum = ANY (partattrs) OR strpos(partexprs, ':varattno ' || attnum || ' ') > 0)),
            'inputs', ARRAY(SELECT i.attname FROM pg_attrdef d JOIN pg_attribute i ON i.attrelid = adrelid AND strpos(adbin, ':varattno ' || i.attnum || ' ') > 0
                            WHERE a.attgenerated <> '' AND (adrelid, adnum) = (c.oid, a.attnum) ORDER BY i.attnum))
        FROM pg_attribute a WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum),
    'foreign_keys', ARRAY(
        SELECT (SELECT jsonb_build_object('target', confrelid::bigint, 'columns', jsonb_agg(o.attname ORDER BY place), 'referenced', jsonb_agg(r.attname ORDER BY place))
                FROM unnest(conkey, confkey) WITH ORDINALITY pair (own, referenced, place)
                JOIN pg_attribute o ON (o.attrelid, o.attnum) = (conrelid, own) JOIN pg_attribute r ON (r.attrelid, r.attnum) = (confrelid, referenced))
        FROM pg_constraint k WHERE conrelid = c.oid AND contype = 'f' AND conparentid = 0 ORDER BY k.oid))

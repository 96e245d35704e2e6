//! Keeps each row's changes in source order, by the keys that parked transactions hold.
//!
//! A key can be compared only with one of the same scheme: the same identity columns, of the same types. A change under
//! any other scheme may be to the same row, so it waits its turn too. TRUNCATE has a scheme of its own.
use crate::apply::binding::Binding;
use crate::apply::render;
use crate::catalog::column_history::Column;
use crate::catalog::sources::ONE_TIME_ZONE;
use crate::catalog::tables::TableState;
use crate::error::{Error, Kind, Result};
use crate::pg::{Oid, role, spi, xact};
use crate::retry;
use crate::row::{record, records};
use crate::sqlstate;
use serde_json::{Value as Json, json};
use stream::CommitAt;
use stream::tuple::{Change, Tuple};

pub struct Keys {
    scheme: String,
    keys: Vec<String>,
}

impl Keys {
    pub fn of_truncate() -> Keys {
        Keys { scheme: "*".into(), keys: vec!["*".into()] }
    }

    /// The identities that a change leaves and takes, and the unique values that it takes.
    pub fn of(binding: &Binding, change: Change<'_>) -> Result<Keys> {
        let sql = "SELECT to_jsonb(ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = indrelid
                                    AND attnum = ANY ((indkey::int2[])[0:indnkeyatts - 1]) ORDER BY attname))
            FROM pg_index WHERE indrelid = to_regclass($1) AND indisunique AND indexprs IS NULL ORDER BY indisprimary DESC, indexrelid";
        let unique: Vec<Vec<String>> = spi::documents(sql, &[&binding.table.local.quoted()])?;
        let table = &binding.announced;
        // A raw stream does not say what the key is until it updates or deletes.
        let has_key = table.columns.iter().any(|column| column.key);
        let is_first_unique = |name: &String| unique.first().is_some_and(|first| first.contains(name));
        let is_key = |column: &&Column| if has_key { column.key } else { is_first_unique(&column.name) };
        let mut identity: Vec<&Column> = table.columns.iter().filter(is_key).collect();
        identity.sort_by_key(|column| &column.name);
        let names: Vec<String> = identity.iter().map(|column| column.name.clone()).collect();

        let rendered =
            |row: Option<Tuple<'_>>| row.map(|row| role::with_settings(&ONE_TIME_ZONE, || render::row(table, row)));
        let old = rendered(change.old_row());
        let mut new = rendered(change.new_row());
        if let (Some(Json::Object(old)), Some(Json::Object(new))) = (&old, &mut new) {
            // A TOAST value that the update left alone.
            old.iter().for_each(|(name, value)| {
                new.entry(name).or_insert_with(|| value.clone());
            });
        }
        let key = |row: &Json, names: &[String]| {
            names.iter().map(|name| (name.clone(), row[name].clone())).collect::<Json>().to_string()
        };
        let mut keys: Vec<String> =
            if names.is_empty() { Vec::new() } else { old.iter().chain(&new).map(|row| key(row, &names)).collect() };
        if let Some(new) = &new {
            let taken = unique.iter().filter(|names| names.iter().all(|name| !new[name].is_null()));
            keys.extend(taken.map(|names| key(new, names)));
        }
        keys.extend(computed_keys(&binding.table, &old.iter().chain(&new).collect::<Vec<_>>())?);
        let scheme = identity.iter().map(|column| json!([column.name, column.type_oid]).to_string()).collect();
        Ok(Keys { scheme, keys })
    }

    /// A change with no key is stored under NULL's digest, which only another scheme meets.
    pub fn hold(&self, parked: i64, table: i32) -> Result {
        let sql = "INSERT INTO receiver.parked_key SELECT $2::integer, sha256(textsend($3)), coalesce(sha256(textsend(key)), ''), $1::bigint
            FROM (SELECT) one LEFT JOIN unnest($4::text[]) key ON true ON CONFLICT DO NOTHING";
        spi::execute(sql, &[&parked, &table, &self.scheme, &self.keys])
    }
}

/// The values of these rows in the unique indexes where equal values may differ in their text, or are not sent: hashed
/// as the index compares them. Where that cannot be done, as under an exclusion constraint, all rows get the same.
fn computed_keys(table: &TableState, rows: &[&Json]) -> Result<Vec<String>> {
    let sql = "SELECT DISTINCT indisexclusion OR has_generated, nulls_collide, t.relowner, columns,
            (SELECT string_agg(pg_get_indexdef(indexrelid, n, false) || coalesce(' COLLATE ' || nullif(indcollation[n - 1], 0)::regcollation, ''), ', ' ORDER BY n)
             FROM generate_series(1, indnkeyatts) n)
        FROM pg_index i JOIN pg_class t ON t.oid = indrelid, coalesce(to_jsonb(i)->>'indnullsnotdistinct' = 'true', false) nulls_collide,
        LATERAL (SELECT string_agg(format('($1::jsonb->>%L)::%s AS %I', attname, format_type(atttypid, atttypmod), attname), ', '),
                        bool_or(attgenerated <> ''),
                        bool_and(atttypid = ANY ('{int2,int4,int8,text,varchar,uuid,date,timestamp,timestamptz,bool,bytea}'::regtype[]))
                 FROM pg_attribute WHERE attrelid = indrelid AND attnum > 0 AND (attnum = ANY (indkey) OR attnum IN (
                     SELECT refobjsubid FROM pg_depend WHERE (classid, objid, refobjid) = (t.tableoid, indexrelid, indrelid)))
                ) a (columns, has_generated, is_canonical)
        WHERE indrelid = ANY (ARRAY(SELECT relid::oid FROM pg_partition_tree(to_regclass($1))) || to_regclass($1)::oid) AND (indisunique OR indisexclusion)
          AND (indrelid = to_regclass($1) OR NOT EXISTS (SELECT FROM pg_inherits WHERE inhrelid = indexrelid))
          AND (indisexclusion OR has_generated OR nulls_collide OR indexprs IS NOT NULL OR NOT is_canonical OR indrelid <> to_regclass($1)
               OR EXISTS (SELECT FROM pg_collation WHERE oid = ANY (indcollation) AND NOT collisdeterministic))";
    record! { struct Index { is_opaque: bool, nulls_collide: bool, owner: Oid, columns: String, expressions: String } }
    const ANY_ROW: &str = "any";
    let mut keys = Vec::new();
    for Index { is_opaque, nulls_collide, owner, columns, expressions } in
        records(spi::query(sql, &[&table.local.quoted()])?)?
    {
        if is_opaque {
            keys.push(ANY_ROW.into());
            continue;
        }
        let sql = format!(
            "SELECT hash_record_extended(ROW({expressions}), 0) FROM (SELECT {columns}) row WHERE {nulls_collide} OR num_nulls({expressions}) = 0"
        );
        for row in rows {
            let owner = role::Ownership { role: owner, schema: crate::pg::table::schema(&table.local.schema) };
            let compute =
                || role::run_as_owner(owner, || role::with_settings(&ONE_TIME_ZONE, || spi::dynamic(&sql, &[row])));
            match xact::subtransaction(compute) {
                Ok(hashes) => keys.extend(hashes.iter().map(|hash| format!("{expressions} {}", hash.text()))),
                Err(error) if error.passes_by_itself() => return Err(error),
                // The row cannot be written as it is, and so takes no value.
                Err(error) if retry::is_about_data(&error) => {}
                Err(_) => keys.push(ANY_ROW.into()),
            }
        }
    }
    Ok(keys)
}

/// A parked transaction from before `at` that updates or removes rows of the table, and so may free a unique value.
pub fn earlier_freeing(table: &TableState, at: CommitAt, retrying: Option<i64>) -> Result<Option<i64>> {
    let sql = "SELECT id FROM receiver.parked_transaction p
        WHERE subscription = $5::integer AND lsn BETWEEN $2::pg_lsn AND coalesce($3::pg_lsn, lsn) AND id < coalesce($4::bigint, id + 1)
          AND EXISTS (SELECT FROM receiver.parked_change WHERE parked = p.id AND $1::integer = ANY (tables) AND change->>'op' <> 'INSERT' OFFSET 0)
        ORDER BY id LIMIT 1";
    spi::one(sql, &[&table.id, &table.from_lsn, &at.lsn(), &retrying, &table.subscription])?.value()
}

/// Refuses a change, or with `None` a truncate, that has to come after a transaction that is parked.
pub fn require_turn(binding: &Binding, at: CommitAt, change: Option<Change<'_>>) -> Result {
    let Keys { scheme, keys } = change.map_or_else(|| Ok(Keys::of_truncate()), |change| Keys::of(binding, change))?;
    // What a later copy holds already is in nobody's way.
    let sql = "WITH holders AS NOT MATERIALIZED (
            SELECT scheme, key, parked FROM receiver.parked_key WHERE table_id = $1::integer
               AND (SELECT lsn BETWEEN $4::pg_lsn AND coalesce($5::pg_lsn, lsn) FROM receiver.parked_transaction WHERE id = parked))
        SELECT latest.parked FROM unnest($3::text[]) wanted, LATERAL (
            SELECT parked FROM holders WHERE (scheme, key) = (sha256(textsend($2)), sha256(textsend(wanted))) ORDER BY parked DESC LIMIT 1) latest
        UNION ALL SELECT parked FROM holders WHERE scheme < sha256(textsend($2))
        UNION ALL SELECT parked FROM holders WHERE scheme > sha256(textsend($2))
        LIMIT 1";
    // The lock waits for a retry that is under way. If that takes this one away, an earlier one may be left.
    let lock = "SELECT id FROM receiver.parked_transaction WHERE id = $1::bigint FOR KEY SHARE";
    while let Some(id) = spi::one(sql, &[&binding.table.id, &scheme, &keys, &binding.table.from_lsn, &at.lsn()])?.get()
    {
        refuse_behind(spi::one(lock, &[&id])?.get())?;
    }
    Ok(())
}

/// Refuses the retry of a parked transaction that has to come after another. None before `earliest` is left.
pub fn require_first(parked: i64, earliest: i64) -> Result {
    if earliest >= parked {
        return Ok(());
    }
    let sql = "SELECT other.parked FROM receiver.parked_key k, LATERAL (
            (SELECT parked FROM (SELECT * FROM receiver.parked_key WHERE (table_id, scheme, key, parked) >= (k.table_id, k.scheme, k.key, $2::bigint)
                                 ORDER BY table_id, scheme, key, parked LIMIT 1) o
             WHERE (o.table_id, o.scheme, o.key) = (k.table_id, k.scheme, k.key) AND k.key <> '' AND parked < $1::bigint)
            UNION ALL (SELECT parked FROM (SELECT parked FROM receiver.parked_key o WHERE o.table_id = k.table_id AND o.scheme < k.scheme
                                           UNION ALL SELECT parked FROM receiver.parked_key o WHERE o.table_id = k.table_id AND o.scheme > k.scheme OFFSET 0) unlike
                       WHERE parked < $1::bigint LIMIT 1)) other
        WHERE k.parked = $1::bigint LIMIT 1";
    // The planner expects a third of all keys to have another scheme.
    refuse_behind(role::with_settings(&[("enable_seqscan", "off")], || spi::one(sql, &[&parked, &earliest]))?.get())
}

fn refuse_behind(earlier: Option<&str>) -> Result {
    earlier.map_or(Ok(()), |id| Err(behind(id)))
}

pub fn behind(parked: impl std::fmt::Display) -> Error {
    Error::coded(
        Kind::Local,
        sqlstate::INTEGRITY_CONSTRAINT_VIOLATION,
        format!("it changes a row that parked transaction {parked} changes first"),
    )
    .hint("Retry that one, with receiver.retry_parked. Or, to lose its changes, call receiver.discard_parked.")
}

//! Brings sequences up to the publisher's. None ever moves backward.
use super::create::{self, Within};
use super::ddl::Ddl;
use super::object;
use crate::catalog::subscription::Subscription;
use crate::error::{Error, Result};
use crate::pg::libpq::Connection;
use crate::pg::spi;
use crate::publisher::catalog::PUBLISHED;

/// Those that published tables own or draw defaults from; under FOR ALL TABLES, all.
const REMOTE: &str = ", used AS (
        SELECT d.objid AS sequence, d.refobjid AS tab, d.refobjsubid AS col FROM pg_depend d
        WHERE d.classid = 'pg_class'::regclass AND d.refclassid = 'pg_class'::regclass AND d.deptype IN ('a', 'i') AND d.refobjsubid > 0
        UNION
        SELECT d.refobjid, adrelid, 0 FROM pg_depend d JOIN pg_attrdef a ON d.classid = 'pg_attrdef'::regclass AND a.oid = d.objid
        WHERE d.refclassid = 'pg_class'::regclass
    ), family AS (SELECT oid FROM published UNION SELECT a.relid FROM published p, pg_partition_ancestors(p.oid) a)
    SELECT coalesce(jsonb_agg(s), '[]'), min(name) FILTER (WHERE NOT readable) FROM (
        SELECT DISTINCT ON (c.oid) c.oid::regclass::text AS name, used.tab::bigint AS tab, attname AS col, readable,
               CASE WHEN used.tab IS NULL AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = c.tableoid AND objid = c.oid AND deptype <> 'n')
                    THEN c.oid::bigint END AS standalone,
               CASE WHEN readable THEN pg_sequence_last_value(c.oid) END AS value
        FROM pg_class c
        CROSS JOIN LATERAL has_table_privilege(c.oid, 'SELECT') readable
        LEFT JOIN used ON used.sequence = c.oid AND used.tab IN (SELECT oid FROM family)
        LEFT JOIN pg_attribute ON attrelid = used.tab AND attnum = used.col
        WHERE c.relkind = 'S' AND c.relpersistence <> 't' AND c.relnamespace IS DISTINCT FROM to_regnamespace('receiver')
          AND (used.tab IS NOT NULL OR EXISTS (SELECT FROM pg_publication WHERE puballtables AND pubname = ANY ($1::text[])))
        ORDER BY c.oid, used.col DESC) s";

/// A column's own sequence here is preferred to one of the same name, so that `map_table` is honoured.
const LOCAL: &str = "SELECT s.seqrelid::regclass, value, seqincrement > 0,
        value BETWEEN seqmin AND seqmax AND has_table_privilege($3::oid, s.seqrelid, 'UPDATE'), coalesce(called, true)
    FROM jsonb_to_recordset($2::jsonb) r (name text, tab bigint, col text, value bigint, called boolean)
    LEFT JOIN receiver.table_state t ON t.subscription = $1::integer AND t.remote_oid = r.tab
    LEFT JOIN pg_attribute a ON a.attrelid = to_regclass(quote_ident(local_schema) || '.' || quote_ident(local_name)) AND a.attname = r.col::name
    JOIN pg_sequence s ON s.seqrelid = coalesce(to_regclass(pg_get_serial_sequence(a.attrelid::regclass::text, a.attname)), to_regclass(r.name))
    WHERE CASE WHEN value IS NULL THEN false
               ELSE coalesce(sign(seqincrement) * (value::numeric - pg_sequence_last_value(s.seqrelid)) > 0, true) END";

/// Returns how many moved. With `strict`, one that cannot be read or set is an error.
pub fn sync(subscription: &Subscription, publisher: &mut Connection, strict: bool) -> Result<u64> {
    let remote = publisher.one(&format!("{PUBLISHED}{REMOTE}"), &[&subscription.publications])?;
    if let Some(name) = remote.get(1).filter(|_| strict) {
        return Err(Error::setup(
            format!("sequence {name} cannot be read on the publisher"),
            format!("GRANT SELECT ON SEQUENCE {name} there, to the role in the conninfo."),
        ));
    }
    let mut sequences: Vec<serde_json::Value> = remote.json(0)?;
    // One that has been set or restarted and not called since shows its value only when it is read as a table.
    for sequence in sequences.iter_mut().filter(|sequence| strict && sequence["value"].is_null()) {
        let state = publisher.one(
            &format!("SELECT last_value, is_called FROM {}", sequence["name"].as_str().unwrap_or_default()),
            &[],
        )?;
        (sequence["value"], sequence["called"]) = (state.parse::<i64>(0)?.into(), state.flag(1).into());
    }
    let sequences = serde_json::Value::Array(sequences);
    if strict && subscription.create_tables {
        create_standalone(subscription, publisher, &sequences)?;
    }
    let mut moved = 0;
    for row in spi::query(LOCAL, &[&subscription.id, &sequences, &subscription.owner().to_u32()])? {
        let (name, value) = (row.text(0), row.text(1));
        if row.flag(3) {
            // One that has been restarted and not yet called has no last value, but may be ahead all the same.
            let behind = if row.flag(2) { "<" } else { ">" };
            let sql = format!(
                "SELECT setval($1::regclass, $2::bigint, $3::boolean) FROM {name} WHERE last_value {behind} $2::bigint OR last_value = $2::bigint AND NOT is_called AND $3::boolean"
            );
            moved += spi::dynamic(&sql, &[&name, &value, &row.flag(4)])?.len() as u64;
        } else if strict {
            return Err(Error::setup(
                format!("sequence {name} cannot be set to the publisher's value, {value}"),
                "Widen it with ALTER SEQUENCE, or grant the subscription's owner UPDATE on it.",
            ));
        }
    }
    Ok(moved)
}

/// No table needs these, so none has brought them here, but the application will.
fn create_standalone(subscription: &Subscription, publisher: &mut Connection, sequences: &serde_json::Value) -> Result {
    let sql = "SELECT standalone FROM jsonb_to_recordset($1::jsonb) r (name text, standalone bigint)
        WHERE standalone IS NOT NULL AND to_regclass(name) IS NULL";
    let keys = spi::query(sql, &[sequences])?
        .iter()
        .map(|row| row.parse(0).map(object::table_key))
        .collect::<Result<Vec<String>>>()?;
    if keys.is_empty() {
        return Ok(());
    }
    let ddl = Ddl { subscription, lsn: subscription.key().with(|entry| entry.applied_lsn) };
    create::plan(ddl, &object::describe(publisher, subscription, &keys)?)?;
    create::tables_and_types(ddl, Within::ThisTransaction)
}

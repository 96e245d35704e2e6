//! The rows of unlogged tables and materialized views, which no stream carries.
//!
//! A view's rows are copied, not computed: they are then those that its readers saw, however old or random.
use super::Finding;
use crate::catalog::brought;
use crate::catalog::subscription::Subscription;
use crate::compare::SAME_TEXT;
use crate::error::{Error, Kind, Result};
use crate::pg::libpq::Connection;
use crate::pg::role::{self, Ownership};
use crate::pg::{Oid, domain, matview, spi, xact};
use crate::publisher::definers::{Definers, Fetch, Relation};
use crate::retry;
use crate::row::{Param, Row, record, records};
use crate::schema::create::Within;
use std::collections::HashSet;

/// Rows are compared, and an unlogged table's are replaced, in so many groups by their hash.
const BUCKETS: u32 = 1 << 14;
const FETCH: usize = 500;

const LISTED: &str = "SELECT c.oid, c.oid::regclass, relnamespace::regnamespace, relkind = 'm', relispopulated FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE (relkind = 'm' OR relkind = 'r' AND relpersistence = 'u') AND nspname !~ '^receiver_ddl_'
      AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = c.tableoid AND objid = c.oid AND deptype = 'e') ORDER BY c.oid";

const LOCAL: &str = "SELECT c.oid, relowner, relnamespace, reltype, (SELECT typarray FROM pg_type WHERE oid = reltype), relispopulated,
        string_agg(format('\"%s\"', replace(attname, '\"', '\"\"')), ', ' ORDER BY attnum),
        string_agg(quote_ident(attname), ', ' ORDER BY attnum) FILTER (WHERE attgenerated = '')
    FROM pg_class c LEFT JOIN pg_attribute ON attrelid = c.oid AND attnum > 0 AND NOT attisdropped
    WHERE c.oid = to_regclass($1) AND CASE WHEN $2::boolean THEN relkind = 'm' ELSE relkind = 'r' AND relpersistence = 'u' END
    GROUP BY c.oid HAVING count(attnum) > 0";

/// The checks that a table's older rows need not pass.
const UNVALIDATED: &str = "SELECT format('ALTER TABLE %s DROP CONSTRAINT %I', $1::regclass, conname),
        format('ALTER TABLE %s ADD CONSTRAINT %I %s', $1::regclass, conname, pg_get_constraintdef(oid)),
        format('COMMENT ON CONSTRAINT %I ON %s IS %L', conname, $1::regclass, obj_description(oid, 'pg_constraint'))
    FROM pg_constraint WHERE conrelid = $1::regclass AND contype IN ('c', 'n') AND NOT convalidated AND coninhcount = 0";

record! { struct Check { drop: String, add: String, comment: String } }
record! { struct Remote { oid: u32, name: String, schema: String, is_view: bool, is_populated: bool } }
record! { struct Local { oid: Oid, owner: Oid, schema: Oid, row_type: Oid, array_type: Oid, is_populated: bool, columns: String, stored_columns: String } }

/// Returns those that it could not bring. The connection's time zone is UTC.
pub fn bring(subscription: &Subscription, publisher: &mut Connection, within: Within) -> Result<Vec<Finding>> {
    let mut left = Vec::new();
    let listed: Vec<Remote> = records(publisher.query(LISTED, &[])?)?;
    if listed.is_empty() {
        return Ok(left);
    }
    let definers = Definers::load(publisher)?;
    for remote in &listed {
        let settings = [SAME_TEXT[0], SAME_TEXT[1], ("session_replication_role", "replica")];
        let attempt = |connection: &mut Connection| {
            connection.query("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY", &[])?;
            let mut source = Source { connection, definers: &definers, remote };
            within
                .run(|| xact::subtransaction(|| role::with_settings(&settings, || relation(subscription, &mut source))))
        };
        match publisher.until_unlocked(attempt) {
            Err(error) if retry::passes_by_itself(&error) => return Err(error),
            Err(error) => left.push(Finding::new("rows of", &remote.name, "not copied").because(&error.without_rows())),
            Ok(()) => {}
        }
        publisher.query("ROLLBACK", &[])?;
    }
    Ok(left)
}

/// One relation on the publisher, in a transaction.
struct Source<'a> {
    connection: &'a mut Connection,
    definers: &'a Definers,
    remote: &'a Remote,
}

fn relation(subscription: &Subscription, source: &mut Source<'_>) -> Result {
    let remote = source.remote;
    let name = &mut remote.name.clone();
    super::reading::respell(name);
    let name = &*name;
    // One that is not here is a difference between the schemas.
    let Some(local) = spi::one(LOCAL, &[name, &remote.is_view])?.found::<Local>()? else { return Ok(()) };
    let owner = Ownership { role: local.owner, schema: local.schema };
    let here = |sql: &str| role::run_as_owner(owner, || role::with_settings(&SAME_TEXT, || spi::dynamic(sql, &[])));
    // An owner need not have the use of its own table's schema.
    let read = |sql: &str| spi::planned_as(owner, || spi::dynamic(sql, &[]));
    let empty = || spi::dynamic(&format!("REFRESH MATERIALIZED VIEW {name} WITH NO DATA"), &[]).map(drop);
    if !remote.is_populated {
        return if local.is_populated { empty() } else { Ok(()) };
    }
    // Any write changes one of these.
    let version = format!(
        "SELECT concat_ws(' ', pg_relation_filenode({0}), (SELECT sum(hashtext(xmin::text)) FROM pg_attribute WHERE attrelid = {0}::regclass),
                          count(*), sum(hashtext(concat(xmin, ctid)))) FROM ONLY {name}",
        crate::pg::text::literal(name)
    );
    let there = source.version(&version)?;
    let both = || Ok::<_, Error>(format!("{there} {}", read(&version)?.remove(0).text()));
    if local.is_populated && both()? == brought::version(subscription.id, local.oid.to_u32())? {
        return Ok(());
    }
    let text = format!("ROW({})::text", local.columns);
    let hash = format!("hashtextextended({text} COLLATE \"C\", 0)");
    let digests = format!(
        "SELECT hash & {}, count(*), sum(hash) FROM (SELECT {hash} FROM ONLY {name} OFFSET 0) r (hash) GROUP BY 1",
        BUCKETS - 1
    );
    let as_set = |rows: Vec<Row>| rows.into_iter().map(|row| row.0).collect::<HashSet<_>>();
    let present = if local.is_populated { as_set(read(&digests)?) } else { HashSet::new() };
    let differing: HashSet<String> =
        as_set(source.query(&digests)?).symmetric_difference(&present).filter_map(|row| row.first()?.clone()).collect();
    let chosen = format!(
        "{hash} & {} IN (SELECT unnest('{{{}}}'::bigint[]))",
        BUCKETS - 1,
        Vec::from_iter(differing.iter().map(String::as_str)).join(",")
    );
    if remote.is_view && (!differing.is_empty() || !local.is_populated) {
        empty()?;
        let reader = domain::Reader::new(local.row_type, -1)?;
        source.fetch(&format!("SELECT {text} FROM {name}"), |rows| {
            role::run_as_owner(owner, || matview::append(local.oid, &reader, rows));
            Ok(())
        })?;
        role::with_settings(&[("client_min_messages", "warning")], || {
            spi::dynamic(&format!("REINDEX TABLE {name}"), &[])
        })?;
    } else if !differing.is_empty() {
        here(&format!("DELETE FROM ONLY {name} WHERE {chosen}"))?;
        let insert = format!(
            "INSERT INTO {name} ({0}) OVERRIDING SYSTEM VALUE SELECT {0} FROM unnest($1)",
            local.stored_columns
        );
        let reader = domain::Reader::new(local.array_type, -1)?;
        let checks: Vec<Check> = records(spi::query(UNVALIDATED, &[name])?)?;
        checks.iter().try_for_each(|check| here(&check.drop).map(drop))?;
        source.fetch(&format!("SELECT {text} FROM ONLY {name} WHERE {chosen}"), |rows| {
            role::run_as_owner(owner, || {
                spi::with_value(&insert, &reader, &rows.to_vec().to_text().unwrap_or_default())
            })
        })?;
        checks.iter().try_for_each(|check| here(&check.add).and_then(|_| here(&check.comment)).map(drop))?;
    }
    brought::set_version(subscription.id, local.oid.to_u32(), &both()?)
}

impl Remote {
    fn relation(&self) -> Relation<'_> {
        Relation { oid: self.oid, name: &self.name, schema: &self.schema }
    }
}

impl Source<'_> {
    fn query(&mut self, query: &str) -> Result<Vec<Row>> {
        self.definers.query(self.connection, self.remote.relation(), query)
    }

    /// TRUNCATE and REFRESH leave nothing for an older snapshot to see.
    fn version(&mut self, query: &str) -> Result<String> {
        let found = crate::row::first(self.query(query)?).value()?;
        let is_current = "SELECT relfilenode = pg_relation_filenode(oid) FROM pg_class WHERE oid = $1::regclass";
        if self.connection.one(is_current, &[&self.remote.name])?.flag() {
            return Ok(found);
        }
        let message = format!("{} was rewritten on the publisher while it was being read", self.remote.name);
        Err(Error::coded(Kind::Publisher, "40001", message))
    }

    /// `take` is called at least once.
    fn fetch(&mut self, query: &str, mut take: impl FnMut(&[&str]) -> Result) -> Result {
        let mut rows = self.definers.open(self.connection, self.remote.relation(), query, Fetch::Rows(FETCH))?;
        loop {
            take(&rows.iter().map(Row::text).collect::<Vec<_>>())?;
            if rows.len() < FETCH {
                return Ok(());
            }
            rows = self.connection.query(&Fetch::Rows(FETCH).statement(), &[])?;
        }
    }
}

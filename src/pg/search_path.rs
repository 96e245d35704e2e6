//! The search path under which a table's own code runs.
//!
//! Functions often name tables and other functions without their schemas, and nothing records the path that they expect.
//! So it has the places where those usually are. A schema in which another role may create is left out: that role could
//! otherwise have a function of its own called with the owner's rights.
use super::role::{self, Ownership};
use super::{hooks, spi};
use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

/// A change to a schema's rights is not announced as one to a table is.
const BELIEVED_FOR: Duration = Duration::from_secs(1);

const NARROW: &str = "pg_catalog, pg_temp";

const QUERY: &str = "SELECT concat_ws(', ', 'pg_catalog', string_agg(quote_ident(nspname), ', ' ORDER BY place, n.oid), 'pg_temp')
    FROM (
        SELECT oid, min(place) AS place FROM (
            SELECT to_regnamespace(name)::oid, place::integer - 1000
            FROM pg_db_role_setting, unnest(setconfig) setting, regexp_split_to_table(substr(setting, 13), ', *') WITH ORDINALITY listed (name, place)
            WHERE starts_with(setting, 'search_path=') AND name ~ '^([^\". ]+|\"[^\"]+\")$' AND name !~ '^[0-9-]' AND setrole IN (0, $1::oid)
              AND setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
            UNION ALL SELECT oid, CASE nspname WHEN 'public' THEN 2 ELSE 1 END FROM pg_namespace WHERE nspname IN ('public', pg_get_userbyid($1::oid))
            UNION ALL SELECT $2::oid, 3
            UNION ALL SELECT extnamespace, 4 FROM pg_extension) wanted (oid, place)
        GROUP BY oid) wanted, LATERAL (SELECT * FROM pg_namespace WHERE oid = wanted.oid OFFSET 0) n
    WHERE nspname NOT LIKE 'pg\\_%' AND nspname <> 'receiver' AND NOT EXISTS (
        SELECT FROM (SELECT nspowner UNION SELECT grantee FROM aclexplode(nspacl) WHERE privilege_type = 'CREATE') creator (role)
        WHERE CASE role WHEN 0 THEN true ELSE NOT pg_has_role(
            CASE role WHEN 'pg_database_owner'::regrole THEN (SELECT datdba FROM pg_database WHERE datname = current_database()) ELSE role END, $1::oid, 'MEMBER') END)";

#[derive(Default)]
struct Known {
    since: Option<(Instant, u64)>,
    paths: HashMap<Ownership, Rc<str>>,
}

pub(super) fn trusted(owner: Ownership) -> Rc<str> {
    thread_local!(static KNOWN: RefCell<Known> = RefCell::default());
    let version = hooks::catalog_changes();
    let known = KNOWN.with_borrow_mut(|known| {
        if known.since.is_none_or(|(at, seen)| seen != version || at.elapsed() > BELIEVED_FOR) {
            *known = Known { since: Some((Instant::now(), version)), paths: HashMap::new() };
        }
        known.paths.get(&owner).cloned()
    });
    known.unwrap_or_else(|| {
        let found = role::with_settings(&[("search_path", NARROW)], || spi::one(QUERY, &[&owner.role, &owner.schema]));
        let path: Rc<str> = found.as_ref().map_or(NARROW, |row| row.text()).into();
        KNOWN.with_borrow_mut(|known| known.paths.insert(owner, Rc::clone(&path)));
        path
    })
}

//! Runs schema statements: one at a time, with the right role, and on the record.
use super::guard::dependents;
use super::object::{Details, Object};
use super::pending::Pending;
use super::store::Store;
use super::{local, rights};
use crate::catalog::mapping::{self, Mapping};
use crate::catalog::subscription::Subscription;
use crate::catalog::{history, policy, roles};
use crate::error::{self, Error, Result};
use crate::pg::text::{Name, ident};
use crate::pg::{Oid, hooks, parser, report, role, spi, table, xact};
use crate::row::Row;
use crate::sqlstate;
use plan::Policy;
use stream::Lsn;

/// Every reader of a table queues behind a statement that waits for it. Autovacuum gives way after `deadlock_timeout`.
const BRIEF_WAIT: [(&str, &str); 2] = [("lock_timeout", "400ms"), ("deadlock_timeout", "100ms")];

/// A warning, such as that of version 18 about an MD5 password, is logged with the statement that it is about.
const UNLOGGED: [(&str, &str); 3] =
    [("log_min_messages", "panic"), ("client_min_messages", "error"), ("pg_stat_statements.track_utility", "off")];

#[derive(Clone, Copy)]
pub struct Ddl<'a> {
    pub subscription: &'a Subscription,
    /// Its place in the stream.
    pub lsn: Lsn,
}

impl Ddl<'_> {
    pub fn store(&self) -> Store {
        Store(self.subscription.id)
    }

    pub fn pending(&self) -> Pending {
        Pending(self.subscription.id)
    }

    /// Descriptions hold expressions from the publisher's users, so `role` is never more than the object's owner.
    pub fn run(&self, role: Oid, sql: &str) -> Result {
        self.run_at(role, "", sql)
    }

    /// As `run`, as the subscription's owner, for a statement that holds the expressions of another role.
    pub fn run_guarded(&self, sql: &str) -> Result {
        self.run_with(self.subscription.owner(), "", sql, &|| hooks::guarding_superuser(|| spi::dynamic(sql, &[])))
    }

    /// As `run`, as the subscription's owner, for a statement that may hold a password, and has no expression. `shown` stands in for it.
    pub fn run_secret(&self, sql: &str, shown: &str) -> Result {
        let run = || role::with_settings(&UNLOGGED, || role::outside_definer(|| spi::dynamic(sql, &[])));
        self.run_with(self.subscription.owner(), "", shown, &run)
    }

    fn run_at(&self, role: Oid, home: &str, sql: &str) -> Result {
        self.run_with(role, home, sql, &|| spi::dynamic(sql, &[]))
    }

    fn run_with(&self, role: Oid, home: &str, sql: &str, execute: &dyn Fn() -> Result<Vec<Row>>) -> Result {
        let owner = role::Ownership { role, schema: table::schema(home) };
        let run = || {
            if !parser::is_one_statement(sql) {
                return Err(Error::protocol("a description that is more than one statement"));
            }
            self.subscription.require_same_trust()?;
            if !role::can_become(self.subscription.owner(), role) {
                let hint =
                    format!("GRANT {} TO {}.", ident(&role::name(role)), ident(&role::name(self.subscription.owner())));
                return Err(Error::setup(
                    "the subscription's owner may not change the schema as this object's owner",
                    hint,
                ));
            }

            role::with_settings(&BRIEF_WAIT, || role::run_as_owner(owner, execute))
        };
        loop {
            match xact::subtransaction(run) {
                Ok(_) => return self.note(sql, "applied"),
                Err(error) if error.code == sqlstate::LOCK_NOT_AVAILABLE => {
                    return Err(lock_not_got(sql)?.during(format!("running {sql}")));
                }
                Err(error)
                    if error.code == sqlstate::INSUFFICIENT_PRIVILEGE
                        && self.subscription.owner_is_superuser
                        && reaches_others_children(role, sql)? =>
                {
                    return self.run_guarded(sql);
                }
                Err(error) if dependents::clear(*self, owner, sql, &error)? => {}
                Err(error) => return Err(error.during(format!("running {sql}"))),
            }
        }
    }

    /// As `run`, for a statement that makes something in the schema `home`.
    pub fn run_in(&self, role: Oid, home: &str, sql: &str) -> Result {
        self.run_referring(role, home, None, sql)
    }

    /// As `run_in`, for a statement that may make a foreign key to `referenced`.
    pub fn run_referring(&self, role: Oid, home: &str, referenced: Option<&str>, sql: &str) -> Result {
        rights::with_lent(self.subscription, role, home, referenced, || self.run_at(role, home, sql))
    }

    pub fn hand_over(&self, table: &Name, owner: Oid) -> Result {
        self.run(self.subscription.owner(), &format!("ALTER TABLE {table} OWNER TO {}", ident(&role::name(owner))))
    }

    pub fn ensure_schema(&self, schema: &str) -> Result {
        if spi::one("SELECT to_regnamespace(quote_ident($1)) IS NULL", &[&schema])?.flag() {
            self.run(self.subscription.owner(), &format!("CREATE SCHEMA {}", ident(schema)))?;
        }
        Ok(())
    }

    pub fn note(&self, statement: &str, outcome: &str) -> Result {
        history::record_statement(self.subscription.id, self.lsn, statement, outcome)
    }

    /// Undoes `work` if it fails for a reason that will not pass, and returns that reason.
    pub fn attempt(&self, work: impl FnOnce() -> Result) -> Result<Option<Error>> {
        match xact::subtransaction(work) {
            Err(error) if error.passes_by_itself() => Err(error),
            outcome => Ok(outcome.err()),
        }
    }

    /// For what rows can do without: if `work` fails, that is reported and the stream goes on.
    pub fn best_effort(&self, verb: &str, object: &Object, work: impl FnOnce() -> Result) -> Result {
        self.attempt(work)?.map_or(Ok(()), |error| self.give_up(verb, object, &error))
    }

    pub fn give_up(&self, verb: &str, object: &Object, error: &Error) -> Result {
        let what = format!("{} {}", object.word().to_lowercase(), object.name);
        let statement = error.context.as_deref().and_then(|context| context.strip_prefix("running "));
        let warning = Error::setup(
            format!("subscription \"{}\": {what} was not {verb}: {}", self.subscription.name, error.message),
            "See receiver.ddl_log.",
        );
        report::warning(&warning);
        self.note(statement.unwrap_or(&format!("-- {what}")), &format!("not {verb}: {}", error.message))
    }

    /// The local table of an object that is, or belongs to, a table.
    pub fn table_of(&self, object: &Object) -> Result<Name> {
        let name = object.table.as_ref().unwrap_or(&object.name);
        let given =
            if object.remote_schema.is_some() { None } else { mapping::given_name(self.subscription.id, name)? };
        Ok(given.unwrap_or_else(|| name.clone()))
    }

    /// The owner of the object's namesake here, if there is one.
    pub fn local_owner(&self, object: &Object) -> Result<Option<Oid>> {
        Ok(local::find(*self, object)?.map(|found| found.owner))
    }

    /// That of a local table, or of the published table whose partition it is.
    pub fn policy_of(&self, table: &Name) -> Result<Policy> {
        policy::of(&Mapping::of_local(self.subscription.id, table)?, table)
    }

    /// Who owns an object that is created here: the namesake of its owner on the publisher. If there is none it is
    /// made, unable to log in, since otherwise a plain user's expressions would run here as a superuser.
    pub fn new_owner(&self, object: &Object) -> Result<Oid> {
        let ours = self.subscription.owner();
        let Some(name) = &object.owner else { return Ok(ours) };
        if role::by_name(name).is_none() && self.subscription.owner_is_superuser {
            self.run(ours, &format!("CREATE ROLE {} NOLOGIN", ident(name)))?;
            roles::claim(self.subscription.id, name)?;
        }
        if self.subscription.owner_is_superuser {
            super::trust::require_no_superuser_namesake(self.subscription, name)?;
        }
        Ok(role::by_name(name).filter(|&role| role::can_become(ours, role)).unwrap_or(ours))
    }
}

/// Whether it alters a table of `role` that has a partition or child of another owner, as `OWNER TO` leaves them.
fn reaches_others_children(role: Oid, statement: &str) -> Result<bool> {
    let sql = "WITH RECURSIVE child (oid) AS (
            SELECT oid FROM pg_class WHERE relowner = $1::oid AND relhassubclass AND starts_with($2, 'ALTER TABLE ' || oid::regclass || ' ')
            UNION SELECT inhrelid FROM pg_inherits JOIN child ON inhparent = oid)
        SELECT bool_or(NOT pg_has_role($1::oid, relowner, 'USAGE')) FROM child JOIN pg_class USING (oid)";
    Ok(spi::one(sql, &[&role, &statement])?.flag())
}

fn lock_not_got(statement: &str) -> Result<Error> {
    let sql = "SELECT string_agg(DISTINCT pid::text, ', ') FROM pg_locks
        WHERE granted AND pid <> pg_backend_pid() AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
          AND strpos($1 || ' ', ' ' || coalesce(pg_partition_root(relation), relation::regclass) || ' ') > 0";
    let holders =
        spi::one(sql, &[&statement])?.get().map(|pids| format!(" held by process {pids}")).unwrap_or_default();
    Ok(Error::coded(
        error::Kind::Local,
        sqlstate::LOCK_NOT_AVAILABLE,
        format!("waiting for a lock{holders}, to change the schema"),
    )
    .hint("The change is tried again and again, and holds up other queries only briefly each time."))
}

/// The object as ALTER, DROP and COMMENT name it, after its kind's word.
pub fn reference(object: &Object) -> String {
    match &object.details {
        Details::Schema | Details::Extension => ident(&object.name.name),
        Details::Function { arguments, .. } => format!("{}({arguments})", object.name),
        Details::Other(other) => other.identity.clone(),
        _ => object.name.to_string(),
    }
}

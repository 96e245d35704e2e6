//! The subscription on the old server: one of this extension's if its database has that, and otherwise a built-in one.
//!
//! Before version 16 the built-in worker runs a table's code as the subscription's owner, which has to be a superuser only
//! while it is made. So it goes to a role of its own, which may write to the tables and do nothing else.
use super::name;
use crate::catalog::subscription::{self, Subscription};
use crate::error::{Error, Result};
use crate::pg::libpq::Connection;
use crate::pg::text::{self, Name, literal};
use crate::pg::{process, spi};
use crate::row::{Json, record, records};
use crate::sqlstate;
use std::collections::HashMap;
use std::time::Instant;

/// The tables whose owner is under their own row security. From version 16 the built-in worker acts as that.
pub const FORCED: &str = "SELECT c.oid FROM pg_class c JOIN pg_roles r ON r.oid = relowner
    WHERE relrowsecurity AND relforcerowsecurity AND NOT (rolsuper OR rolbypassrls)";

fn role_name(subscription: &Subscription) -> String {
    subscription::derived_name("receiver_back", &subscription.slot_name)
}

pub fn has_extension(old: &mut Connection) -> Result<bool> {
    // Any role could have made a function of that name.
    let sql = "SELECT has_function_privilege(objid, 'EXECUTE') FROM pg_extension e JOIN pg_depend ON (refclassid, refobjid, deptype) = (e.tableoid, e.oid, 'e')
        WHERE extname = 'pg_receiver' AND classid = 'pg_proc'::regclass AND objid = (SELECT to_regproc('receiver.subscribe'))
          AND EXISTS (SELECT FROM pg_settings WHERE name = 'pg_receiver.idle_time')";
    Ok(old.one(sql, &[])?.flag())
}

pub fn create(subscription: &Subscription, old: &mut Connection, conninfo: &str) -> Result {
    // The data of a COPY reaches no log, as a statement and its parameters may.
    old.query("CREATE TEMPORARY TABLE way_back (conninfo text)", &[])?;
    old.send("COPY pg_temp.way_back FROM STDIN", &[])?;
    old.await_copy()?;
    old.put_copy_data(&stream::copy::text_line([Some(&text::encode(conninfo)[..])]));
    old.end_copy();
    old.rows()?;
    subscribe(subscription, old).map_err(|error| match error.code.as_str() {
        sqlstate::INSUFFICIENT_PRIVILEGE => {
            error.hint("The role in the conninfo has to be a superuser there or, from version 16, a member of pg_create_subscription.")
        }
        _ if error.hint.is_some() && error.kind == crate::error::Kind::Setup => error,
        _ => error.hint("way_back is this database's conninfo, as the old server reaches it."),
    })
}

fn subscribe(subscription: &Subscription, old: &mut Connection) -> Result {
    let name = name(subscription);
    if has_extension(old)? {
        let subscribe = format!(
            "SELECT receiver.subscribe('{name}', %L, '{{{name}}}', create_slot => false, copy_data => false, follow_ddl => false, start => false)"
        );
        return old.query(&with_conninfo(&subscribe), &[]).map(drop);
    }
    let sql = format!(
        "SELECT current_setting('is_superuser')::boolean, EXISTS ({FORCED}),
             current_setting('max_logical_replication_workers')::integer >= 2 + (SELECT count(pid) FROM pg_stat_subscription)
             AND coalesce(current_setting('max_active_replication_origins', true), current_setting('max_replication_slots'))::integer
                 >= 2 + (SELECT count(*) FROM pg_replication_origin)"
    );
    record! { struct Old { is_superuser: bool, has_forced_security: bool, has_room: bool } }
    let Old { is_superuser, has_forced_security, has_room } = old.one(&sql, &[])?.read()?;
    if !has_room {
        return Err(Error::setup(
            "the old server has no room for a subscription and its copies",
            "There, raise max_logical_replication_workers and max_replication_slots (from 18, max_active_replication_origins), and restart.",
        ));
    }
    let major = old.server_major();
    let mut run = |sql: String| old.query(&sql, &[]).map(drop);
    // With streaming, the default from 18 on, rows that were rolled back to a savepoint may be applied.
    if !is_superuser {
        // A warning would be logged with the statement around it, so the one that has the conninfo does not connect.
        run(format!(
            "CREATE SUBSCRIPTION {name} CONNECTION 'password=none' PUBLICATION {name} WITH (connect = false, streaming = off, slot_name = '{name}')"
        ))?;
        return run(with_conninfo(&format!("ALTER SUBSCRIPTION {name} CONNECTION %L")));
    }
    let as_own_role = if major >= 16 && has_forced_security { ", run_as_owner, password_required = false" } else { "" };
    let create = format!(
        "CREATE SUBSCRIPTION {name} CONNECTION %L PUBLICATION {name} WITH (create_slot = false, copy_data = false, enabled = false, streaming = off{as_own_role})"
    );
    run(format!("SET LOCAL log_min_messages = panic; {}", with_conninfo(&create)))?;
    if major < 16 || has_forced_security {
        let role = role_name(subscription);
        run(format!(
            "CREATE ROLE {role} SUPERUSER LOGIN BYPASSRLS; ALTER SUBSCRIPTION {name} OWNER TO {role}; ALTER ROLE {role} NOSUPERUSER"
        ))?;
    }
    Ok(())
}

/// Runs `statement` with the conninfo for its `%L`. An error is raised anew, since its context would quote the statement.
fn with_conninfo(statement: &str) -> String {
    format!(
        "DO $$ BEGIN EXECUTE format({}, (TABLE pg_temp.way_back));
         EXCEPTION WHEN OTHERS OR query_canceled THEN RAISE USING ERRCODE = SQLSTATE, MESSAGE = SQLERRM; END $$",
        literal(statement)
    )
}

/// Has one that is not started take on the publication's tables, with no copy. It cannot read its slot meanwhile.
pub fn refresh_unstarted(subscription: &Subscription, old: &mut Connection) -> Result {
    let name = name(subscription);
    if has_extension(old)? {
        return Ok(());
    }
    // Only an enabled subscription looks its tables up.
    let statements = [
        format!(
            "ALTER SUBSCRIPTION {name} DISABLE; ALTER SUBSCRIPTION {name} SET (slot_name = 'pg_receiver_none'); ALTER SUBSCRIPTION {name} ENABLE"
        ),
        format!("ALTER SUBSCRIPTION {name} REFRESH PUBLICATION WITH (copy_data = false)"),
    ];
    let refreshed = statements.iter().try_for_each(|sql| old.query(sql, &[]).map(drop));
    old.query(&format!("ALTER SUBSCRIPTION {name} DISABLE"), &[])?;
    refreshed.map_err(|error| error.hint("way_back is this database's conninfo, as the old server reaches it."))
}

/// The tables that are new to it, `joined`, are copied.
pub fn refresh(subscription: &Subscription, old: &mut Connection, joined: &[String]) -> Result {
    let name = name(subscription);
    if is_built_in(subscription, old)? {
        return old.query(&format!("ALTER SUBSCRIPTION {name} REFRESH PUBLICATION"), &[]).map(drop);
    }
    // One of ours has begun with no copy, and so takes a new table as it is.
    old.query("SELECT receiver.wait($1, timeout => '20 s')", &[&name])?;
    old.query("SELECT receiver.resync($1, unnest($2::text[]))", &[&name, &joined.to_vec()]).map(drop)
}

pub fn disable(subscription: &Subscription, old: &mut Connection) -> Result {
    let name = name(subscription);
    match is_built_in(subscription, old)? {
        true => old.query(&format!("ALTER SUBSCRIPTION {name} DISABLE"), &[]),
        false => old.query("SELECT receiver.stop($1)", &[&name]),
    }
    .map(drop)
}

/// Has it go on from a slot that has been moved to `lsn`.
pub fn enable_at(subscription: &Subscription, old: &mut Connection, lsn: stream::Lsn) -> Result {
    if !is_built_in(subscription, old)? {
        old.query("SELECT receiver.alter($1, start_lsn => $2::pg_lsn)", &[&name(subscription), &lsn])?;
    }
    enable(subscription, old).and_then(|()| refresh(subscription, old, &[]))
}

pub fn enable(subscription: &Subscription, old: &mut Connection) -> Result {
    let name = name(subscription);
    match is_built_in(subscription, old)? {
        true => old.query(
            &format!("ALTER SUBSCRIPTION {name} SET (slot_name = '{name}'); ALTER SUBSCRIPTION {name} ENABLE"),
            &[],
        ),
        false => old.query("SELECT receiver.start($1)", &[&name]),
    }
    .map(drop)
}

fn is_built_in(subscription: &Subscription, old: &mut Connection) -> Result<bool> {
    let sql = "SELECT true FROM pg_subscription WHERE subname = $1::name AND subdbid = (SELECT oid FROM pg_database WHERE datname = current_database())";
    Ok(old.one(sql, &[&name(subscription)])?.flag())
}

pub fn exists(subscription: &Subscription, old: &mut Connection) -> Result<bool> {
    let ours = "SELECT true FROM receiver.status WHERE name = $1";
    Ok(is_built_in(subscription, old)? || has_extension(old)? && old.one(ours, &[&name(subscription)])?.flag())
}

/// The tables that a built-in subscription has taken on, and whether each has been copied. `None` for one of ours, which
/// looks its tables up by itself.
pub fn followed(subscription: &Subscription, old: &mut Connection) -> Result<Option<HashMap<Name, bool>>> {
    if !is_built_in(subscription, old)? {
        return Ok(None);
    }
    let sql = "SELECT json_build_object('schema', nspname, 'name', relname), srsubstate IN ('r', 's')
        FROM pg_subscription_rel JOIN pg_subscription s ON s.oid = srsubid JOIN pg_class c ON c.oid = srrelid JOIN pg_namespace n ON n.oid = relnamespace
        WHERE subname = $1::name";
    record! { struct Followed { name: Json<Name>, is_copied: bool } }
    let all: Vec<Followed> = records(old.query(sql, &[&name(subscription)])?)?;
    Ok(Some(all.into_iter().map(|table| (table.name.0, table.is_copied)).collect()))
}

/// Whether it has every table's rows, apart from those that are on their way in its stream.
pub fn has_copied_all(subscription: &Subscription, old: &mut Connection) -> Result<bool> {
    match followed(subscription, old)? {
        Some(tables) => Ok(tables.values().all(|is_copied| *is_copied)),
        None => Ok(old.one("SELECT receiver.wait($1, timeout => '5 s')", &[&name(subscription)])?.flag()),
    }
}

/// Lets the subscription's own role write to each table, if it has such a role.
pub fn grant(subscription: &Subscription, old: &mut Connection) -> Result {
    let sql = "WITH me AS (SELECT subowner AS role, rolname FROM pg_subscription JOIN pg_roles r ON r.oid = subowner WHERE rolname = $1::name),
        tables AS (SELECT oid FROM pg_class WHERE oid >= 16384 AND relkind = 'r' AND relpersistence = 'p'
                   AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = ('pg_class'::regclass, oid, 'e')))
        SELECT format('GRANT %s TO %I', right_on, rolname) FROM me, LATERAL (
            SELECT format('CONNECT ON DATABASE %I', current_database()) WHERE NOT has_database_privilege(role, current_database(), 'CONNECT')
            UNION SELECT 'USAGE ON SCHEMA ' || oid::regnamespace FROM pg_namespace
                  WHERE nspname !~ '^(pg_|_pg_receiver_fence|receiver_ddl_)' AND NOT has_schema_privilege(role, oid, 'USAGE')
            UNION SELECT 'SELECT, INSERT, UPDATE, DELETE, TRUNCATE ON ' || oid::regclass FROM tables
                  WHERE NOT EXISTS (SELECT FROM pg_shdepend WHERE (classid, objid, refobjid) = ('pg_class'::regclass, tables.oid, role)
                                    AND dbid = (SELECT oid FROM pg_database WHERE datname = current_database()))
            UNION SELECT 'EXECUTE ON FUNCTION ' || refobjid::regprocedure FROM pg_depend
                  WHERE CASE WHEN refclassid = 'pg_proc'::regclass AND classid = ANY ('{pg_class,pg_constraint,pg_attrdef}'::regclass[])
                             THEN NOT has_function_privilege(role, refobjid, 'EXECUTE') END) needed (right_on)";
    let grants = old.query(sql, &[&role_name(subscription)])?;
    for some in grants.chunks(200) {
        old.query(&some.iter().map(|grant| format!("{};", grant.text())).collect::<String>(), &[])?;
    }
    Ok(())
}

/// A table's copy that is making its slot here waits for this transaction, and DROP SUBSCRIPTION would wait for that slot.
fn end_copies(name: &str, old: &mut Connection) -> Result {
    let copying = "SELECT format('^pg_%s_sync_', subid), bool_or(relid IS NOT NULL)
        FROM pg_stat_subscription WHERE subname = $1::name GROUP BY subid";
    let end = "SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots WHERE slot_name ~ $1 AND active AND database = current_database()";
    record! { struct Copies { slots: String, are_running: bool } }
    let have_ended = || {
        let Copies { slots, are_running } = old.one(copying, &[&name])?.read()?;
        Ok((spi::latest(end, &[&slots])?.is_empty() && !are_running).then_some(()))
    };
    process::poll(Some(Instant::now() + super::LETTING_GO), have_ended).map(drop)
}

/// It leaves the slot. False if there was none.
pub fn remove(subscription: &Subscription, old: &mut Connection) -> Result<bool> {
    let name = name(subscription);
    if is_built_in(subscription, old)? {
        disable(subscription, old).and_then(|()| end_copies(&name, old))?;
        let sql = format!("ALTER SUBSCRIPTION {name} SET (slot_name = NONE); DROP SUBSCRIPTION {name}");
        return old.query(&sql, &[]).map(|_| true);
    }
    if !super::is_here(subscription)? || !has_extension(old)? {
        return Ok(false);
    }
    match old.query("SELECT receiver.unsubscribe($1, drop_slot => false)", &[&name]) {
        Err(error) if error.code == sqlstate::UNDEFINED_OBJECT => Ok(false),
        removed => removed.map(|_| true),
    }
}

pub fn remove_role(subscription: &Subscription, old: &mut Connection) -> Result {
    let role = role_name(subscription);
    let sql = "SELECT true FROM pg_roles r WHERE rolname = $1::name AND current_setting('is_superuser')::boolean
        AND NOT EXISTS (SELECT FROM pg_subscription WHERE subowner = r.oid)";
    if old.one(sql, &[&role])?.flag() {
        old.query(&format!("DROP OWNED BY {role}; DROP ROLE {role}"), &[])?;
    }
    Ok(())
}

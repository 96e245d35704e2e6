//! Acting as another role, and under other settings.
use super::{text, version};
use pgrx::pg_sys::{self as sys, Oid};

/// The superuser that `initdb` has made.
pub const BOOTSTRAP: Oid = Oid::from_u32(10);

/// The role that called a `SECURITY DEFINER` function.
pub fn caller() -> Oid {
    // SAFETY: reads a process variable.
    unsafe { sys::GetOuterUserId() }
}

pub fn current() -> Oid {
    // SAFETY: reads a process variable.
    unsafe { sys::GetUserId() }
}

pub fn by_name(name: &str) -> Option<Oid> {
    // SAFETY: a catalog look-up inside a transaction.
    Some(unsafe { sys::get_role_oid(text::to_c(name).as_ptr(), true) }).filter(|&role| role != Oid::INVALID)
}

pub fn name(role: Oid) -> String {
    // SAFETY: a catalog look-up inside a transaction.
    unsafe { text::from_c(sys::GetUserNameFromId(role, false)) }.unwrap_or_default()
}

pub fn is_superuser(role: Oid) -> bool {
    // SAFETY: a catalog look-up inside a transaction.
    unsafe { sys::superuser_arg(role) }
}

pub fn can_become(member: Oid, role: Oid) -> bool {
    // SAFETY: a catalog look-up inside a transaction.
    unsafe { version::can_become(member, role) }
}

/// Whether row security would keep the role to some of the table's rows.
pub fn is_under_row_security(role: Oid, table: Oid) -> bool {
    // SAFETY: catalog look-ups inside a transaction, which raise no error when asked in this way.
    unsafe { sys::check_enable_rls(table, role, true) == sys::CheckEnableRlsResult::RLS_ENABLED as i32 }
}

pub fn may_write(role: Oid, table: Oid) -> bool {
    let needed = [sys::ACL_SELECT, sys::ACL_INSERT, sys::ACL_UPDATE, sys::ACL_DELETE];
    // SAFETY: catalog look-ups inside a transaction.
    needed
        .iter()
        .all(|&right| unsafe { sys::pg_class_aclcheck(table, role, right as _) } == sys::AclResult::ACLCHECK_OK)
}

/// Runs `work` as `role`. Code that the role owns can neither regain our rights nor leave anything in the session.
pub fn run_as<T>(role: Oid, work: impl FnOnce() -> T) -> T {
    switch_to(role, &[("search_path", "pg_catalog, pg_temp")], work)
}

/// Whose a table is, and where.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Ownership {
    pub role: Oid,
    pub schema: Oid,
}

/// As `run_as`, for a table's own code, which may name other objects without their schemas.
pub fn run_as_owner<T>(owner: Ownership, work: impl FnOnce() -> T) -> T {
    switch_to(owner.role, &[("search_path", &super::search_path::trusted(owner))], work)
}

fn switch_to<T>(role: Oid, settings: &[(&str, &str)], work: impl FnOnce() -> T) -> T {
    let restriction = if is_superuser(role) { 0 } else { sys::SECURITY_RESTRICTED_OPERATION };
    let flags = (sys::SECURITY_LOCAL_USERID_CHANGE | sys::SECURITY_NOFORCE_RLS | restriction) as i32;
    let mut outer = Oid::INVALID;
    let mut outer_flags = 0;
    // SAFETY: as the server does for VACUUM and index builds. An abort restores the user.
    unsafe {
        sys::GetUserIdAndSecContext(&mut outer, &mut outer_flags);
        sys::SetUserIdAndSecContext(role, outer_flags | flags);
        let value = with_settings(settings, work);
        sys::SetUserIdAndSecContext(outer, outer_flags);
        value
    }
}

/// For a statement of ours that the server refuses inside a `SECURITY DEFINER` function, as it does any that names the
/// setting `role`. It must run no user's code.
pub fn outside_definer<T>(work: impl FnOnce() -> T) -> T {
    let mut user = Oid::INVALID;
    let mut flags = 0;
    // SAFETY: the user stays the same. An abort restores the flags.
    unsafe {
        sys::GetUserIdAndSecContext(&mut user, &mut flags);
        sys::SetUserIdAndSecContext(user, 0);
        let value = work();
        sys::SetUserIdAndSecContext(user, flags);
        value
    }
}

/// Makes those who bring roles take turns, in all databases, until the transaction ends. Nothing else takes this lock.
pub fn lock_roles() {
    // SAFETY: takes a lock, inside a transaction.
    unsafe { sys::LockSharedObject(sys::AuthIdRelationId, Oid::INVALID, 0, sys::ExclusiveLock as i32) }
}

/// Runs `work` under `settings`, then undoes them and any that it changed.
pub fn with_settings<T>(settings: &[(&str, &str)], work: impl FnOnce() -> T) -> T {
    // SAFETY: as the server does for a function's SET clause. An abort unwinds the level.
    unsafe {
        let level = sys::NewGUCNestLevel();
        for (name, value) in settings {
            let name = text::to_c(name);
            let value = text::to_c(value);
            let context = sys::GucContext::PGC_SUSET;
            let source = sys::GucSource::PGC_S_SESSION;
            let action = sys::GucAction::GUC_ACTION_SAVE;
            sys::set_config_option(name.as_ptr(), value.as_ptr(), context, source, action, true, 0, false);
        }
        let value = work();
        sys::AtEOXact_GUC(false, level);
        value
    }
}

/// Sets a setting for the life of the process.
///
/// `search_path` keeps the database's as its reset value, which the scripts of PostGIS add to and store.
pub fn pin_setting(name: &str, value: &str) {
    let source = if name == "search_path" { sys::GucSource::PGC_S_SESSION } else { sys::GucSource::PGC_S_OVERRIDE };
    let name = text::to_c(name);
    let value = text::to_c(value);
    // SAFETY: the server copies both strings.
    unsafe { sys::SetConfigOption(name.as_ptr(), value.as_ptr(), sys::GucContext::PGC_SUSET, source) }
}

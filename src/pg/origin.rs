//! Replication origins: a position on the publisher that commits with the data.
use super::{text, version};
use pgrx::pg_sys as sys;
use stream::Lsn;

pub type Id = sys::RepOriginId;

/// Finds or creates an origin.
pub fn ensure(name: &str) -> Id {
    let name = text::to_c(name);
    // SAFETY: catalog access inside a transaction.
    unsafe {
        match sys::replorigin_by_name(name.as_ptr(), true) {
            0 => sys::replorigin_create(name.as_ptr()),
            id => id,
        }
    }
}

pub fn name(id: Id) -> Option<String> {
    let mut name = std::ptr::null_mut();
    // SAFETY: a catalog look-up inside a transaction, of an ID that is neither of the two reserved ones.
    unsafe { (id != 0 && id != Id::MAX && sys::replorigin_by_oid(id, true, &mut name)).then(|| text::from_c(name))? }
}

/// Waits until no process uses it.
pub fn drop_named(name: &str) {
    // SAFETY: catalog access inside a transaction.
    unsafe { sys::replorigin_drop_by_name(text::to_c(name).as_ptr(), true, false) }
}

pub fn active() -> Option<Id> {
    // SAFETY: reads a process variable.
    Some(unsafe { sys::replorigin_session_origin }).filter(|&id| id != 0)
}

/// Marks what this process writes from now on as coming from `id`.
pub fn activate(id: Id) {
    if active() != Some(id) {
        deactivate();
        // SAFETY: no origin is set up.
        unsafe {
            version::origin_setup(id);
            sys::replorigin_session_origin = id;
        }
    }
}

pub fn deactivate() {
    if active().is_some() {
        clear_position();
        // SAFETY: an origin is set up.
        unsafe {
            sys::replorigin_session_origin = 0;
            sys::replorigin_session_reset();
        }
    }
}

/// The next commit stores `lsn`, and takes `time` as its timestamp unless that is zero.
pub fn set_position(lsn: Lsn, time: i64) {
    // SAFETY: writes process variables.
    unsafe { (sys::replorigin_session_origin_lsn, sys::replorigin_session_origin_timestamp) = (lsn.0, time) }
}

/// On some versions an abort stores the position too, so it must never be set during one.
pub fn clear_position() {
    set_position(Lsn::NONE, 0)
}

pub fn tracks_commit_times() -> bool {
    // SAFETY: reads a setting.
    unsafe { sys::track_commit_timestamp }
}

/// When a transaction committed and under which origin, while the server remembers.
pub fn commit_of(xid: u32) -> Option<(i64, Id)> {
    let mut time = 0;
    let mut origin = 0;
    // SAFETY: called only with tracking on, and with an ID read from a row.
    unsafe { sys::TransactionIdGetCommitTsData(xid.into(), &mut time, &mut origin) }.then_some((time, origin))
}

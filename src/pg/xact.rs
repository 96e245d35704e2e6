//! Transactions, snapshots and the local write-ahead log.
use super::report::catch;
use super::{guarded, text};
use crate::error::{Error, Kind, Result};
use pgrx::pg_sys as sys;
use std::cell::RefCell;
use std::convert::Infallible;
use std::rc::{Rc, Weak};
use std::sync::atomic::{AtomicU64, Ordering};
use stream::Lsn;

thread_local! {
    /// One for the transaction and each open subtransaction. In a user's session, nothing of ours outlives the call.
    static SCOPES: RefCell<Vec<Rc<()>>> = RefCell::default();
}

/// The transaction or subtransaction in which something was made, and with whose end the server takes it back.
pub(super) struct Scope(Weak<()>);

impl Scope {
    pub fn current() -> Scope {
        // SAFETY: reads a process variable.
        assert!(unsafe { !sys::CurTransactionContext.is_null() }, "no transaction is open");
        SCOPES.with_borrow_mut(|scopes| {
            scopes.resize_with(scopes.len().max(1), Rc::default);
            Scope(Rc::downgrade(&scopes[scopes.len() - 1]))
        })
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        self.0.strong_count() > 0
    }

    #[inline]
    pub fn check(&self) {
        assert!(self.is_open(), "something was used after the end of its transaction")
    }
}

pub fn begin() {
    // SAFETY: callers are background workers with no transaction open.
    unsafe {
        sys::SetCurrentStatementStartTimestamp();
        sys::StartTransactionCommand();
        sys::PushActiveSnapshot(sys::GetTransactionSnapshot());
    }
}

/// Returns the end of the latest commit record that this process wrote.
pub fn commit() -> Lsn {
    SCOPES.take();
    // SAFETY: pairs with `begin`.
    unsafe {
        sys::PopActiveSnapshot();
        sys::CommitTransactionCommand();
        sys::CurrentMemoryContext = sys::TopMemoryContext;
        Lsn(sys::XactLastCommitEnd)
    }
}

/// As `commit`, but prepares. Returns a position on disk that is past the PREPARE record.
pub fn prepare(gid: &str) -> Lsn {
    SCOPES.take();
    // SAFETY: pairs with `begin`. Only a transaction block can be prepared, so one is started first.
    unsafe {
        sys::PopActiveSnapshot();
        sys::BeginTransactionBlock();
        sys::CommitTransactionCommand();
        sys::PrepareTransactionBlock(text::to_c(gid).as_ptr());
        sys::CommitTransactionCommand();
        sys::CurrentMemoryContext = sys::TopMemoryContext;
    }
    flushed()
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Commit,
    Rollback,
}

/// COMMIT PREPARED or ROLLBACK PREPARED, with no transaction open.
pub fn finish_prepared(gid: &str, outcome: Outcome) -> Result {
    unsafe extern "C-unwind" {
        fn FinishPreparedTransaction(gid: *const std::ffi::c_char, commits: bool);
    }
    let gid = text::to_c(gid);
    transaction(|| {
        // SAFETY: in a transaction that does nothing else, as the statements are.
        unsafe { guarded!(FinishPreparedTransaction(gid.as_ptr(), outcome == Outcome::Commit)) };
        Ok(())
    })
}

/// Harmless with no transaction open.
pub fn abort() {
    SCOPES.take();
    super::origin::clear_position();
    // SAFETY: the server's own recovery from an error in a background worker.
    unsafe {
        sys::CurrentMemoryContext = sys::TopMemoryContext;
        sys::InterruptHoldoffCount += 1;
        sys::AbortOutOfAnyTransaction();
        sys::LWLockReleaseAll();
        sys::InterruptHoldoffCount = 0;
        sys::CurrentMemoryContext = sys::TopMemoryContext;
    }
}

/// As [`catch`], for work that may begin and end transactions. After an error, none is open.
pub fn attempt<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch(work).inspect_err(|_| abort())
}

pub fn transaction<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    attempt(|| {
        begin();
        let value = work()?;
        commit();
        Ok(value)
    })
}

/// Undoes `work` if it fails, and leaves the surrounding transaction usable.
pub fn subtransaction<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    // SAFETY: the sequence that PL/pgSQL uses for an exception block.
    unsafe {
        let context = sys::CurrentMemoryContext;
        let owner = sys::CurrentResourceOwner;
        sys::BeginInternalSubTransaction(std::ptr::null());
        sys::CurrentMemoryContext = context;
        SCOPES.with_borrow_mut(|scopes| scopes.push(Rc::default()));
        let outcome = catch(work);
        SCOPES.with_borrow_mut(Vec::pop);
        if outcome.is_ok() {
            sys::ReleaseCurrentSubTransaction()
        } else {
            sys::RollbackAndReleaseCurrentSubTransaction()
        }
        sys::CurrentMemoryContext = context;
        sys::CurrentResourceOwner = owner;
        outcome
    }
}

/// For work that only reads: its subtransaction is always rolled back.
pub fn without_keeping_locks<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let mut value = None;
    let undone = subtransaction::<Infallible>(|| {
        value = Some(work()?);
        Err(Error::new(Kind::Local, "rolled back on purpose"))
    });
    let Err(error) = undone;
    value.ok_or(error)
}

/// Runs `work` seeing all that has been written so far.
pub fn with_fresh_snapshot<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: inside a transaction, whose abort pops the snapshot if `work` fails.
    unsafe {
        sys::CommandCounterIncrement();
        sys::PushActiveSnapshot(sys::GetLatestSnapshot());
        let value = work();
        sys::PopActiveSnapshot();
        value
    }
}

pub fn fire_deferred_triggers() {
    // SAFETY: no query is in progress.
    unsafe { sys::AfterTriggerFireDeferred() }
}

/// Gives the transaction an ID, so that it writes a commit record.
pub fn assign_id() -> u32 {
    // SAFETY: inside a transaction.
    unsafe { sys::GetTopTransactionId() }.into()
}

/// The ID of the innermost subtransaction. [`is_current`] holds for it until it is rolled back, or the transaction ends.
pub fn innermost_id() -> u32 {
    // SAFETY: inside a transaction.
    unsafe { sys::GetCurrentTransactionId() }.into()
}

pub fn has_written() -> bool {
    // SAFETY: reads this process's own state.
    u32::from(unsafe { sys::GetTopTransactionIdIfAny() }) != 0
}

pub fn is_current(xid: u32) -> bool {
    // SAFETY: takes any ID.
    unsafe { sys::TransactionIdIsCurrentTransactionId(xid.into()) }
}

/// Waits through the lock manager, where the deadlock detector can see it.
pub fn wait_for(xid: u32) {
    // SAFETY: with no operation named, the relation and row are unused.
    unsafe { sys::XactLockTableWait(xid.into(), std::ptr::null_mut(), std::ptr::null_mut(), sys::XLTW_Oper::XLTW_None) }
}

pub fn keeps_one_snapshot() -> bool {
    // SAFETY: reads a process variable.
    unsafe { sys::XactIsoLevel >= sys::XACT_REPEATABLE_READ as i32 }
}

pub fn flushed() -> Lsn {
    // SAFETY: workers start only once recovery has ended.
    Lsn(unsafe { super::version::flush_pointer() })
}

/// How far the log is on the disks that `synchronous_standby_names` asks for. `None` if that is empty.
pub fn flushed_synchronously() -> Option<Lsn> {
    // SAFETY: the setting is a C string. The position is an aligned word in shared memory, which only moves forward.
    unsafe {
        (*sys::SyncRepStandbyNames != 0)
            .then(|| Lsn((&raw const (*sys::WalSndCtl).lsn[sys::SYNC_REP_WAIT_FLUSH as usize]).read_volatile()))
    }
}

pub fn flush_to(position: Lsn) {
    // SAFETY: the position is the end of a commit record.
    unsafe { sys::XLogFlush(position.0) }
}

/// Has the WAL writer take what this transaction has logged so far, once that is a fair amount. It is otherwise woken
/// only by a commit, and a large batch would write the log itself.
#[inline]
pub fn hand_off_log() {
    const STEP: u64 = 1 << 20;
    static HANDED_OFF: AtomicU64 = AtomicU64::new(0);
    // SAFETY: reads a process variable, which is zero or the end of a record, as at an asynchronous commit.
    unsafe {
        if sys::XactLastRecEnd >= HANDED_OFF.load(Ordering::Relaxed) + STEP {
            HANDED_OFF.store(sys::XactLastRecEnd, Ordering::Relaxed);
            sys::XLogSetAsyncXactLSN(sys::XactLastRecEnd);
        }
    }
}

/// The end of the latest commit record that this process wrote.
pub fn last_commit() -> Lsn {
    // SAFETY: reads a process variable.
    Lsn(unsafe { sys::XactLastCommitEnd })
}

/// Puts this process's commits on disk.
pub fn flush() {
    flush_to(last_commit())
}

/// Microseconds since 2000, as the replication protocol counts.
pub fn now() -> i64 {
    let since_1970 = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
    since_1970.as_micros() as i64 - 946_684_800_000_000
}

/// The ID of the current subtransaction, with its epoch.
pub fn current_id() -> u64 {
    // SAFETY: inside a transaction.
    unsafe { sys::GetCurrentFullTransactionId() }.value
}

pub fn is_open() -> bool {
    // SAFETY: it reads this process's own state.
    unsafe { sys::IsTransactionState() }
}

pub fn make_commit_synchronous() {
    // SAFETY: it sets a flag of the open transaction.
    unsafe { sys::ForceSyncCommit() }
}

pub fn is_read_only() -> bool {
    // SAFETY: reads a process variable.
    unsafe { sys::XactReadOnly }
}

/// For a transaction that is read-only by nothing but the default.
pub fn override_read_only_default() {
    // SAFETY: the next transaction sets the variable anew.
    unsafe { sys::XactReadOnly &= !sys::DefaultXactReadOnly || sys::RecoveryInProgress() }
}

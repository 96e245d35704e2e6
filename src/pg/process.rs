//! Background workers: starting them, being one, and waiting.
use super::{memory::Context, text, version};
use crate::error::{Error, Kind, Result};
use crate::sqlstate;
use pgrx::pg_sys as sys;
use std::cell::{Cell, RefCell};
use std::ffi::{c_char, c_int};
use std::time::{Duration, Instant};

unsafe extern "C-unwind" {
    fn die(signal: c_int);
    fn SignalHandlerForConfigReload(signal: c_int);
}

type ExitHook = Box<dyn FnOnce()>;

thread_local! {
    static EXIT_HOOKS: RefCell<Vec<ExitHook>> = RefCell::default();
    static RETIRING: Cell<bool> = const { Cell::new(false) };
}

fn describe(kind: &str, name: &str, orders: &str) -> sys::BackgroundWorker {
    let fill = |field: &mut [c_char], text: &str| {
        let room = field.len() - 1;
        field.iter_mut().zip(text::clip(&text::encode(text), room)).for_each(|(to, &from)| *to = from as c_char)
    };
    let mut worker = sys::BackgroundWorker {
        bgw_flags: (sys::BGWORKER_SHMEM_ACCESS | sys::BGWORKER_BACKEND_DATABASE_CONNECTION) as i32,
        bgw_start_time: sys::BgWorkerStartTime::BgWorkerStart_RecoveryFinished,
        bgw_restart_time: sys::BGW_NEVER_RESTART,
        ..Default::default()
    };
    fill(&mut worker.bgw_type, &format!("pg_receiver {kind}"));
    fill(&mut worker.bgw_name, format!("pg_receiver {kind} {name}").trim_end());
    fill(&mut worker.bgw_library_name, "pg_receiver");
    fill(&mut worker.bgw_function_name, "pg_receiver_main");
    fill(&mut worker.bgw_extra, orders);
    worker
}

/// Registers a worker that the postmaster keeps alive.
pub fn register(kind: &str, orders: &str) {
    let mut worker = sys::BackgroundWorker { bgw_restart_time: 1, ..describe(kind, "", orders) };
    // SAFETY: called while preloading; the server copies the description.
    unsafe { sys::RegisterBackgroundWorker(&mut worker) }
}

/// A worker that this process started.
pub struct Child(pub(super) *mut sys::BackgroundWorkerHandle);

impl Child {
    /// Its start and exit set this process's latch.
    pub fn spawn(kind: &str, name: &str, orders: &str) -> Result<Child> {
        let mut worker = sys::BackgroundWorker { bgw_notify_pid: pid(), ..describe(kind, name, orders) };
        let mut handle = std::ptr::null_mut();
        // SAFETY: the handle is allocated for the life of the process, and freed by `drop`.
        if unsafe { Context::top().run(|| sys::RegisterDynamicBackgroundWorker(&mut worker, &mut handle)) } {
            return Ok(Child(handle));
        }
        Err(Error::coded(Kind::Setup, sqlstate::CONFIGURATION_LIMIT_EXCEEDED, "no background worker slot is free")
            .hint("Raise max_worker_processes and restart the server, or stop another subscription."))
    }

    pub fn has_ended(&self) -> bool {
        // SAFETY: the handle is alive.
        unsafe { sys::GetBackgroundWorkerPid(self.0, &mut 0) == sys::BgwHandleStatus::BGWH_STOPPED }
    }

    /// Harmless once it has ended.
    pub fn terminate(&self) {
        // SAFETY: the handle is alive.
        unsafe { sys::TerminateBackgroundWorker(self.0) }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // SAFETY: allocated in `spawn`, and not used again.
        unsafe { sys::pfree(self.0.cast()) }
    }
}

/// Starts a worker, and hands `main` its orders.
///
/// # Safety
/// The server has just started this process as a background worker.
pub unsafe fn run_worker(main: fn(&str) -> Result) {
    // SAFETY: called by the server. `die` ends even a running statement, which the default handler does not do safely.
    unsafe {
        super::report::for_server(|| {
            version::pqsignal(libc::SIGTERM, die);
            version::pqsignal(libc::SIGHUP, SignalHandlerForConfigReload);
            sys::BackgroundWorkerUnblockSignals();
            main(&text::from_c((*sys::MyBgworkerEntry).bgw_extra.as_ptr()).unwrap_or_default())
        })
    }
}

/// Connects as the bootstrap superuser; with no database, to the shared catalogs alone.
pub fn connect(database: Option<u32>) {
    // SAFETY: called once, by a worker. Exit hooks run in reverse, so these precede the server's final abort.
    unsafe {
        sys::BackgroundWorkerInitializeConnectionByOid(database.unwrap_or(0).into(), sys::Oid::INVALID, 0);
        sys::CurrentMemoryContext = sys::TopMemoryContext;
        // An error in one of our hooks starts the exit anew, and the second call then runs the rest.
        sys::before_shmem_exit(Some(run_exit_hooks), 0.into());
        sys::before_shmem_exit(Some(run_exit_hooks), 0.into());
    }
}

/// Runs `hook` when this worker exits, however it does: FATAL runs no destructors.
pub fn at_exit(hook: impl FnOnce() + 'static) {
    EXIT_HOOKS.with_borrow_mut(|hooks| hooks.push(Box::new(hook)));
}

#[pgrx::pg_guard]
unsafe extern "C-unwind" fn run_exit_hooks(_code: c_int, _argument: sys::Datum) {
    // The transaction and the origin are released first, so that a successor finds them free.
    super::xact::abort();
    super::origin::deactivate();
    while let Some(hook) = EXIT_HOOKS.with_borrow_mut(Vec::pop) {
        hook()
    }
}

/// Asks for this process to be replaced, because it holds something that only its exit frees.
pub fn retire_soon() {
    RETIRING.set(true)
}

pub fn is_retiring() -> bool {
    RETIRING.get()
}

/// Exits as a FATAL error would.
#[cfg(feature = "failpoints")]
pub fn exit_for_restart() {
    // SAFETY: the server's ordinary exit.
    unsafe { sys::proc_exit(1) }
}

pub fn pid() -> i32 {
    // SAFETY: reads a process variable.
    unsafe { sys::MyProcPid }
}

pub fn wake(pid: i32) {
    // SAFETY: process entries are never freed, and a needless wake is harmless.
    unsafe {
        if let Some(process) = sys::BackendPidGetProc(pid).as_mut() {
            sys::SetLatch(&mut process.procLatch)
        }
    }
}

pub fn waits_for_lock(pid: i32) -> bool {
    const CLASS: u32 = 0xff00_0000;
    // SAFETY: process entries are never freed, and the server itself reads this word without a lock.
    unsafe {
        let process = sys::BackendPidGetProc(pid);
        !process.is_null() && (&raw const (*process).wait_event_info).read_volatile() & CLASS == sys::PG_WAIT_LOCK
    }
}

/// The caller knows that `pid` is a live worker of ours.
pub fn terminate(pid: i32) {
    if pid > 0 {
        // SAFETY: signals one process.
        unsafe { libc::kill(pid, libc::SIGTERM) };
    }
}

/// Acts on a pending termination or cancel.
#[inline]
pub fn check_interrupts() {
    pgrx::check_for_interrupts!();
}

/// Reads postgresql.conf again if asked to. Only between a worker's transactions.
pub fn reload_settings() {
    // SAFETY: as every server process does in its main loop.
    unsafe {
        if std::ptr::replace(&raw mut sys::ConfigReloadPending, 0) != 0 {
            sys::ProcessConfigFile(sys::GucContext::PGC_SIGHUP);
        }
    }
}

#[derive(Clone, Copy)]
pub enum Ready {
    Readable(i32),
    Writable(i32),
    Either(i32),
}

/// Sleeps until the latch is set, the socket is ready or the time is up. True if the socket is ready.
pub fn wait(socket: Option<Ready>, timeout: Duration) -> bool {
    let (events, socket) = match socket {
        None => (0, -1),
        Some(Ready::Readable(socket)) => (sys::WL_SOCKET_READABLE, socket),
        Some(Ready::Writable(socket)) => (sys::WL_SOCKET_WRITEABLE, socket),
        Some(Ready::Either(socket)) => (sys::WL_SOCKET_READABLE | sys::WL_SOCKET_WRITEABLE, socket),
    };
    let wanted = (events | sys::WL_LATCH_SET | sys::WL_TIMEOUT | sys::WL_EXIT_ON_PM_DEATH) as i32;
    let milliseconds = timeout.as_micros().div_ceil(1000).min(3_600_000) as i64;
    check_interrupts();
    // SAFETY: the latch is this process's own.
    let happened = unsafe {
        let happened = match socket {
            -1 => sys::WaitLatch(sys::MyLatch, wanted & !events as i32, milliseconds, sys::PG_WAIT_EXTENSION),
            _ => sys::WaitLatchOrSocket(sys::MyLatch, wanted, socket, milliseconds, sys::PG_WAIT_EXTENSION),
        };
        sys::ResetLatch(sys::MyLatch);
        happened
    };
    check_interrupts();
    happened as u32 & events != 0
}

/// As `wait` with no socket, but also for less than the whole milliseconds that the latch counts in.
pub fn nap(time: Duration) {
    if time < Duration::from_millis(1) {
        std::thread::sleep(time);
        wait(None, Duration::ZERO);
    } else {
        wait(None, time);
    }
}

/// Asks until there is an answer, or until `deadline`.
pub fn poll<T>(deadline: Option<Instant>, ask: impl FnMut() -> Result<Option<T>>) -> Result<Option<T>> {
    poll_resting(deadline, ask, |time| _ = wait(None, time))
}

/// As `poll`, with `rest` between the questions.
pub fn poll_resting<T>(
    deadline: Option<Instant>,
    mut ask: impl FnMut() -> Result<Option<T>>,
    rest: impl Fn(Duration),
) -> Result<Option<T>> {
    let began = Instant::now();
    loop {
        let answer = ask()?;
        if answer.is_some() || deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            return Ok(answer);
        }
        rest(crate::background::pause_after(began.elapsed()));
    }
}

/// Shows what a worker is doing, in `pg_stat_activity` and in its title.
pub fn show_activity(doing: &str, busy: bool) {
    let doing = text::to_c(doing);
    let state = if busy { sys::BackendState::STATE_RUNNING } else { sys::BackendState::STATE_IDLE };
    // SAFETY: the server copies the string.
    unsafe {
        sys::pgstat_report_activity(state, doing.as_ptr());
        sys::set_ps_display(doing.as_ptr());
    }
}

/// Hands table statistics to the server, or autovacuum would never come. Only between transactions.
pub fn report_statistics(force: bool) {
    // SAFETY: no transaction is open.
    unsafe { sys::pgstat_report_stat(force) };
}

/// `work` must not call the server. It gets no signals, since the server's handlers have to run on the main thread.
pub(super) fn spawn_thread(work: impl FnOnce() + Send + 'static) -> std::io::Result<std::thread::JoinHandle<()>> {
    // SAFETY: the sets are initialised before they are read, and the mask, which the thread inherits, is restored.
    unsafe {
        let mut all = std::mem::zeroed();
        let mut before = std::mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let thread = std::thread::Builder::new().stack_size(256 << 10).spawn(work);
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        thread
    }
}

/// What this process has had the kernel read from a disk, as opposed to its cache, whether it waited for that or not.
pub fn bytes_read() -> u64 {
    // SAFETY: the structure is plain numbers, which the call fills in.
    let usage = unsafe {
        let mut usage = std::mem::zeroed::<libc::rusage>();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        usage
    };
    usage.ru_inblock as u64 * 512
}

/// The databases that take connections.
pub fn databases() -> Vec<(u32, String)> {
    let mut found = Vec::new();
    // SAFETY: pg_database is the one catalog that a process with no database may scan.
    unsafe {
        let catalog = sys::table_open(sys::DatabaseRelationId, sys::AccessShareLock as i32);
        let scan = sys::table_beginscan_catalog(catalog, 0, std::ptr::null_mut());
        while let Some(row) = sys::heap_getnext(scan, sys::ScanDirection::ForwardScanDirection).as_mut() {
            let database = &*sys::GETSTRUCT(row).cast::<sys::FormData_pg_database>();
            let half_dropped = database.datconnlimit == -2;
            if database.datallowconn && !half_dropped {
                found.push((database.oid.into(), text::from_c(database.datname.data.as_ptr()).unwrap_or_default()));
            }
        }
        sys::table_endscan(scan);
        sys::table_close(catalog, sys::AccessShareLock as i32);
    }
    found
}

/// Dies as `kill -9` would have it.
#[cfg(feature = "failpoints")]
pub fn crash() {
    // SAFETY: signals this process.
    unsafe { libc::kill(pid(), libc::SIGKILL) };
}

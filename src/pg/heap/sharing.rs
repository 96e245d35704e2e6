//! Shares the sorted entries of several indexes with the server's parallel workers, as VACUUM shares indexes.
//!
//! The invariant: each index is claimed by one process, and all have finished or failed before the caller goes on. The
//! workers are in the caller's transaction. They get only indexes that refuse nothing and run no user's code.
use super::entries::MOST_COLUMNS;
use crate::pg::memory::Arena;
use crate::pg::{process, report};
use pgrx::pg_sys::{self as sys, Datum, Oid};
use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

/// A worker takes as long to start as a few thousand entries take to make.
pub const ENTRIES_A_WORKER: usize = 10_000;
/// In case it was the workers that failed.
const REST_AFTER_ERROR: Duration = Duration::from_secs(600);
const KEY: u64 = 1;

thread_local! {
    static UNFINISHED_SINCE: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// One index's entries, which start at this word of all.
#[derive(Clone, Copy)]
#[repr(C)]
struct Job {
    index: Oid,
    start: usize,
    entries: usize,
}

/// In shared memory it is followed by the jobs, and those by the entries.
#[repr(C)]
struct Header {
    table: Oid,
    jobs: usize,
    next: AtomicUsize,
}

#[derive(Default)]
pub struct Shared {
    jobs: Vec<Job>,
    words: Vec<u64>,
}

/// How many workers may be asked for now.
pub fn available_workers() -> usize {
    // SAFETY: reads process variables.
    let is_possible =
        unsafe { !sys::MyBgworkerEntry.is_null() && sys::ActiveSnapshotSet() && !sys::IsInParallelMode() };
    let is_resting = UNFINISHED_SINCE.get().is_some_and(|since| since.elapsed() < REST_AFTER_ERROR);
    // SAFETY: reads a setting.
    if is_possible && !is_resting { unsafe { sys::max_parallel_maintenance_workers as usize } } else { 0 }
}

fn words_of(entry: &sys::IndexTupleData) -> usize {
    usize::from(entry.t_info & sys::INDEX_SIZE_MASK as u16).div_ceil(size_of::<u64>())
}

impl Shared {
    /// # Safety
    /// The sort has been performed, and holds entries of `index`.
    pub unsafe fn add(&mut self, index: Oid, sort: *mut sys::Tuplesortstate) {
        let mut job = Job { index, start: self.words.len(), entries: 0 };
        // SAFETY: an entry is aligned, and padded to whole words.
        unsafe {
            while let Some(entry) = sys::tuplesort_getindextuple(sort, true).as_ref() {
                self.words.extend(std::slice::from_raw_parts(std::ptr::from_ref(entry).cast::<u64>(), words_of(entry)));
                job.entries += 1;
            }
        }
        self.jobs.push(job);
    }

    /// Makes the entries with up to so many workers, joining them after `own_work`.
    ///
    /// # Safety
    /// The indexes are those of `table`, all are locked for writing, and [`available_workers`] has allowed it.
    pub unsafe fn run(self, table: Oid, workers: usize, own_work: impl FnOnce()) {
        let size = size_of::<Header>() + size_of_val(&self.jobs[..]) + size_of_val(&self.words[..]);
        UNFINISHED_SINCE.set(Some(Instant::now()));
        // SAFETY: the steps of a parallel index build. After an error, the abort ends the workers and parallel mode.
        unsafe {
            sys::EnterParallelMode();
            let context =
                sys::CreateParallelContext(c"pg_receiver".as_ptr(), c"pg_receiver_entries".as_ptr(), workers as i32);
            (*context).estimator.space_for_chunks += size.next_multiple_of(sys::ALIGNOF_BUFFER as usize);
            (*context).estimator.number_of_keys += 1;
            sys::InitializeParallelDSM(context);
            let header = sys::shm_toc_allocate((*context).toc, size).cast::<Header>();
            header.write(Header { table, jobs: self.jobs.len(), next: AtomicUsize::new(0) });
            let jobs = header.add(1).cast::<Job>();
            jobs.copy_from_nonoverlapping(self.jobs.as_ptr(), self.jobs.len());
            jobs.add(self.jobs.len()).cast::<u64>().copy_from_nonoverlapping(self.words.as_ptr(), self.words.len());
            drop(self);
            sys::shm_toc_insert((*context).toc, KEY, header.cast());
            sys::LaunchParallelWorkers(context);
            own_work();
            take_jobs(header);
            sys::WaitForParallelWorkersToFinish(context);
            sys::DestroyParallelContext(context);
            sys::ExitParallelMode();
        }
        UNFINISHED_SINCE.set(None);
    }
}

/// # Safety
/// `run` has laid out `header` and what follows it.
unsafe fn take_jobs(header: *mut Header) {
    let lock = sys::RowExclusiveLock as i32;
    let mut values = [Datum::from(0); MOST_COLUMNS];
    let mut nulls = [false; MOST_COLUMNS];
    let values = values.as_mut_ptr();
    let nulls = nulls.as_mut_ptr();
    let mut memory = Arena::create();
    // SAFETY: each job has that many entries of its index. A B-tree does not look at the `IndexInfo`.
    unsafe {
        let jobs = std::slice::from_raw_parts(header.add(1).cast::<Job>(), (*header).jobs);
        let words = header.add(1).cast::<Job>().add(jobs.len()).cast::<u64>();
        let table = sys::table_open((*header).table, lock);
        while let Some(job) = jobs.get((*header).next.fetch_add(1, Ordering::Relaxed)) {
            let index = sys::index_open(job.index, lock);
            let mut next = words.add(job.start);
            for _ in 0..job.entries {
                process::check_interrupts();
                let entry = &mut *next.cast::<sys::IndexTupleData>();
                let check = sys::IndexUniqueCheck::UNIQUE_CHECK_NO;
                next = next.add(words_of(entry));
                sys::index_deform_tuple(entry, (*index).rd_att, values, nulls);
                let info = std::ptr::null_mut();
                memory.run_and_reset(|| {
                    sys::index_insert(index, values, nulls, &mut entry.t_tid, table, check, false, info)
                });
            }
            sys::index_close(index, lock);
        }
        sys::table_close(table, lock);
    }
}

/// Where a parallel worker starts.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn pg_receiver_entries(_: *mut sys::dsm_segment, contents: *mut sys::shm_toc) {
    // SAFETY: called by the server, with the segment that `run` has filled.
    unsafe {
        report::for_server(|| {
            take_jobs(sys::shm_toc_lookup(contents, KEY, false).cast());
            Ok(())
        })
    }
}

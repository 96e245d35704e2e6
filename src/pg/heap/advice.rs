//! Has the kernel start reading pages. Each request costs about as much as writing a row, so a thread makes long lists of
//! them while the worker goes on. That thread touches files alone, never the server.
use crate::pg::process;
use pgrx::pg_sys::{self as sys, BlockNumber};
use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::sync::mpsc::{SyncSender, sync_channel};

/// Fewer are not worth waking the thread for.
const FEWEST_FOR_THREAD: usize = 64;
const MOST_LISTS: usize = 32;

struct Pages {
    /// The relation's first file, from the data directory.
    path: OsString,
    blocks: Vec<BlockNumber>,
}

thread_local! {
    static THREAD: Option<SyncSender<Pages>> = {
        let (sender, lists) = sync_channel::<Pages>(MOST_LISTS);
        let serve = move || lists.iter().for_each(advise);
        process::spawn_thread(serve).ok().map(|_| sender)
    };
}

fn advise(Pages { path, blocks }: Pages) {
    // One file at a time: the server counts its descriptors, and spares only a few.
    for within in blocks.chunk_by(|a, b| a / sys::RELSEG_SIZE == b / sys::RELSEG_SIZE) {
        let mut path = path.clone();
        if within[0] >= sys::RELSEG_SIZE {
            path.push(format!(".{}", within[0] / sys::RELSEG_SIZE));
        }
        let Ok(file) = File::open(path) else { continue };
        for block in within {
            let offset = i64::from(block % sys::RELSEG_SIZE) * i64::from(sys::BLCKSZ);
            // SAFETY: only advice, on an open file.
            unsafe { libc::posix_fadvise(file.as_raw_fd(), offset, sys::BLCKSZ.into(), libc::POSIX_FADV_WILLNEED) };
        }
    }
}

/// `blocks` come in the order in which they will be needed.
///
/// # Safety
/// The relation is open, and has these blocks.
pub unsafe fn ask_for(relation: sys::Relation, mut blocks: Vec<BlockNumber>) {
    let mut seen = HashSet::new();
    // SAFETY: by the contract.
    unsafe {
        blocks.retain(|&block| seen.insert(block) && !is_buffered(relation, block));
        if blocks.len() >= FEWEST_FOR_THREAD && !sys::MyBgworkerEntry.is_null() {
            let path =
                sys::OidFunctionCall1Coll(sys::F_PG_RELATION_FILEPATH.into(), 0.into(), (*relation).rd_id.into());
            let path = OsString::from_vec(pgrx::varlena_to_byte_slice(path.cast_mut_ptr()).to_vec());
            let pages = Pages { path, blocks: blocks.clone() };
            if THREAD.with(|thread| thread.as_ref().is_some_and(|thread| thread.try_send(pages).is_ok())) {
                return;
            }
        }
        for block in blocks {
            process::check_interrupts();
            sys::PrefetchBuffer(relation, sys::ForkNumber::MAIN_FORKNUM, block);
        }
    }
}

/// The first half of `PrefetchBuffer`.
///
/// # Safety
/// The relation is open.
unsafe fn is_buffered(relation: sys::Relation, block: BlockNumber) -> bool {
    // SAFETY: in every version a relation starts with the three numbers of its file, and a tag has those, a fork and a block.
    unsafe {
        let [space, database, file] = relation.cast::<[u32; 3]>().read();
        let mut tag: sys::BufferTag = std::mem::transmute([space, database, file, 0, block]);
        let hash = sys::BufTableHashCode(&mut tag);
        let partition = sys::BUFFER_MAPPING_LWLOCK_OFFSET + hash % sys::NUM_BUFFER_PARTITIONS;
        let lock = sys::MainLWLockArray.add(partition as usize).cast::<sys::LWLock>();
        sys::LWLockAcquire(lock, sys::LWLockMode::LW_SHARED);
        let buffer = sys::BufTableLookup(&mut tag, hash);
        sys::LWLockRelease(lock);
        buffer >= 0
    }
}

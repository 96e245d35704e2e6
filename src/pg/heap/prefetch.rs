//! Tells the kernel which pages a run of changes is about to need, so that it reads them side by side.
//!
//! Each B-tree is descended a level at a time for all keys together. The invariant: all of this is a hint. No page is
//! held while the next is read, so one may have split or been emptied since, which costs at worst a needless read.
use super::advice::ask_for;
use crate::pg::memory::Arena;
use crate::pg::{guarded, process};
use pgrx::pg_sys::{self as sys, BlockNumber, Datum};

/// The start of the server's `BTScanInsertData`, for which pgrx has no binding.
#[repr(C)]
struct SearchKey {
    flags: [bool; 5],
    place: *mut sys::ItemPointerData,
    width: i32,
}

/// `BTPageOpaqueData`. Like `Meta`, it is part of the format on disk.
#[repr(C)]
struct Trailer {
    left: BlockNumber,
    right: BlockNumber,
    level: u32,
    flags: u16,
    cycle: u16,
}

/// The start of `BTMetaPageData`.
#[repr(C)]
struct Meta {
    magic_and_version: [u32; 2],
    true_root_and_level: [u32; 2],
    root: BlockNumber,
    level: u32,
}

/// `BTP_DELETED`, `BTP_META` and `BTP_HALF_DEAD`.
const HOLDS_NO_ENTRIES: u16 = 4 | 8 | 16;
/// `INDEX_ALT_TID_MASK`: in a leaf, the entry lists several rows.
const IS_LIST: u16 = 0x2000;
/// Of the entries that a key has, most being old versions of its row.
const MOST_ROWS_A_KEY: usize = 4;

unsafe extern "C-unwind" {
    fn _bt_mkscankey(index: sys::Relation, entry: sys::IndexTuple) -> *mut SearchKey;
    fn _bt_compare(index: sys::Relation, key: *mut SearchKey, page: sys::Page, offset: u16) -> i32;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// To find a row by this many leading columns.
    Search(usize),
    NewEntry,
}

struct Probe {
    key: *mut SearchKey,
    purpose: Purpose,
    block: BlockNumber,
    /// The offsets by which it has come there, which put the pages of a level in key order.
    path: u64,
}

pub(super) struct Prefetch {
    memory: Arena,
    indexes: Vec<(sys::Relation, Vec<Probe>)>,
}

impl Prefetch {
    pub fn new() -> Prefetch {
        Prefetch { memory: Arena::create(), indexes: Vec::new() }
    }

    /// # Safety
    /// `index` is a B-tree that stays open for as long as this lasts, and the arrays hold an entry of it.
    pub unsafe fn add(&mut self, index: sys::Relation, values: &mut [Datum], nulls: &mut [bool], purpose: Purpose) {
        // SAFETY: the key points into the entry, and both are in our memory.
        let key = self.memory.context().run(|| unsafe {
            let entry = sys::index_form_tuple((*index).rd_att, values.as_mut_ptr(), nulls.as_mut_ptr());
            // Among equal keys, a new row usually comes last.
            pgrx::itemptr::item_pointer_set_all(&mut (*entry).t_tid, sys::InvalidBlockNumber - 1, 1);
            let key = guarded!(_bt_mkscankey(index, entry));
            if let Purpose::Search(width) = purpose {
                (*key).place = std::ptr::null_mut();
                (*key).width = width as i32;
            }
            key
        });
        let probe = Probe { key, purpose, block: 0, path: 0 };
        match self.indexes.iter_mut().find(|(known, _)| *known == index) {
            Some((_, probes)) => probes.push(probe),
            None => self.indexes.push((index, vec![probe])),
        }
    }

    /// Reads the inner pages, and asks for the leaves.
    pub fn ask_for_leaves(&mut self) {
        self.memory.context();
        for (index, probes) in &mut self.indexes {
            // SAFETY: a B-tree starts with its meta page, and an inner page's entries hold their children's numbers.
            unsafe {
                let Meta { root, level, .. } =
                    with_page(*index, 0, |page| sys::PageGetContents(page).cast::<Meta>().read());
                probes.retain(|_| root != 0);
                probes.iter_mut().for_each(|probe| probe.block = root);
                for level in (1..=level).rev() {
                    visit(*index, level, probes, |probe, node| {
                        let below = node.first_not_before(probe.key).max(node.first + 1) - 1;
                        probe.block = pgrx::itemptr::item_pointer_get_block_number_no_check(node.entry(below).t_tid);
                        probe.path = probe.path << 11 | u64::from(below);
                    });
                    probes.sort_by_key(|probe| (probe.path, probe.block));
                    ask_for(*index, probes.iter().map(|probe| probe.block).collect());
                }
            }
        }
    }

    /// Reads the leaves of the searches, and asks for the pages of `heap` that they point to.
    ///
    /// # Safety
    /// `heap` is the indexes' table, and this comes after `ask_for_leaves`.
    pub unsafe fn ask_for_rows(mut self, heap: sys::Relation) {
        self.memory.context();
        let mut blocks = Vec::new();
        for (index, probes) in &mut self.indexes {
            probes.retain(|probe| probe.purpose != Purpose::NewEntry);
            // SAFETY: the offsets are within the leaf.
            unsafe {
                visit(*index, 0, probes, |probe, node| {
                    let equal = (node.first_not_before(probe.key)..=node.last).take(MOST_ROWS_A_KEY);
                    let equal = equal.take_while(|&offset| node.compare(probe.key, offset) == 0);
                    blocks.extend(equal.map(|offset| latest_block(node.entry(offset))));
                })
            }
        }
        // SAFETY: by the contract.
        unsafe { ask_for(heap, blocks) }
    }
}

/// A locked page of a B-tree, with the offsets of its entries.
struct Node {
    index: sys::Relation,
    page: sys::Page,
    first: u16,
    last: u16,
}

/// Each takes a key of the index, or an offset within the page.
#[allow(clippy::missing_safety_doc, unsafe_op_in_unsafe_fn)]
impl Node {
    unsafe fn entry(&self, offset: u16) -> &sys::IndexTupleData {
        &*sys::PageGetItem(self.page, sys::PageGetItemId(self.page, offset)).cast()
    }

    unsafe fn compare(&self, key: *mut SearchKey, offset: u16) -> i32 {
        guarded!(_bt_compare(self.index, key, self.page, offset))
    }

    unsafe fn first_not_before(&self, key: *mut SearchKey) -> u16 {
        let mut low = self.first;
        let mut high = self.last + 1;
        while low < high {
            let middle = low.midpoint(high);
            if self.compare(key, middle) > 0 { low = middle + 1 } else { high = middle }
        }
        low
    }
}

/// Shows each probe the page that it has come to, and drops it if that is no longer one of this level.
///
/// # Safety
/// The probes are at blocks of this B-tree.
unsafe fn visit(index: sys::Relation, level: u32, probes: &mut Vec<Probe>, mut look: impl FnMut(&mut Probe, &Node)) {
    for alike in probes.chunk_by_mut(|a, b| a.block == b.block).flat_map(|all| all.chunks_mut(256)) {
        process::check_interrupts();
        // SAFETY: the trailer is read only from a page that has one.
        unsafe {
            with_page(index, alike[0].block, |page| {
                let has_trailer =
                    !sys::PageIsNew(page) && sys::PageGetSpecialSize(page) as usize == size_of::<Trailer>();
                let trailer =
                    has_trailer.then(|| &*page.add(sys::BLCKSZ as usize - size_of::<Trailer>()).cast::<Trailer>());
                let trailer = trailer.filter(|trailer| trailer.level == level && trailer.flags & HOLDS_NO_ENTRIES == 0);
                // All but the rightmost page start with their upper bound.
                let first = trailer.map(|trailer| if trailer.right == 0 { 1 } else { 2 });
                let node = first.map(|first| Node { index, page, first, last: sys::PageGetMaxOffsetNumber(page) });
                match node.filter(|node| node.first <= node.last) {
                    Some(node) => alike.iter_mut().for_each(|probe| look(probe, &node)),
                    None => alike.iter_mut().for_each(|probe| probe.block = 0),
                }
            })
        }
    }
    probes.retain(|probe| probe.block != 0);
}

/// # Safety
/// The open relation has this block. After an error, the abort releases it.
unsafe fn with_page<T>(relation: sys::Relation, block: BlockNumber, read: impl FnOnce(sys::Page) -> T) -> T {
    // SAFETY: the page is pinned and locked while it is read.
    unsafe {
        let buffer = sys::ReadBuffer(relation, block);
        sys::LockBuffer(buffer, sys::BUFFER_LOCK_SHARE as i32);
        let value = read(sys::BufferGetPage(buffer));
        sys::UnlockReleaseBuffer(buffer);
        value
    }
}

/// # Safety
/// `entry` is in a leaf.
unsafe fn latest_block(entry: &sys::IndexTupleData) -> BlockNumber {
    // SAFETY: a list's own place holds where in the entry it starts, and how long it is.
    unsafe {
        let own = pgrx::itemptr::item_pointer_get_block_number_no_check(entry.t_tid);
        if entry.t_info & IS_LIST == 0 {
            return own;
        }
        let list = std::ptr::from_ref(entry).byte_add(own as usize).cast::<sys::ItemPointerData>();
        pgrx::itemptr::item_pointer_get_block_number_no_check(*list.add(usize::from(entry.t_tid.ip_posid & 0xfff) - 1))
    }
}

//! Finds the row that a change is about.
//!
//! The search sees uncommitted rows and waits for their writers, as the server's own apply worker does. What an index
//! cannot settle is first compared by identity: some types have no equality, and others call values equal that a reader
//! can tell apart, such as 1.0 and 1.00. Only if no row is identical does one count that is equal, by its column's type
//! and collation.
use super::entries::MOST_COLUMNS;
use super::key_hash::KeyHash;
use super::prefetch::{Prefetch, Purpose};
use crate::pg::erase::Place;
use crate::pg::table::{Attribute, Index, Table};
use crate::pg::values::Slot;
use crate::pg::{codec, guarded, process, version, xact};
use pgrx::pg_sys::{self as sys, Datum};
use std::ffi::c_int;
use std::ptr::null_mut;

unsafe extern "C-unwind" {
    fn datum_image_eq(a: Datum, b: Datum, by_value: bool, length: c_int) -> bool;
}

const FORWARD: sys::ScanDirection::Type = sys::ScanDirection::ForwardScanDirection;

/// The values of a row of the table's root.
pub(super) type Key<'a> = &'a [Option<Datum>];

/// A key column: where it is in this table, and where in the values that are searched for.
#[derive(Clone, Copy)]
pub struct KeyColumn {
    pub here: usize,
    pub given: usize,
}

/// What a change's key is known to be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum KeyKind {
    /// No two rows of the publisher have it, and it holds no NULL.
    Unique,
    /// Every column, so that a unique index alone decides.
    WholeRow,
    /// The WHERE clause of a raw statement.
    Unknown,
}

#[derive(Clone, Copy, PartialEq)]
enum Wanted {
    Identical,
    Equal,
    OtherThan(Place),
}

pub(super) struct Lookup {
    kind: KeyKind,
    index: sys::Relation,
    scan: sys::IndexScanDesc,
    scan_keys: Vec<sys::ScanKeyData>,
    indexed: Vec<KeyColumn>,
    compared: Vec<KeyColumn>,
    /// A match in the index is the row, unless the key holds a NULL.
    conclusive: bool,
    snapshot: Box<sys::SnapshotData>,
    walk: Option<Walk>,
    pub key_hash: Option<KeyHash>,
}

/// For a unique integer key: when keys come one after another, the next row is the index's next entry, with no descent
/// from its root. Only a hit counts, so it does not matter what the scan has missed meanwhile.
struct Walk {
    scan: sys::IndexScanDesc,
    from: sys::ScanKeyData,
    last: i64,
    /// How many keys in a row have followed the one before.
    streak: u32,
}

const STREAK_TO_WALK: u32 = 4;

/// The index that best finds a row by these columns, how many of its columns they fill, and whether that is unique.
pub fn best_index(table: &Table, is_key: impl Fn(usize) -> bool) -> Option<(&Index, usize, bool)> {
    let rated = table.indexes.iter().map(|index| {
        let filled = index.searchable.iter().take_while(|&&attribute| is_key(attribute)).count();
        (index, filled, index.unique && filled == index.width)
    });
    rated
        .filter(|(_, filled, _)| *filled > 0)
        .rev()
        .max_by_key(|&(index, filled, unique)| (unique, index.primary, filled))
}

impl Lookup {
    pub fn new(table: &Table, key: &[KeyColumn], kind: KeyKind) -> Lookup {
        let snapshot = sys::SnapshotData { snapshot_type: sys::SnapshotType::SNAPSHOT_DIRTY, ..Default::default() };
        let mut lookup = Lookup {
            kind,
            index: null_mut(),
            scan: null_mut(),
            scan_keys: Vec::new(),
            indexed: Vec::new(),
            compared: key.to_vec(),
            conclusive: false,
            snapshot: Box::new(snapshot),
            walk: None,
            key_hash: None,
        };
        lookup.compared.sort_by_key(|column| !table.attributes[column.here].by_value);
        let find = |attribute: usize| key.iter().copied().find(|column| column.here == attribute);
        if let Some((index, filled, unique)) = best_index(table, |attribute| find(attribute).is_some()) {
            lookup.indexed = index.searchable[..filled].iter().filter_map(|&attribute| find(attribute)).collect();
            lookup.conclusive = unique && (kind == KeyKind::WholeRow || filled == key.len());
            lookup.scan_keys = vec![Default::default(); filled];
            // SAFETY: the index is a B-tree with these columns.
            table.memory().run(|| unsafe {
                let index = sys::index_open(index.oid, sys::NoLock as i32);
                for (at, scan_key) in lookup.scan_keys.iter_mut().enumerate() {
                    *scan_key = new_scan_key(index, at, sys::BTEqualStrategyNumber);
                }
                lookup.index = index;
                if lookup.conclusive && filled == 1 && [sys::INT4OID, sys::INT8OID].contains(&*(*index).rd_opcintype) {
                    let from = new_scan_key(index, 0, sys::BTGreaterEqualStrategyNumber);
                    lookup.walk = Some(Walk { scan: null_mut(), from, last: 0, streak: 0 });
                }
            });
        }
        lookup
    }

    pub fn index(&self) -> sys::Relation {
        self.index
    }

    pub fn expect_in_key_hash(&mut self, table: &Table, key: Key<'_>) {
        if self.index.is_null() {
            self.key_hash.get_or_insert_with(|| KeyHash::new(table, &self.compared)).expect(table, key)
        }
    }

    pub fn foresee(&self, key: Key<'_>, prefetch: &mut Prefetch) {
        let mut values = [Datum::from(0); MOST_COLUMNS];
        let mut nulls = [true; MOST_COLUMNS];
        for (at, column) in self.indexed.iter().enumerate() {
            values[at] = key[column.given].unwrap_or(0.into());
            nulls[at] = key[column.given].is_none();
        }
        if !self.index.is_null() {
            // SAFETY: the values are those of the index's leading columns, and it is closed with the heap.
            unsafe { prefetch.add(self.index, &mut values, &mut nulls, Purpose::Search(self.indexed.len())) }
        }
    }

    /// Leaves the row in `slot`.
    pub fn find(&mut self, key: Key<'_>, slot: Slot<'_>) -> bool {
        // A search can miss a row that a concurrent update moves behind it, so the second one also confirms a miss.
        for wanted in [Wanted::Identical, Wanted::Equal] {
            while self.step(key, slot) || self.search(key, slot, wanted) {
                match self.writer() {
                    Some(writer) => xact::wait_for(writer),
                    None => return true,
                }
            }
        }
        false
    }

    /// Whether a row other than `found` has a key that should be unique, where no index rules that out.
    #[inline]
    pub fn finds_another(&mut self, key: Key<'_>, found: Place, slot: Slot<'_>) -> bool {
        self.kind == KeyKind::Unique
            && !self.conclusive
            && self.search(key, slot, Wanted::OtherThan(found))
            && self.writer().is_none()
    }

    /// The transaction in progress that has written or deleted the row that was seen last.
    #[inline]
    fn writer(&self) -> Option<u32> {
        [self.snapshot.xmin, self.snapshot.xmax].map(u32::from).into_iter().find(|&xid| xid != 0)
    }

    #[inline]
    fn step(&mut self, key: Key<'_>, slot: Slot<'_>) -> bool {
        let (Some(walk), [column]) = (&mut self.walk, &self.indexed[..]) else { return false };
        let (table, Some(datum)) = (slot.table, key[column.given]) else { return false };
        let number = |datum: Datum| {
            if table.attributes[column.here].length == 4 { datum.value() as i32 as i64 } else { datum.value() as i64 }
        };
        let wanted = number(datum);
        walk.streak = if walk.last.checked_add(1) == Some(wanted) { walk.streak.saturating_add(1) } else { 0 };
        walk.last = wanted;
        // SAFETY: as in `search`.
        walk.streak >= STREAK_TO_WALK
            && table.memory().run(|| unsafe {
                if walk.scan.is_null() {
                    walk.scan =
                        version::begin_index_scan(table.executor().relation, self.index, &mut *self.snapshot, 1);
                }
                if walk.streak == STREAK_TO_WALK {
                    walk.from.sk_argument = datum;
                    sys::index_rescan(walk.scan, &mut walk.from, 1, null_mut(), 0);
                }
                // The first may be the version that we have just written of the last key.
                for _ in 0..2 {
                    if !sys::index_getnext_slot(walk.scan, FORWARD, slot.raw) {
                        break;
                    }
                    if slot.value(column.here).map(number) == Some(wanted) {
                        return true;
                    }
                }
                walk.streak = 0;
                false
            })
    }

    #[inline]
    fn search(&mut self, key: Key<'_>, slot: Slot<'_>, wanted: Wanted) -> bool {
        let relation = slot.table.executor().relation;
        let memory = slot.table.memory();
        // SAFETY: the scans use the boxed snapshot, and end before it or the table goes.
        unsafe {
            if self.index.is_null() {
                if let Some(is_found) = self.search_key_hash(key, slot, wanted) {
                    return is_found;
                }
                let scan = sys::table_beginscan(relation, &mut *self.snapshot, 0, null_mut());
                let mut found = false;
                while !found && sys::table_scan_getnextslot(scan, FORWARD, slot.raw) {
                    found = matches(&self.compared, key, slot, wanted);
                }
                if found {
                    // The slot points into the scan.
                    sys::ExecMaterializeSlot(slot.raw);
                }
                sys::table_endscan(scan);
                return found;
            }
            let mut conclusive = self.conclusive;
            for (scan_key, column) in self.scan_keys.iter_mut().zip(&self.indexed) {
                let value = key[column.given];
                scan_key.sk_argument = value.unwrap_or(0.into());
                scan_key.sk_flags = if value.is_some() { 0 } else { (sys::SK_ISNULL | sys::SK_SEARCHNULL) as i32 };
                conclusive &= value.is_some();
            }
            let keys = self.scan_keys.len() as i32;
            if self.scan.is_null() {
                self.scan = memory.run(|| version::begin_index_scan(relation, self.index, &mut *self.snapshot, keys));
            }
            // A B-tree scan allocates its work space at first use.
            memory.run(|| sys::index_rescan(self.scan, self.scan_keys.as_mut_ptr(), keys, null_mut(), 0));
            while memory.run(|| sys::index_getnext_slot(self.scan, FORWARD, slot.raw)) {
                if conclusive || matches(&self.compared, key, slot, wanted) {
                    return true;
                }
            }
            false
        }
    }

    /// `None` if only a scan can tell.
    fn search_key_hash(&mut self, key: Key<'_>, slot: Slot<'_>, wanted: Wanted) -> Option<bool> {
        let key_hash = self.key_hash.as_mut()?;
        let has_other_writers = key_hash.has_other_writers;
        let bucket = key_hash.candidates(slot.table, key)?;
        for &(mut place) in &bucket.places {
            let relation = slot.table.executor().relation;
            // SAFETY: the fetch checks the place against the page.
            if !unsafe { sys::table_tuple_fetch_row_version(relation, &mut place.0, &mut *self.snapshot, slot.raw) } {
                // Another transaction has changed it, perhaps only by moving it.
                bucket.is_partial = true;
            } else if matches(&self.compared, key, slot, wanted) {
                return Some(true);
            }
        }
        (!bucket.is_partial && !has_other_writers).then_some(false)
    }

    /// Releases the pages that the scan holds.
    pub fn rest(&mut self) {
        let walking = self.walk.as_mut().map(|walk| {
            walk.streak = 0;
            &mut walk.scan
        });
        for scan in walking.into_iter().chain([&mut self.scan]).filter(|scan| !scan.is_null()) {
            // SAFETY: the scan is open.
            unsafe { sys::index_endscan(std::mem::replace(scan, null_mut())) }
        }
    }

    pub fn close(mut self) {
        self.rest();
        if !self.index.is_null() {
            // SAFETY: opened in `new`.
            unsafe { sys::index_close(self.index, sys::NoLock as i32) }
        }
    }
}

fn matches(columns: &[KeyColumn], key: Key<'_>, slot: Slot<'_>, wanted: Wanted) -> bool {
    process::check_interrupts();
    // SAFETY: both datums are of the attribute's type, and nothing that was computed earlier is kept.
    unsafe {
        let is_same = |column: &KeyColumn| match (slot.value(column.here), key[column.given]) {
            (Some(stored), Some(given)) => {
                let attribute = &slot.table.attributes[column.here];
                identical(attribute, stored, given) || wanted == Wanted::Equal && equal(attribute, stored, given)
            }
            (stored, given) => stored.is_none() && given.is_none(),
        };
        slot.table.forget_row();
        wanted != Wanted::OtherThan(slot.place()) && slot.table.row_memory().run(|| columns.iter().all(is_same))
    }
}

/// # Safety
/// `index` is an open B-tree with such a key column.
unsafe fn new_scan_key(index: sys::Relation, column: usize, strategy: u32) -> sys::ScanKeyData {
    // SAFETY: each operator family of a B-tree has every comparison for its input type.
    unsafe {
        let family = *(*index).rd_opfamily.add(column);
        let input = *(*index).rd_opcintype.add(column);
        let function = sys::get_opcode(sys::get_opfamily_member(family, input, input, strategy as i16));
        let mut key = sys::ScanKeyData::default();
        sys::ScanKeyInit(&mut key, column as i16 + 1, strategy as u16, function, 0.into());
        sys::ScanKeyData { sk_collation: *(*index).rd_indcollation.add(column), ..key }
    }
}

/// By the equality that indexes use, which boxes of one area do not have.
///
/// # Safety
/// Both datums are of the attribute's type.
unsafe fn equal(attribute: &Attribute, a: Datum, b: Datum) -> bool {
    // SAFETY: the cache entry is never freed.
    unsafe {
        let entry = sys::lookup_type_cache(attribute.type_oid, sys::TYPECACHE_EQ_OPR_FINFO as i32);
        let function = &raw mut (*entry).eq_opr_finfo;
        (*function).fn_oid != sys::Oid::INVALID
            && sys::FunctionCall2Coll(function, attribute.collation, a, b).value() as u8 != 0
    }
}

/// Whether the row in `slot` has the very bytes of `row` in these attributes of the root.
pub(super) fn has_same_bytes(slot: Slot<'_>, row: Key<'_>, attributes: &[usize]) -> bool {
    let is_same = |here: usize, given: usize| match (slot.value(here), row[given], &slot.table.attributes[here]) {
        // SAFETY: both datums are of the attribute's type.
        (Some(a), Some(b), attribute) => unsafe { same_bytes(attribute, a, b) },
        (a, b, _) => a.is_none() && b.is_none(),
    };
    let mut sources = slot.table.sources.iter().enumerate();
    sources.all(|(here, source)| source.is_none_or(|given| !attributes.contains(&given) || is_same(here, given)))
}

/// # Safety
/// Both datums are of the attribute's type.
unsafe fn same_bytes(attribute: &Attribute, a: Datum, b: Datum) -> bool {
    if attribute.by_value {
        return (a.value() ^ b.value()) << (64 - 8 * attribute.length) == 0;
    }
    // SAFETY: by the contract.
    unsafe { guarded!(datum_image_eq(a, b, false, attribute.length.into())) }
}

/// # Safety
/// Both datums are of the attribute's type.
unsafe fn identical(attribute: &Attribute, a: Datum, b: Datum) -> bool {
    let is_float = [sys::FLOAT4OID, sys::FLOAT8OID].contains(&attribute.type_oid);
    let one_form = attribute.by_value && !is_float
        || [sys::TEXTOID, sys::VARCHAROID, sys::BYTEAOID, sys::UUIDOID].contains(&attribute.type_oid);
    // SAFETY: by the contract.
    unsafe {
        same_bytes(attribute, a, b)
            || !one_form && codec::to_text(attribute.type_oid, a) == codec::to_text(attribute.type_oid, b)
    }
}

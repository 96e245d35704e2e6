//! Where the rows are that a run of changes will search for, in a table that has no index to find them by.
//!
//! One scan notes the places of the rows that hash like a wanted key, and the run's own writes are noted as they are
//! made. The invariant: rows that a search would take for the same hash alike, so a bucket that is not partial holds
//! every candidate. A candidate is still read and compared. Memory goes by the number of searches, not of rows.
use super::lookup::{Key, KeyColumn};
use crate::pg::erase::Place;
use crate::pg::table::Table;
use crate::pg::values::Slot;
use crate::pg::{codec, process};
use pgrx::pg_sys::{self as sys, Datum, Oid};
use std::collections::{HashMap, HashSet, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};

/// Types whose values are equal only if their bits are.
const PLAIN: [Oid; 6] =
    [sys::INT2OID, sys::INT4OID, sys::INT8OID, sys::DATEOID, sys::TIMESTAMPOID, sys::TIMESTAMPTZOID];

enum Digest {
    Function(*mut sys::FmgrInfo),
    /// The type has no equality.
    Text,
}

#[derive(Default)]
pub(super) struct Bucket {
    pub places: VecDeque<Place>,
    searches: usize,
    /// There may be further candidates.
    pub is_partial: bool,
}

#[derive(Default)]
pub(super) struct KeyHash {
    plain: Vec<KeyColumn>,
    others: Vec<(KeyColumn, Digest)>,
    /// The wanted hashes of the plain columns alone, which spare most rows the hashing of the others.
    sieve: HashSet<u64>,
    buckets: HashMap<u64, Bucket>,
    pub searches: usize,
    is_taken: bool,
    /// Another transaction, such as a `repair`, may have written rows that the scan could not see.
    pub has_other_writers: bool,
    last_searched: u64,
}

impl KeyHash {
    pub fn new(table: &Table, key: &[KeyColumn]) -> KeyHash {
        let mut key_hash = KeyHash::default();
        for &column in key {
            let type_oid = table.attributes[column.here].type_oid;
            let wanted = sys::TYPECACHE_HASH_PROC_FINFO | sys::TYPECACHE_EQ_OPR;
            // SAFETY: the cache entry is never freed.
            let entry = unsafe { &mut *sys::lookup_type_cache(type_oid, wanted as i32) };
            if PLAIN.contains(&type_oid) {
                key_hash.plain.push(column);
            } else if entry.hash_proc != Oid::INVALID {
                key_hash.others.push((column, Digest::Function(&mut entry.hash_proc_finfo)));
            } else if entry.eq_opr == Oid::INVALID {
                key_hash.others.push((column, Digest::Text));
            }
        }
        key_hash
    }

    pub fn expect(&mut self, table: &Table, key: Key<'_>) {
        let value = |column: KeyColumn| key[column.given];
        let plain = self.hash_plain(table, value);
        self.sieve.insert(plain);
        self.buckets.entry(self.hash_others(table, plain, value)).or_default().searches += 1;
        self.searches += 1;
    }

    /// The active snapshot keeps the places from being used again.
    pub fn take(&mut self, table: &Table) {
        let slot = table.found();
        self.has_other_writers = table.has_other_writers();
        // SAFETY: the scan ends before its snapshot and its table do, or with the transaction after an error.
        unsafe {
            // It sees whoever had ended by then.
            let snapshot = sys::RegisterSnapshot(sys::GetLatestSnapshot());
            let scan = sys::table_beginscan(table.executor().relation, snapshot, 0, std::ptr::null_mut());
            while sys::table_scan_getnextslot(scan, sys::ScanDirection::ForwardScanDirection, slot.raw) {
                process::check_interrupts();
                match self.bucket_of(slot) {
                    // The one more shows a key that should be unique and is not.
                    Some(bucket) if bucket.places.len() > bucket.searches => bucket.is_partial = true,
                    Some(bucket) => bucket.places.push_back(slot.place()),
                    None => {}
                }
            }
            slot.clear();
            sys::table_endscan(scan);
            sys::UnregisterSnapshot(snapshot);
        }
        self.is_taken = true;
    }

    /// `None` for a key that was not expected.
    pub fn candidates(&mut self, table: &Table, key: Key<'_>) -> Option<&mut Bucket> {
        let value = |column: KeyColumn| key[column.given];
        self.last_searched = self.hash_others(table, self.hash_plain(table, value), value);
        if self.is_taken { self.buckets.get_mut(&self.last_searched) } else { None }
    }

    /// The row that was searched for last has been updated or deleted.
    pub fn remove(&mut self, place: Place) {
        if let Some(Bucket { places, .. }) = self.buckets.get_mut(&self.last_searched) {
            places.iter().position(|&known| known == place).and_then(|at| places.remove(at));
        }
    }

    /// `slot` holds a row that has just been stored.
    pub fn add(&mut self, slot: Slot<'_>) {
        if let Some(bucket) = self.bucket_of(slot) {
            bucket.places.push_back(slot.place());
        }
    }

    fn bucket_of(&mut self, slot: Slot<'_>) -> Option<&mut Bucket> {
        let value = |column: KeyColumn| slot.value(column.here);
        let plain = *self.sieve.get(&self.hash_plain(slot.table, value))?;
        self.buckets.get_mut(&self.hash_others(slot.table, plain, value))
    }

    fn hash_plain(&self, table: &Table, value: impl Fn(KeyColumn) -> Option<Datum>) -> u64 {
        let mut hasher = DefaultHasher::new();
        for &column in &self.plain {
            let unused_bits = 64 - 8 * table.attributes[column.here].length;
            hasher.write_usize(value(column).map_or(1, |datum| datum.value() << unused_bits));
        }
        hasher.finish()
    }

    fn hash_others(&self, table: &Table, plain: u64, value: impl Fn(KeyColumn) -> Option<Datum>) -> u64 {
        let mut hasher = DefaultHasher::new();
        hasher.write_u64(plain);
        // SAFETY: each datum is of its attribute's type, and only hashes are kept.
        unsafe {
            table.row_memory().run(|| {
                for (column, digest) in &self.others {
                    let attribute = &table.attributes[column.here];
                    match (value(*column), digest) {
                        (None, _) => hasher.write_u8(0),
                        (Some(datum), Digest::Text) => codec::to_text(attribute.type_oid, datum).hash(&mut hasher),
                        (Some(datum), &Digest::Function(function)) => hasher
                            .write_u32(sys::FunctionCall1Coll(function, attribute.collation, datum).value() as u32),
                    }
                }
            });
            table.forget_row();
        }
        hasher.finish()
    }
}

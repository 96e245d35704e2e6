//! Decides, a window of writes at a time, whether a table's pages are asked for ahead.
//!
//! That pays only while the table is read from the disk, so it goes on for as long as the last window was. Nothing is
//! known of a table at first, and a short window with prefetching finds out at the least cost either way.

/// Below this many writes there is too little to overlap, or to judge by.
const FEWEST: usize = 4;
/// Short enough that a table which has gone cold is soon noticed.
const WHILE_WARM: usize = 256;
/// The pages of a window have to stay in the kernel's cache until they are used.
const WHILE_COLD: usize = 4096;
/// With less read from the disk for each write, finding the pages costs more than waiting for them.
const COLD_BYTES: u64 = 256;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Temperature {
    #[default]
    Unknown,
    Warm,
    Cold,
}

/// How many updates there have been, and how many of them have needed index entries.
#[derive(Clone, Copy, Debug, Default)]
pub struct Updates {
    pub all: u32,
    pub with_entries: u32,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Window {
    temperature: Temperature,
    spares_indexes: bool,
}

impl Window {
    /// How many of the writes that are left come next. `None` if they are too few for a window.
    pub fn size(&self, left: usize) -> Option<usize> {
        let size = if self.temperature == Temperature::Cold { WHILE_COLD } else { WHILE_WARM };
        (left >= FEWEST).then_some(if left < size + FEWEST { left } else { size })
    }

    pub fn prefetches(&self) -> bool {
        self.temperature != Temperature::Warm
    }

    /// Whether updates are expected to need new index entries. One that stays on its page may need none.
    pub fn foresees_updates(&self) -> bool {
        !self.spares_indexes
    }

    pub fn record(&mut self, writes: usize, bytes_from_disk: u64, updates: Updates) {
        let is_cold = bytes_from_disk >= COLD_BYTES * writes as u64;
        self.temperature = if is_cold { Temperature::Cold } else { Temperature::Warm };
        if updates.all > 0 {
            self.spares_indexes = updates.with_entries < updates.all.div_ceil(4);
        }
    }
}

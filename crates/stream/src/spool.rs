//! A run of records, in memory until it is told to spill what it holds to a file.
use crate::frame;

/// Records are read back from the file in chunks of about this size.
const CHUNK: usize = 1 << 20;

/// Temporary storage. It is made at first use, and goes when it is dropped.
pub trait File {
    fn create() -> Self;
    fn write_at(&mut self, offset: u64, bytes: &[u8]);
    fn read_at(&mut self, offset: u64, bytes: &mut [u8]);
}

struct Spilled<F> {
    file: F,
    /// Where each chunk ends. No record is in two.
    ends: Vec<u64>,
    /// The chunk that was read last, and where it starts.
    cache: Vec<u8>,
    cache_start: u64,
}

pub struct Spool<F> {
    spilled: Option<Box<Spilled<F>>>,
    /// The records after those in the file, as [`frame::pack`] lays them out.
    memory: Vec<u8>,
}

impl<F> Default for Spool<F> {
    fn default() -> Spool<F> {
        Spool { spilled: None, memory: Vec::new() }
    }
}

impl<F: File> Spool<F> {
    /// Appends one record, made of these parts.
    #[inline]
    pub fn push(&mut self, head: &[u8], rest: &[u8]) {
        self.memory.reserve(4 + head.len() + rest.len());
        self.memory.extend_from_slice(&((head.len() + rest.len()) as u32).to_be_bytes());
        self.memory.extend_from_slice(head);
        self.memory.extend_from_slice(rest);
    }

    pub fn memory_size(&self) -> usize {
        self.memory.len()
    }

    #[inline]
    fn file_size(&self) -> u64 {
        self.spilled.as_ref().and_then(|spilled| spilled.ends.last().copied()).unwrap_or(0)
    }

    #[inline]
    pub fn size(&self) -> u64 {
        self.file_size() + self.memory.len() as u64
    }

    pub fn spill(&mut self) {
        if self.memory.is_empty() {
            return;
        }
        let start = self.file_size();
        let create = || Box::new(Spilled { file: F::create(), ends: Vec::new(), cache: Vec::new(), cache_start: 0 });
        let spilled = self.spilled.get_or_insert_with(create);
        spilled.file.write_at(start, &self.memory);
        let mut end = 0;
        let mut chunk_start = 0;
        for record in frame::unpack(&self.memory).flatten() {
            end += 4 + record.len();
            if end - chunk_start >= CHUNK || end == self.memory.len() {
                spilled.ends.push(start + end as u64);
                chunk_start = end;
            }
        }
        self.memory.clear();
    }

    /// Spills, and gives all memory back.
    pub fn shelve(&mut self) {
        self.spill();
        self.memory = Vec::new();
        self.spilled.iter_mut().for_each(|spilled| spilled.cache = Vec::new());
    }

    /// The record that starts at `offset`, and where the next does.
    #[inline]
    pub fn read(&mut self, offset: u64) -> Option<(&[u8], u64)> {
        let rest = match offset.checked_sub(self.file_size()) {
            Some(within) => &self.memory[within as usize..],
            None => self.spilled.as_mut()?.from(offset),
        };
        let record = frame::unpack(rest).next()?.ok()?;
        Some((record, offset + 4 + record.len() as u64))
    }

    /// All its records, if none has been spilled.
    pub fn in_memory(&self) -> Option<impl Iterator<Item = &[u8]>> {
        self.spilled.is_none().then(|| frame::unpack(&self.memory).flatten())
    }
}

impl<F: File> Spilled<F> {
    /// The rest of the chunk that holds `offset`.
    fn from(&mut self, offset: u64) -> &[u8] {
        if !(self.cache_start..self.cache_start + self.cache.len() as u64).contains(&offset) {
            let chunk = self.ends.partition_point(|&end| end <= offset);
            let start = chunk.checked_sub(1).map_or(0, |before| self.ends[before]);
            let mut bytes = vec![0; (self.ends[chunk] - start) as usize];
            self.file.read_at(start, &mut bytes);
            self.cache = bytes;
            self.cache_start = start;
        }
        &self.cache[(offset - self.cache_start) as usize..]
    }
}

//! A run of messages, in memory until it is told to spill what it holds to a temporary file.
use crate::pg::tempfile::TempFile;
use stream::frame;

#[derive(Default)]
pub struct Spool {
    /// The messages after those in the file, as [`frame::pack`] lays them out.
    pub memory: Vec<u8>,
    file: Option<TempFile>,
    /// Where each chunk in the file ends.
    ends: Vec<u64>,
}

impl Spool {
    #[inline]
    pub fn push(&mut self, message: &[u8]) {
        frame::pack(&mut self.memory, message)
    }

    /// Makes a chunk of what is in memory.
    pub fn spill(&mut self) {
        if !self.memory.is_empty() {
            let start = self.ends.last().copied().unwrap_or(0);
            self.file.get_or_insert_with(TempFile::create).write_at(start, &self.memory);
            self.ends.push(start + self.memory.len() as u64);
            self.memory.clear();
        }
    }

    pub fn chunks(&self) -> usize {
        self.ends.len()
    }

    /// A chunk from the file; past the last, what is in memory, which is taken.
    pub fn read(&mut self, chunk: usize) -> Vec<u8> {
        let (Some(file), Some(&end)) = (&mut self.file, self.ends.get(chunk)) else {
            return std::mem::take(&mut self.memory);
        };
        let start = chunk.checked_sub(1).map_or(0, |before| self.ends[before]);
        let mut bytes = vec![0; (end - start) as usize];
        file.read_at(start, &mut bytes);
        bytes
    }

    /// Replaces the first message with one of the same length.
    pub fn overwrite_first(&mut self, message: &[u8]) {
        match &mut self.file {
            Some(file) => file.write_at(4, message),
            None => self.memory[4..][..message.len()].copy_from_slice(message),
        }
    }

    pub fn drop_file(&mut self) {
        self.file = None;
        self.ends.clear();
    }
}

//! A server temporary file that outlives transactions. The server removes it if the process dies.
use super::memory::Context;
use chacha20::ChaCha20;
use chacha20::cipher::{KeyIvInit, StreamCipher, StreamCipherSeek};
use pgrx::pg_sys as sys;
use std::cell::Cell;

const SEGMENT: u64 = 1 << 30;

thread_local!(static ENCRYPTS: Cell<bool> = const { Cell::new(false) });

/// For a process that may hold values which a mask hides. Each file has a key of its own, which is written nowhere.
pub fn encrypt_from_now_on() {
    ENCRYPTS.set(true)
}

pub struct TempFile(*mut sys::BufFile, Option<[u8; 32]>);

/// Encrypts, or decrypts. No place in a file is written twice.
fn apply_key(key: &[u8; 32], mut offset: u64, mut bytes: &mut [u8]) {
    while !bytes.is_empty() {
        let mut nonce = [0; 12];
        nonce[..8].copy_from_slice(&(offset / SEGMENT).to_be_bytes());
        let mut cipher = ChaCha20::new(key.into(), &nonce.into());
        cipher.seek(offset % SEGMENT);
        let (within, rest) = bytes.split_at_mut(bytes.len().min((SEGMENT - offset % SEGMENT) as usize));
        cipher.apply_keystream(within);
        offset += within.len() as u64;
        bytes = rest;
    }
}

impl stream::spool::File for TempFile {
    fn create() -> TempFile {
        let key = ENCRYPTS.get().then(|| super::shared::random().expect("the system gives random numbers"));
        // SAFETY: allocated for the life of the process, and tied to no resource owner.
        TempFile(unsafe { Context::top().run(|| sys::BufFileCreateTemp(true)) }, key)
    }

    fn write_at(&mut self, offset: u64, bytes: &[u8]) {
        let mut bytes = std::borrow::Cow::Borrowed(bytes);
        if let Some(key) = &self.1 {
            apply_key(key, offset, bytes.to_mut());
        }
        self.seek(offset);
        // SAFETY: the length is the slice's, which is only read. A new segment is allocated beside the file.
        unsafe { Context::top().run(|| sys::BufFileWrite(self.0, bytes.as_ptr().cast_mut().cast(), bytes.len())) }
    }

    fn read_at(&mut self, offset: u64, bytes: &mut [u8]) {
        self.seek(offset);
        // SAFETY: the length is the slice's.
        let read = unsafe { Context::top().run(|| sys::BufFileRead(self.0, bytes.as_mut_ptr().cast(), bytes.len())) };
        assert_eq!(read, bytes.len(), "a temporary file is shorter than what was written to it");
        if let Some(key) = &self.1 {
            apply_key(key, offset, bytes);
        }
    }
}

impl TempFile {
    fn seek(&mut self, offset: u64) {
        // Naming the end of a full segment as the start of the next would be refused until that exists.
        let segment = offset.saturating_sub(1) / SEGMENT;
        // SAFETY: the file is open.
        let status = unsafe {
            let within = (offset - segment * SEGMENT) as i64;
            Context::top().run(|| sys::BufFileSeek(self.0, segment as i32, within, libc::SEEK_SET))
        };
        assert_eq!(status, 0, "could not seek in a temporary file");
    }
}

impl Drop for TempFile {
    fn drop(&mut self) {
        // Closing writes the last buffer, which fails on a full disk; the process then exits and removes the file.
        // SAFETY: the file is open and not used again.
        let closed = super::report::catch(|| {
            let _: () = unsafe { Context::top().run(|| sys::BufFileClose(self.0)) };
            Ok(())
        });
        if closed.is_err() {
            super::process::retire_soon();
        }
    }
}

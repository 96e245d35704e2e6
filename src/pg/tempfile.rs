//! A server temporary file that outlives transactions. The server removes it if the process dies.
use super::memory::Context;
use pgrx::pg_sys as sys;

const SEGMENT: u64 = 1 << 30;

pub struct TempFile(*mut sys::BufFile);

impl stream::spool::File for TempFile {
    fn create() -> TempFile {
        // SAFETY: allocated for the life of the process, and tied to no resource owner.
        TempFile(unsafe { Context::top().run(|| sys::BufFileCreateTemp(true)) })
    }

    fn write_at(&mut self, offset: u64, bytes: &[u8]) {
        self.seek(offset);
        // SAFETY: the length is the slice's, which is only read. A new segment is allocated beside the file.
        unsafe { Context::top().run(|| sys::BufFileWrite(self.0, bytes.as_ptr().cast_mut().cast(), bytes.len())) }
    }

    fn read_at(&mut self, offset: u64, bytes: &mut [u8]) {
        self.seek(offset);
        // SAFETY: the length is the slice's.
        let read = unsafe { Context::top().run(|| sys::BufFileRead(self.0, bytes.as_mut_ptr().cast(), bytes.len())) };
        assert_eq!(read, bytes.len(), "a temporary file is shorter than what was written to it");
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

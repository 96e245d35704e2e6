//! Decodes a run of log records for each turn of a walsender's loop, under backlog.
//!
//! A walsender polls its socket before every record, which costs it a third of its time. Its own idea of how far it has
//! come lags by the run, which is safe, and it always reads the log's last records itself.
use super::version;
use pgrx::pg_sys as sys;
use std::ffi::c_char;
use std::ptr::null_mut;

const RECORDS_A_TURN: usize = 64;
/// How much log is left for the walsender itself to read.
const TAIL: u64 = 64 << 10;

// Unguarded, so that an error goes straight to the walsender's handler.
unsafe extern "C-unwind" {
    fn XLogReadRecord(reader: *mut sys::XLogReaderState, complaint: *mut *mut c_char) -> *mut sys::XLogRecord;
    fn XLogBeginRead(reader: *mut sys::XLogReaderState, position: u64);
    fn LogicalDecodingProcessRecord(decoding: *mut sys::LogicalDecodingContext, reader: *mut sys::XLogReaderState);
}

/// `current` is asked before each record, and ends the run with null.
///
/// # Safety
/// This is a primary's walsender, between records, and `current` gives its context. An error skips the caller's frame.
pub(super) unsafe fn decode_run(current: impl Fn() -> *mut sys::LogicalDecodingContext + Copy) {
    // SAFETY: the walsender's own steps, on records that are flushed.
    unsafe {
        let limit = version::flush_pointer().saturating_sub(TAIL);
        for _ in 0..RECORDS_A_TURN {
            let decoding = current();
            if decoding.is_null() {
                return;
            }
            let reader = (*decoding).reader;
            let start = (*(*decoding).reader).EndRecPtr;
            // Version 14 cannot be set back to the very start of a page.
            if start >= limit || start.is_multiple_of(sys::XLOG_BLCKSZ.into()) {
                return;
            }
            if XLogReadRecord(reader, &mut null_mut()).is_null() || (*reader).EndRecPtr >= limit {
                // The walsender reads it again, and reports whatever is wrong with it.
                return XLogBeginRead(reader, start);
            }
            LogicalDecodingProcessRecord(decoding, reader);
        }
    }
}

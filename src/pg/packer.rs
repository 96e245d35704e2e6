//! pgoutput, with its messages packed many to a frame, so that a walsender makes one system call for them all.
//!
//! pgoutput itself does the decoding: it takes over the plugin's callbacks, and only its writes are diverted. A frame
//! is held only while there is more log to decode at once. Two hooks see to that. Before the walsender reads a page
//! that it may have to wait for, the frame goes out. And before any other message goes to the client, it goes out too,
//! so that a keepalive can never announce a position whose changes are still held.
use super::{guarded, read_ahead, version};
use pgrx::pg_sys as sys;
use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;
use std::time::{Duration, Instant};
use stream::Lsn;
use stream::frame::{self, Frame};

const FRAME_SIZE: usize = 48 << 10;
const LONGEST_HOLD: Duration = Duration::from_millis(5);

type Put<T> = unsafe extern "C-unwind" fn(c_char, *const c_char, usize) -> T;

/// The server's `PQcommMethods`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Methods {
    others: [*const (); 2],
    flush_if_writable: unsafe extern "C-unwind" fn() -> c_int,
    is_send_pending: unsafe extern "C-unwind" fn() -> bool,
    put: Put<c_int>,
    put_without_blocking: Put<()>,
}

unsafe extern "C" {
    static mut PqCommMethods: *const Methods;
}

struct Packer {
    /// Null once the stream has ended.
    decoding: *mut sys::LogicalDecodingContext,
    is_reading: bool,
    /// A CopyData body: the frame's header, then the held messages.
    held: Vec<u8>,
    last: Lsn,
    since: Instant,
    write: unsafe extern "C-unwind" fn(*mut sys::LogicalDecodingContext, u64, sys::TransactionId, bool),
    read_page: unsafe extern "C-unwind" fn(*mut sys::XLogReaderState, u64, c_int, u64, *mut c_char) -> c_int,
    theirs: Methods,
    ours: Methods,
}

/// A walsender decodes one slot at a time, on one thread.
static mut PACKER: *mut Packer = null_mut();

/// The header of a frame, and the mark of a packed one.
const HEADER: usize = 26;

// SAFETY, for all below: they run in a walsender after `start` has made the packer, which is never freed. No reference
// to it lives across a call into the server, and no frame here has a destructor for an error to skip.

pub(super) unsafe fn start(
    decoding: *mut sys::LogicalDecodingContext,
    output: *mut sys::OutputPluginOptions,
    creating: bool,
) {
    unsafe {
        let init =
            sys::load_external_function(c"pgoutput".as_ptr(), c"_PG_output_plugin_init".as_ptr(), true, null_mut());
        let init: unsafe extern "C-unwind" fn(*mut sys::OutputPluginCallbacks) = std::mem::transmute(init);
        guarded!(init(&mut (*decoding).callbacks));
        // These are offered to a plugin that has the callbacks for them, which ours did not when the server looked.
        (*decoding).streaming = true;
        (*decoding).twophase = (*decoding).callbacks.prepare_cb.is_some();
        if let Some(startup) = (*decoding).callbacks.startup_cb {
            guarded!(startup(decoding, output, creating));
        }
        // The SQL functions, which a walsender can run too, store rows instead of sending them.
        let streams = sys::am_walsender && (*decoding).update_progress.is_some();
        let (true, Some(write), Some(read_page)) =
            (streams, (*decoding).write, (*(*decoding).reader).routine.page_read)
        else {
            return;
        };
        if PACKER.is_null() {
            let theirs = *PqCommMethods;
            let last = Lsn::NONE;
            let since = Instant::now();
            let ours = Methods {
                put: put_after_frame,
                put_without_blocking: put_after_frame_without_blocking,
                flush_if_writable: decode_and_flush,
                ..theirs
            };
            PACKER = Box::into_raw(Box::new(Packer {
                decoding,
                is_reading: false,
                held: Vec::new(),
                last,
                since,
                write,
                read_page,
                theirs,
                ours,
            }));
            PqCommMethods = &raw const (*PACKER).ours;
        }
        (*PACKER).decoding = decoding;
        (*PACKER).is_reading = false;
        let farewell = sys::MemoryContextAllocZero((*decoding).context, size_of::<sys::MemoryContextCallback>())
            .cast::<sys::MemoryContextCallback>();
        (*farewell).func = Some(forget_decoding);
        sys::MemoryContextRegisterResetCallback((*decoding).context, farewell);
        (*decoding).prepare_write = Some(prepare);
        (*decoding).write = Some(hold);
        (*(*decoding).reader).routine.page_read = Some(read_page_after_frame);
    }
}

unsafe extern "C-unwind" fn forget_decoding(_: *mut c_void) {
    unsafe { (*PACKER).decoding = null_mut() }
}

unsafe extern "C-unwind" fn prepare(
    decoding: *mut sys::LogicalDecodingContext,
    _: u64,
    _: sys::TransactionId,
    _: bool,
) {
    unsafe { ((*(*decoding).out).len, (*(*decoding).out).cursor) = (0, 0) }
}

unsafe extern "C-unwind" fn hold(
    decoding: *mut sys::LogicalDecodingContext,
    lsn: u64,
    xid: sys::TransactionId,
    last: bool,
) {
    unsafe {
        let out = (*decoding).out;
        let packer = &mut *PACKER;
        if packer.held.is_empty() {
            packer.held.resize(HEADER, 0);
            packer.since = Instant::now();
        }
        frame::pack(&mut packer.held, std::slice::from_raw_parts((*out).data.cast(), (*out).len as usize));
        packer.last = Lsn(lsn);
        if packer.held.len() >= FRAME_SIZE {
            // The walsender's own write waits for a slow client, and answers it meanwhile.
            let write = packer.write;
            let (data, length) = take_frame();
            super::report::for_server(|| {
                (*out).len = 0;
                sys::appendBinaryStringInfo(out, data.cast(), length as i32);
                Ok(())
            });
            write(decoding, lsn, xid, last);
        }
    }
}

/// The finished frame, which stays in place until the next message is held.
unsafe fn take_frame() -> (*const c_char, usize) {
    let packer = unsafe { &mut *PACKER };
    let mut header = Vec::with_capacity(HEADER);
    Frame::Data { lsn: packer.last, sent_at: super::xact::now(), payload: &[frame::PACKED] }.write(&mut header);
    packer.held[..HEADER].copy_from_slice(&header);
    let frame = (packer.held.as_ptr().cast(), packer.held.len());
    packer.held.clear();
    frame
}

unsafe fn send_frame() {
    unsafe {
        if !(*PACKER).held.is_empty() {
            let (data, length) = take_frame();
            ((*PACKER).theirs.put_without_blocking)(b'd' as c_char, data, length)
        }
    }
}

unsafe extern "C-unwind" fn put_after_frame(kind: c_char, data: *const c_char, length: usize) -> c_int {
    unsafe {
        send_frame();
        ((*PACKER).theirs.put)(kind, data, length)
    }
}

unsafe extern "C-unwind" fn put_after_frame_without_blocking(kind: c_char, data: *const c_char, length: usize) {
    unsafe {
        send_frame();
        // CopyDone.
        if kind == b'c' as c_char {
            (*PACKER).decoding = null_mut();
        }
        ((*PACKER).theirs.put_without_blocking)(kind, data, length)
    }
}

unsafe extern "C-unwind" fn read_page_after_frame(
    reader: *mut sys::XLogReaderState,
    page: u64,
    wanted: c_int,
    record: u64,
    into: *mut c_char,
) -> c_int {
    unsafe {
        if !(*PACKER).held.is_empty() {
            // A failover slot also waits for standbys, but sends a keepalive first.
            let may_wait = sys::RecoveryInProgress() || page + wanted as u64 > version::flush_pointer();
            if may_wait || (*PACKER).since.elapsed() >= LONGEST_HOLD {
                send_frame();
            }
        }
        (*PACKER).is_reading = true;
        let length = ((*PACKER).read_page)(reader, page, wanted, record, into);
        (*PACKER).is_reading = false;
        length
    }
}

/// The walsender flushes between records, but also while it reads a page, and inside pgoutput's callbacks, each of
/// which has an error context.
unsafe extern "C-unwind" fn decode_and_flush() -> c_int {
    unsafe {
        if !(*PACKER).decoding.is_null()
            && !(*PACKER).is_reading
            && sys::error_context_stack.is_null()
            && !sys::RecoveryInProgress()
        {
            read_ahead::decode_run(
                || if ((*PACKER).theirs.is_send_pending)() { null_mut() } else { (*PACKER).decoding },
            );
        }
        ((*PACKER).theirs.flush_if_writable)()
    }
}

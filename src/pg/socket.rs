//! What the kernel knows of a connection's socket, and how much it lets the publisher send ahead.
use std::ffi::c_int;
use std::net::TcpStream;
use std::os::fd::BorrowedFd;

/// What the publisher can send while a batch is applied.
const RESERVE: c_int = 4 << 20;

#[derive(Clone, Copy)]
pub struct Socket(pub i32);

impl Socket {
    pub fn is_tcp(self) -> bool {
        // SAFETY: the descriptor is an open connection's, and only a copy of it is closed.
        let copy = unsafe { BorrowedFd::borrow_raw(self.0) }.try_clone_to_owned().map(TcpStream::from);
        copy.is_ok_and(|stream| stream.local_addr().is_ok())
    }

    /// Bytes that wait to be read.
    pub fn unread(self) -> usize {
        let mut bytes: c_int = 0;
        // SAFETY: FIONREAD writes one integer, or fails and leaves it.
        unsafe { libc::ioctl(self.0, libc::FIONREAD, &mut bytes) };
        bytes as usize
    }

    /// Makes room for unread data. Setting the buffer's size would stop it from ever growing further, as a long link
    /// needs; a low-water mark grows it and leaves no trace.
    pub fn reserve(self) {
        for mark in [RESERVE, 1] {
            let size = size_of::<c_int>() as u32;
            // SAFETY: the option is one integer. If the call fails it changes nothing.
            unsafe { libc::setsockopt(self.0, libc::SOL_SOCKET, libc::SO_RCVLOWAT, (&raw const mark).cast(), size) };
        }
    }
}

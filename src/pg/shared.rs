//! Plain data in shared memory, under one lock.
use pgrx::{PGRXSharedMemory, PgLwLock, PgSharedMemoryInitialization, pg_sys as sys};
use std::ffi::CStr;

#[repr(transparent)]
pub struct Plain<T>(T);

// SAFETY: `Shared` takes only `Copy + Send + 'static` data, which owns no process-local memory.
unsafe impl<T: Copy + Send + 'static> PGRXSharedMemory for Plain<T> {}

pub struct Shared<T>(PgLwLock<Plain<T>>);

impl<T: Copy + Send + Default + 'static> Shared<T> {
    pub const fn new(name: &'static CStr) -> Shared<T> {
        // SAFETY: the name is the extension's own, used once.
        Shared(unsafe { PgLwLock::new(name) })
    }

    /// `work` must be brief, and must not fail.
    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        work(&mut self.0.exclusive().0)
    }

    pub fn request(&'static self) {
        // SAFETY: called from the hook that `hooks::install` installs.
        unsafe { self.0.on_shmem_request() }
    }

    pub fn attach(&'static self) {
        // SAFETY: called from the hook that `hooks::install` installs.
        unsafe { self.0.on_shmem_startup(Plain(T::default())) }
    }
}

/// The current database.
pub fn database() -> u32 {
    // SAFETY: reads a process variable.
    unsafe { sys::MyDatabaseId }.into()
}

pub fn database_name() -> String {
    // SAFETY: a catalog look-up inside a transaction.
    unsafe { super::text::from_c(sys::get_database_name(sys::MyDatabaseId)) }.unwrap_or_default()
}

/// A bounded string that can live in shared memory.
#[derive(Clone, Copy)]
pub struct Text<const N: usize> {
    length: usize,
    bytes: [u8; N],
}

impl<const N: usize> Text<N> {
    pub fn new(text: &str) -> Text<N> {
        let encoded = super::text::encode(text);
        let clipped = super::text::clip(&encoded, N);
        let mut bytes = [0; N];
        bytes[..clipped.len()].copy_from_slice(clipped);
        Text { length: clipped.len(), bytes }
    }

    pub fn get(&self) -> Option<String> {
        (self.length > 0).then(|| super::text::decode(&self.bytes[..self.length]))
    }
}

impl<const N: usize> Default for Text<N> {
    fn default() -> Text<N> {
        Text { length: 0, bytes: [0; N] }
    }
}

pub fn system_identifier() -> u64 {
    // SAFETY: reads the control file's copy in shared memory.
    unsafe { sys::GetSystemIdentifier() }
}

/// Fit for cryptography; `None` if the system has none to give.
pub fn random<const N: usize>() -> Option<[u8; N]> {
    let mut bytes = [0; N];
    // SAFETY: the length is the array's.
    unsafe { sys::pg_strong_random(bytes.as_mut_ptr().cast(), N) }.then_some(bytes)
}

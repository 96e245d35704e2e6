//! Memory contexts.
use super::xact::Scope;
use pgrx::pg_sys as sys;
use std::marker::PhantomData;

/// A context that lasts for `'a`.
#[derive(Clone, Copy)]
pub(super) struct Context<'a>(pub sys::MemoryContext, PhantomData<&'a ()>);

impl<'a> Context<'a> {
    /// # Safety
    /// `context` lasts for `'a`.
    pub unsafe fn borrow(context: sys::MemoryContext) -> Context<'a> {
        Context(context, PhantomData)
    }

    pub fn top() -> Context<'static> {
        // SAFETY: it lasts as long as the process.
        unsafe { Context::borrow(sys::TopMemoryContext) }
    }

    #[inline]
    pub fn run<T>(self, work: impl FnOnce() -> T) -> T {
        // SAFETY: as MemoryContextSwitchTo. After an error, `report::catch` switches back.
        let outer = unsafe { std::ptr::replace(&raw mut sys::CurrentMemoryContext, self.0) };
        let value = work();
        // SAFETY: as above.
        unsafe { sys::CurrentMemoryContext = outer };
        value
    }

    /// # Safety
    /// Nothing that was allocated in it is used again.
    #[inline]
    pub unsafe fn reset(self) {
        // SAFETY: the context is alive.
        unsafe {
            if !(*self.0).isReset || !(*self.0).firstchild.is_null() {
                sys::MemoryContextReset(self.0)
            }
        }
    }

    /// It lasts until it is deleted, or its parent is.
    pub fn new_child(self) -> sys::MemoryContext {
        // SAFETY: the name is static, and the sizes are the server's defaults.
        unsafe { sys::AllocSetContextCreateInternal(self.0, c"pg_receiver".as_ptr(), 0, 8 << 10, 8 << 20) }
    }
}

/// A context of our own, which goes when this is dropped, or with the transaction in which it was made.
pub struct Arena {
    raw: sys::MemoryContext,
    scope: Scope,
}

impl Arena {
    pub fn create() -> Arena {
        let scope = Scope::current();
        // SAFETY: there is a transaction, since it has a scope.
        Arena { raw: unsafe { Context::borrow(sys::CurTransactionContext) }.new_child(), scope }
    }

    #[inline]
    pub(super) fn context(&self) -> Context<'_> {
        self.scope.check();
        // SAFETY: the transaction is open.
        unsafe { Context::borrow(self.raw) }
    }

    #[inline]
    pub(super) fn reset(&mut self) {
        // SAFETY: what points into an arena is kept by its owner, who calls this.
        unsafe { self.context().reset() }
    }

    /// Frees what the server allocates during `work`.
    #[inline]
    pub fn run_and_reset<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let value = self.context().run(work);
        self.reset();
        value
    }

    /// Bytes that it and its children have taken.
    pub(super) fn size(&self) -> usize {
        // SAFETY: the context is alive.
        unsafe { sys::MemoryContextMemAllocated(self.context().0, true) }
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        // While an error unwinds it may still be the current context, and the abort frees it.
        if self.scope.is_open() && !std::thread::panicking() {
            // SAFETY: the context is alive, and nothing borrows it.
            unsafe { sys::MemoryContextDelete(self.raw) }
        }
    }
}

/// Frees what the server allocates during `work`. It needs no transaction, and may not end one.
pub(super) fn scratch<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: the child is deleted once it is no longer current, or with its parent after an error.
    unsafe {
        let context = Context::borrow(sys::CurrentMemoryContext).new_child();
        let value = Context::borrow(context).run(work);
        sys::MemoryContextDelete(context);
        value
    }
}

/// `palloc`, without the cost of a guard in the usual case.
#[inline]
pub(super) fn allocate(size: usize) -> *mut u8 {
    unsafe extern "C" {
        fn palloc_extended(size: usize, flags: std::ffi::c_int) -> *mut u8;
    }
    // SAFETY: with this flag and a size that is allowed, it returns null rather than raise an error.
    unsafe {
        let quick =
            if size < 1 << 20 { palloc_extended(size, sys::MCXT_ALLOC_NO_OOM as i32) } else { std::ptr::null_mut() };
        if quick.is_null() { sys::palloc(size).cast() } else { quick }
    }
}

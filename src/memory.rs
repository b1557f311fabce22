//! Server memory contexts.

use std::ffi::{CStr, c_void};

use pgrx::{pg_guard, pg_sys};

/// A child context. Its parent frees it, so there is no `Drop`.
pub struct Context(pg_sys::MemoryContext);

impl Context {
    /// # Safety
    /// `parent` outlives every use of the new context.
    pub unsafe fn new(parent: pg_sys::MemoryContext, name: &'static CStr) -> Self {
        const FIRST_BLOCK: usize = 1024;
        let largest = pg_sys::ALLOCSET_DEFAULT_MAXSIZE as usize;
        // SAFETY: the parent is valid, and the name is static, as the server requires.
        Self(unsafe {
            pg_sys::AllocSetContextCreateInternal(parent, name.as_ptr(), 0, FIRST_BLOCK, largest)
        })
    }

    /// Makes this the current context until the guard drops.
    #[inline]
    pub fn enter(&self) -> Entered {
        // SAFETY: the context is valid, and only the backend's one thread runs this code.
        Entered(unsafe { std::ptr::replace(&raw mut pg_sys::CurrentMemoryContext, self.0) })
    }

    /// # Safety
    /// Nothing that was allocated here is used afterwards.
    #[inline]
    pub unsafe fn reset(&self) {
        // SAFETY: by the caller's promise. The test spares most rows a call into the server.
        unsafe {
            if !(*self.0).isReset || !(*self.0).firstchild.is_null() {
                pg_sys::MemoryContextReset(self.0);
            }
        }
    }

    /// # Safety
    /// Nothing that was allocated here is used afterwards.
    pub unsafe fn delete(self) {
        // SAFETY: by the caller's promise.
        unsafe { pg_sys::MemoryContextDelete(self.0) }
    }
}

pub struct Entered(pg_sys::MemoryContext);

impl Drop for Entered {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: this context was current when the guard was made, so it outlives the guard.
        unsafe { pg_sys::CurrentMemoryContext = self.0 }
    }
}

/// Hands `value` to a context, which drops it when it goes away, after an error too.
///
/// # Safety
/// `owner` is valid, and dropping a `T` raises no error and uses none of the context's memory.
pub unsafe fn give_to<T>(owner: pg_sys::MemoryContext, value: T) -> *mut T {
    #[pg_guard]
    unsafe extern "C-unwind" fn drop_value<T>(value: *mut c_void) {
        // SAFETY: the server calls this once, with the box from below.
        drop(unsafe { Box::from_raw(value.cast::<T>()) });
    }
    // SAFETY: the callback is allocated in the context that runs it.
    unsafe {
        let size = size_of::<pg_sys::MemoryContextCallback>();
        let callback: *mut pg_sys::MemoryContextCallback =
            pg_sys::MemoryContextAllocZero(owner, size).cast();
        let value = Box::into_raw(Box::new(value));
        (*callback).func = Some(drop_value::<T>);
        (*callback).arg = value.cast();
        pg_sys::MemoryContextRegisterResetCallback(owner, callback);
        value
    }
}

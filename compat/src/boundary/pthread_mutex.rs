//! A mutex that one call of the program's locks, and a later one unlocks.

use std::cell::UnsafeCell;

/// A `pthread_mutex_t` and the state that it protects. It must not move while locked.
pub struct PthreadMutex<T> {
    /// The C library's, which needs no guard, and which ThreadSanitizer can see.
    mutex: UnsafeCell<libc::pthread_mutex_t>,
    state: UnsafeCell<T>,
}

// SAFETY: the state is reached only under the mutex. Its pointers are the program's to keep valid.
unsafe impl<T> Send for PthreadMutex<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for PthreadMutex<T> {}

impl<T: Default> Default for PthreadMutex<T> {
    fn default() -> Self {
        Self {
            mutex: UnsafeCell::new(libc::PTHREAD_MUTEX_INITIALIZER),
            state: UnsafeCell::default(),
        }
    }
}

impl<T> PthreadMutex<T> {
    pub fn lock(&self) {
        // SAFETY: the mutex is initialised.
        unsafe { libc::pthread_mutex_lock(self.mutex.get()) };
    }

    /// # Safety
    ///
    /// This thread must hold the lock, and `work` must not call this again.
    #[inline(always)]
    pub unsafe fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        // SAFETY: the caller vouches for it.
        work(unsafe { &mut *self.state.get() })
    }

    /// # Safety
    ///
    /// This thread must hold the lock.
    pub unsafe fn unlock(&self) {
        // SAFETY: the caller vouches for it.
        unsafe { libc::pthread_mutex_unlock(self.mutex.get()) };
    }
}

//! The lock around a queue, which every post and poll takes.

#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::thread::futex;

const FREE: u32 = 0;
const HELD: u32 = 1;
/// It has the bit of `HELD`, so that one instruction takes the lock whatever its state.
const AWAITED: u32 = HELD | 2;
/// A holder that posts or polls is done sooner than a waiter could sleep.
const SPINS: usize = 100;

/// A futex, as `std`'s mutex is, but at half the cost since it keeps no record of panics.
///
/// Linux's libraries spin. Here a holder may be running a model card, or waiting for a command.
pub struct QueueLock<T> {
    state: AtomicU32,
    queue: UnsafeCell<T>,
}

// SAFETY: only the one guard reaches the queue.
unsafe impl<T: Send> Sync for QueueLock<T> {}

#[repr(transparent)]
pub struct QueueGuard<'a, T>(&'a QueueLock<T>, PhantomData<&'a mut T>);

impl<T> QueueLock<T> {
    pub fn new(queue: T) -> Self {
        Self {
            state: AtomicU32::new(FREE),
            queue: UnsafeCell::new(queue),
        }
    }

    #[inline(always)]
    pub fn lock(&self) -> QueueGuard<'_, T> {
        if !try_take(&self.state) {
            wait_and_take(&self.state);
        }
        QueueGuard(self, PhantomData)
    }

    #[inline(always)]
    pub fn try_lock(&self) -> Option<QueueGuard<'_, T>> {
        if !try_take(&self.state) {
            std::hint::cold_path();
            return None;
        }
        Some(QueueGuard(self, PhantomData))
    }
}

#[inline(always)]
fn try_take(state: &AtomicU32) -> bool {
    state.fetch_or(HELD, Ordering::Acquire) & HELD == 0
}

/// The futex calls are the kernel's own, and so no cancellation points.
#[cold]
#[inline(never)]
fn wait_and_take(state: &AtomicU32) {
    for _ in 0..SPINS {
        if state.load(Ordering::Relaxed) == FREE && try_take(state) {
            return;
        }
        std::hint::spin_loop();
    }
    while state.swap(AWAITED, Ordering::Acquire) != FREE {
        // It fails if the state has changed or a signal has come, and we then look again.
        _ = futex::wait(state, futex::Flags::PRIVATE, AWAITED, None);
    }
}

#[cold]
#[inline(never)]
fn wake_one(state: &AtomicU32) {
    _ = futex::wake(state, futex::Flags::PRIVATE, 1);
}

impl<T> Drop for QueueGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.0.state.swap(FREE, Ordering::Release) == AWAITED {
            wake_one(&self.0.state);
        }
    }
}

impl<T> Deref for QueueGuard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the guard holds the lock.
        unsafe { &*self.0.queue.get() }
    }
}

impl<T> DerefMut for QueueGuard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the guard holds the lock.
        unsafe { &mut *self.0.queue.get() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_that_sleep_for_it_lose_no_change() {
        let lock = QueueLock::new(0);
        let count = || {
            for _ in 0..200 {
                let mut held = lock.lock();
                let seen = *held;
                std::thread::yield_now();
                *held = seen + 1;
            }
        };
        std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(count))));
        assert_eq!(*lock.lock(), 800);
    }
}

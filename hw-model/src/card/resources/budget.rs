//! The memory that a card's host can make the model allocate.
//!
//! Silicon keeps its queues in the host's memory. The model copies from them, and a guest can name
//! the same pages for every queue, so what it costs the guest is no bound.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// A card's two accounts.
pub struct Budget {
    /// For queues, regions and multicast groups. Once it is spent, no more can be made.
    pub objects: Account,
    /// For the requests, replies and doorbells that wait, and for what a seeded card reads early.
    pub work: Account,
}

impl Budget {
    pub fn new(bytes: usize) -> Self {
        let account = |limit: usize| Account {
            used: Arc::default(),
            limit,
        };
        Self {
            objects: account(bytes - bytes / 4),
            work: account(bytes / 4),
        }
    }
}

/// Clones are handles to the same account.
#[derive(Clone)]
pub struct Account {
    used: Arc<AtomicUsize>,
    limit: usize,
}

impl Account {
    /// Whether the rest must be kept for what cannot wait. A card then prefetches nothing, and each
    /// QP has one request under way at a time. That starts at a 32nd of the budget.
    #[inline(always)]
    pub fn is_low(&self) -> bool {
        self.used.load(Relaxed) >= self.limit / 32
    }

    #[inline(always)]
    pub fn is_spent(&self) -> bool {
        self.used.load(Relaxed) >= self.limit
    }

    pub fn charge(&self, bytes: usize) -> Charge {
        self.used.fetch_add(bytes, Relaxed);
        let used = Some(self.used.clone());
        Charge { used, bytes }
    }
}

/// Bytes that count against an account, until this is dropped.
#[derive(Default)]
pub struct Charge {
    used: Option<Arc<AtomicUsize>>,
    bytes: usize,
}

impl Charge {
    #[inline(always)]
    pub fn set(&mut self, account: &Account, bytes: usize) {
        if bytes != self.bytes {
            std::hint::cold_path();
            *self = account.charge(bytes);
        }
    }

    /// Replaces `old` bytes of the charge with `new`.
    pub fn change(&mut self, account: &Account, old: usize, new: usize) {
        self.set(account, self.bytes.saturating_sub(old) + new);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if let Some(used) = &self.used {
            used.fetch_sub(self.bytes, Relaxed);
        }
    }
}

/// A queue whose capacity is charged. Call [`Self::make_room`] before each push.
pub struct ChargedQueue<T> {
    items: VecDeque<T>,
    charge: Charge,
}

impl<T> ChargedQueue<T> {
    /// The capacity that an empty one may keep.
    const KEPT: usize = 128;

    /// Says whether one more item fits, or can be paid for.
    #[inline(always)]
    pub fn make_room(&mut self, account: &Account) -> bool {
        self.items.len() < self.items.capacity() || self.grow(account)
    }

    #[cold]
    fn grow(&mut self, account: &Account) -> bool {
        if account.is_spent() {
            return false;
        }
        self.items.reserve(1);
        (self.charge).set(account, self.items.capacity() * size_of::<T>());
        true
    }

    /// Frees a long queue that is now empty.
    #[inline(always)]
    pub fn trim(&mut self) {
        if self.items.capacity() > Self::KEPT && self.items.is_empty() {
            *self = Self::default();
        }
    }
}

impl<T> Default for ChargedQueue<T> {
    fn default() -> Self {
        Self {
            items: VecDeque::new(),
            charge: Charge::default(),
        }
    }
}

impl<T> Deref for ChargedQueue<T> {
    type Target = VecDeque<T>;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.items
    }
}

impl<T> DerefMut for ChargedQueue<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.items
    }
}

//! A FIFO queue from which one key's items can be removed without visiting any other's.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::hash::Hash;

pub struct KeyedQueue<K, T> {
    /// By position, counted from the first item that was ever pushed.
    items: BTreeMap<u64, (K, T)>,
    /// The positions of each key that has any items, in order.
    by_key: HashMap<K, VecDeque<u64>>,
    pushed: u64,
}

impl<K: Copy + Eq + Hash, T> KeyedQueue<K, T> {
    pub fn new() -> Self {
        Self {
            items: BTreeMap::new(),
            by_key: HashMap::new(),
            pushed: 0,
        }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    pub fn len(&self) -> usize {
        self.items.len()
    }

    pub fn count(&self, key: K) -> usize {
        self.by_key.get(&key).map_or(0, VecDeque::len)
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.items.values().map(|(_, item)| item)
    }

    pub fn first_mut(&mut self) -> Option<(K, &mut T)> {
        let (key, item) = self.items.values_mut().next()?;
        Some((*key, item))
    }

    pub fn push(&mut self, key: K, item: T) {
        self.pushed += 1;
        self.items.insert(self.pushed, (key, item));
        self.by_key.entry(key).or_default().push_back(self.pushed);
    }

    pub fn pop(&mut self) -> Option<T> {
        let (_, (key, item)) = self.items.pop_first()?;
        let positions = self.by_key.get_mut(&key)?;
        positions.pop_front();
        if positions.is_empty() {
            self.by_key.remove(&key);
        }
        Some(item)
    }

    /// Removes the items of `key` that are `wanted`, and returns them in order.
    pub fn remove_if(&mut self, key: K, wanted: impl Fn(&T) -> bool) -> Vec<T> {
        let positions = self.by_key.remove(&key).into_iter().flatten();
        let (taken, kept): (VecDeque<_>, _) = positions.partition(|at| wanted(&self.items[at].1));
        if !kept.is_empty() {
            self.by_key.insert(key, kept);
        }
        let taken = taken.iter().filter_map(|at| self.items.remove(at));
        taken.map(|(_, item)| item).collect()
    }
}

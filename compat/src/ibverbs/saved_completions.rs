//! Completions that have left a CQ's ring, and that the program has yet to poll.

use std::collections::{BTreeMap, BTreeSet};

use uhca::{Completion, Qpn};

/// A queue from which one QP's completions can be taken without visiting any other's.
#[derive(Default)]
pub struct SavedCompletions {
    /// In order of arrival.
    completions: BTreeMap<u64, Completion>,
    /// The same keys, ordered by QPN.
    by_qp: BTreeSet<(u32, u64)>,
}

impl SavedCompletions {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.completions.is_empty()
    }

    pub fn len(&self) -> usize {
        self.completions.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Completion> {
        self.completions.values()
    }

    pub fn push(&mut self, completion: Completion) {
        let key = (self.completions.last_key_value()).map_or(0, |(last, _)| last + 1);
        self.by_qp.insert((completion.qpn.get(), key));
        self.completions.insert(key, completion);
    }

    /// Takes completions, oldest first, for as long as it is iterated.
    pub fn drain(&mut self) -> impl Iterator<Item = Completion> {
        std::iter::from_fn(|| {
            let (key, completion) = self.completions.pop_first()?;
            self.by_qp.remove(&(completion.qpn.get(), key));
            Some(completion)
        })
    }

    pub fn discard(&mut self, qpn: Qpn) {
        let own = (qpn.get(), 0)..=(qpn.get(), u64::MAX);
        for (_, key) in self.by_qp.extract_if(own, |_| true) {
            self.completions.remove(&key);
        }
    }
}

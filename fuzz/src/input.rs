//! A fuzzer's input, as a series of choices.

use std::cell::RefCell;
use std::rc::Rc;
use std::vec;

/// Clones draw on the same bytes. Once those are used up, each choice is the first and mildest.
#[derive(Clone)]
pub struct FuzzInput(Rc<RefCell<vec::IntoIter<u8>>>);

impl FuzzInput {
    pub fn new(input: &[u8]) -> Self {
        Self(Rc::new(RefCell::new(Vec::from(input).into_iter())))
    }

    pub fn is_empty(&self) -> bool {
        self.0.borrow().len() == 0
    }

    pub fn byte(&self) -> u8 {
        self.0.borrow_mut().next().unwrap_or(0)
    }

    pub fn bytes(&self, len: usize) -> Vec<u8> {
        (0..len).map(|_| self.byte()).collect()
    }

    /// Uses only as many bytes as `limit` needs.
    pub fn below(&self, limit: usize) -> usize {
        let (mut value, mut range): (usize, usize) = (0, 1);
        while range < limit {
            (value, range) = (value << 8 | usize::from(self.byte()), range << 8);
        }
        value % limit
    }

    pub fn one_in(&self, chances: usize) -> bool {
        self.below(chances) == chances - 1
    }

    pub fn pick<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Mostly one of `usual`; otherwise an extreme, or any number.
    pub fn number(&self, usual: &[u64]) -> u64 {
        match self.below(16) {
            ..13 => self.pick(usual),
            13 => u64::MAX - u64::from(self.byte()),
            14 => 1 << self.below(64),
            _ => u64::from_be_bytes(std::array::from_fn(|_| self.byte())),
        }
    }

    /// Changes a few bits, bytes or words, the last mostly to extremes.
    pub fn damage(&self, bytes: &mut [u8]) {
        if bytes.is_empty() {
            return;
        }
        for _ in 0..=self.below(3) {
            let (at, value) = (self.below(bytes.len()), self.byte());
            match self.below(3) {
                0 => bytes[at] ^= 1 << (value % 8),
                1 => bytes[at] = value,
                _ => {
                    let fill = self.pick(&[0, 0xff, value]);
                    let words = bytes[at - at % 4..].iter_mut().take(4 << (value % 2));
                    words.for_each(|byte| *byte = fill);
                }
            }
        }
    }
}

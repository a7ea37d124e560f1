//! A BAR: mapped memory or a call, so that a doorbell costs a branch and a store.

use std::sync::Arc;

use uhca_fw_cmds::Word;

use super::barrier;
use super::vfio::MappedBar;

/// A PCI BAR. Reads outside it give all ones, and writes there are dropped.
#[derive(Clone)]
pub(crate) enum Bar {
    Mapped(MappedBar),
    Called(Arc<Callee>),
}

/// A BAR that is code: a model card's, or a tap on another.
pub(crate) trait Registers: Send + Sync {
    fn len(&self) -> usize;

    fn read(&self, offset: usize) -> [u8; 4];

    /// Writes one word or two.
    fn write(&self, offset: usize, bytes: &[u8]);
}

/// Boxed, so that a [`Bar`] holds it by one word.
pub(crate) struct Callee(Box<dyn Registers>);

impl Callee {
    /// The instruction-count benchmark knows this function by name, and leaves out its cost.
    #[inline(never)]
    fn write(&self, offset: usize, bytes: &[u8]) {
        self.0.write(offset, bytes);
    }
}

impl Bar {
    pub fn called(registers: impl Registers + 'static) -> Self {
        Self::Called(Arc::new(Callee(Box::new(registers))))
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Mapped(bar) => bar.len(),
            Self::Called(callee) => callee.0.len(),
        }
    }

    pub fn read(&self, offset: usize) -> Word {
        let word = Word::from_bytes(match self {
            Self::Mapped(bar) => bar.read32(offset).to_ne_bytes(),
            Self::Called(callee) => callee.0.read(offset),
        });
        barrier::from_device();
        word
    }

    /// Writes one word, after every earlier store to DMA memory.
    #[inline(always)]
    pub fn write(&self, offset: usize, [word]: [Word; 1]) {
        barrier::to_device();
        match self {
            Self::Mapped(bar) => bar.write32(offset, u32::from_ne_bytes(word.to_bytes())),
            Self::Called(callee) => callee.write(offset, &word.to_bytes()),
        }
    }

    /// Writes two words in one store, so that no other thread's doorbell can come between them.
    #[inline(always)]
    pub fn write_pair(&self, offset: usize, words: [Word; 2]) {
        let bytes: [u8; 8] = zerocopy::transmute!(words);
        barrier::to_device();
        match self {
            Self::Mapped(bar) => bar.write64(offset, u64::from_ne_bytes(bytes)),
            Self::Called(callee) => callee.write(offset, &bytes),
        }
    }
}

const _: () = assert!(
    size_of::<usize>() == 8,
    "two-word doorbells need 64-bit stores"
);

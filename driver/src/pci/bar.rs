//! A BAR: mapped memory or a call, so that a doorbell costs a branch and a store.

use std::sync::Arc;

use uhca_fw_cmds::Word;
use zerocopy::FromBytes;

use super::barrier;
use super::vfio::MappedBar;
use crate::trace::Tap;

/// Reads outside it give all ones, and writes there are dropped.
#[derive(Clone)]
pub(crate) enum Bar {
    Mapped(MappedBar),
    Called(Arc<Callee>),
}

pub(crate) enum Callee {
    #[cfg(feature = "model")]
    Model(super::model::ModelBar),
    Tapped(Tap),
}

impl Callee {
    /// The count of instructions knows this by its name, and leaves out what it does.
    #[inline(never)]
    fn write(&self, offset: usize, bytes: &[u8]) {
        match self {
            #[cfg(feature = "model")]
            Self::Model(bar) => bar.write(offset, bytes),
            Self::Tapped(tap) => {
                tap.show(offset, bytes);
                match <[Word]>::ref_from_bytes(bytes) {
                    Ok(&[first, second]) => tap.bar.write_pair(offset, [first, second]),
                    Ok(&[word]) => tap.bar.write(offset, [word]),
                    _ => unreachable!("a BAR takes one word or two"),
                }
            }
        }
    }
}

impl Bar {
    #[cfg(feature = "model")]
    pub fn model(bar: super::model::ModelBar) -> Self {
        Self::Called(Arc::new(Callee::Model(bar)))
    }

    pub fn tapped(tap: Tap) -> Self {
        Self::Called(Arc::new(Callee::Tapped(tap)))
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Mapped(bar) => bar.len(),
            Self::Called(callee) => match &**callee {
                #[cfg(feature = "model")]
                Callee::Model(bar) => bar.len(),
                Callee::Tapped(tap) => tap.bar.len(),
            },
        }
    }

    pub fn read(&self, offset: usize) -> Word {
        let word = Word::from_bytes(match self {
            Self::Mapped(bar) => bar.read32(offset).to_ne_bytes(),
            Self::Called(callee) => match &**callee {
                #[cfg(feature = "model")]
                Callee::Model(bar) => bar.read(offset),
                Callee::Tapped(tap) => tap.bar.read(offset).to_bytes(),
            },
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

    /// Called by a poll that found nothing. A model makes progress here.
    #[inline]
    pub fn idle(&self) {
        #[cfg(feature = "model")]
        if let Self::Called(callee) = self
            && let Callee::Model(bar) = &**callee
        {
            bar.idle();
        }
    }
}

const _: () = assert!(
    size_of::<usize>() == 8,
    "two-word doorbells need 64-bit stores"
);

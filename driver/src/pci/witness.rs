//! Lets a seeded model card look after each store to a ring, which is how their order is checked.
//!
//! Only a build with debug assertions and the model does that. In any other, these types are empty.

pub(crate) use chosen::{Sight, Witness};

#[cfg(all(debug_assertions, feature = "model"))]
mod chosen {
    use uhca_hw_model::Slot;

    /// Who watches a range of DMA memory.
    #[derive(Clone, Default)]
    pub(crate) struct Witness(Option<Slot>);

    /// A witness, and the bus address from which offsets count.
    #[derive(Clone, Copy)]
    pub(crate) struct Sight<'a>(&'a Witness, u64);

    impl Witness {
        pub fn of(slot: &Slot) -> Self {
            Self(slot.fabric().seed().map(|_| slot.clone()))
        }

        pub fn at(&self, iova: u64) -> Sight<'_> {
            Sight(self, iova)
        }
    }

    impl Sight<'_> {
        pub fn stored(self, offset: usize) {
            if let Self(Witness(Some(slot)), iova) = self {
                slot.notice_store(iova + offset as u64);
            }
        }
    }
}

#[cfg(not(all(debug_assertions, feature = "model")))]
mod chosen {
    use std::marker::PhantomData;

    #[derive(Clone, Default)]
    pub(crate) struct Witness(());

    #[derive(Clone, Copy)]
    pub(crate) struct Sight<'a>(PhantomData<&'a Witness>);

    impl Witness {
        #[cfg(feature = "model")]
        pub fn of(_: &uhca_hw_model::Slot) -> Self {
            Self(())
        }

        #[inline(always)]
        pub fn at(&self, _: u64) -> Sight<'_> {
            Sight(PhantomData)
        }
    }

    impl Sight<'_> {
        #[inline(always)]
        pub fn stored(self, _: usize) {}
    }
}

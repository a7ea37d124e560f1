//! Memory that a card shares with its host: what each sees of the other, and what the model spends.

mod budget;
mod faults;
mod tearing;

#[global_allocator]
static ALLOCATOR: uhca_tests::heap::Counting = uhca_tests::heap::Counting;

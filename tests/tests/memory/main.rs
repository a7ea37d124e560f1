//! Memory that a card shares with its host: what each sees of the other, and what the model spends.

mod faults;
mod panics;
mod words;

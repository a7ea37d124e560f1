//! Opening and closing every model card through the public API: as built, broken, and unusual.

mod card;
mod failures;
mod hosts;
mod identity;
mod lifecycle;
mod limits;
mod names;
mod placement;
mod refusals;
mod reports;
mod selftest;
mod tables;
mod unusual_cards;

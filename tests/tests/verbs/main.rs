//! Every verb, through the driver's public API, on every model card.

mod batches;
mod cq;
mod errors;
mod failed;
mod for_c;
mod memory;
mod raw;
mod rc;
mod runs;
mod scale;
mod srq;
mod states;
mod trains;
mod unreliable;
mod waiting;
mod wake_ups;
mod windows;

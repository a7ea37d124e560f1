//! The model through a slot's bare registers, with no driver.

mod answers;
mod connectx3pro;
mod extremes;
mod host;
mod ipxe;
mod memory_rules;
mod mlx;
mod multicast;
mod queues;
mod real_cards;
mod ring_rules;
mod rules;
mod withheld;

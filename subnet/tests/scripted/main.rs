//! The manager on small scripted fabrics, whose nodes are no more than their attributes.

mod bring_up;
mod election;
mod fabric;
mod multicast;
mod node;
mod random;
mod sa;

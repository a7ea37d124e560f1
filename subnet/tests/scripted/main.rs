//! The manager on small scripted fabrics, whose nodes are no more than their attributes.

mod administrator;
mod bring_up;
mod fabric;
mod managers;
mod multicast;
mod node;
mod noise;

//! rdma_cm's policy for IP addresses: which port or multicast group each stands for.

mod hosts;
mod multicast;

pub use hosts::Hosts;
pub use multicast::UDP_QKEY;

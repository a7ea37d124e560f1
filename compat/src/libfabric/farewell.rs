//! Telling each peer that its connection is over, as the kernel does for a process that exits.

use std::sync::{Mutex, Weak};

use super::endpoint::Endpoint;
use crate::process::{PerProcess, lock, lock_soon};

static ENDPOINTS: PerProcess<Mutex<Vec<Weak<Endpoint>>>> = PerProcess::new();

pub fn watch(endpoint: &Weak<Endpoint>) {
    let mut all = lock(ENDPOINTS.get());
    all.retain(|other| other.strong_count() > 0);
    all.push(endpoint.clone());
}

pub fn exit() {
    let all = lock_soon(ENDPOINTS.get()).map_or(Vec::new(), |all| all.clone());
    for endpoint in all.iter().filter_map(Weak::upgrade) {
        endpoint.hang_up();
    }
}

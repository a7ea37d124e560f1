//! What the program holds by pointer, and its other threads may still be using as it lets go.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use crate::boundary::{Errno, Object, Result};
use crate::process::lock;

/// Objects by their addresses. Any other pointer, null or freed or a parent's, gives `EINVAL`.
pub struct Registry<C, T>(Mutex<BTreeMap<usize, Arc<Object<C, T>>>>);

impl<C, T> Default for Registry<C, T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<C, T> Registry<C, T> {
    pub fn add(&self, object: Object<C, T>) -> Arc<Object<C, T>> {
        let object = Arc::new(object);
        lock(&self.0).insert(object.c().addr(), object.clone());
        object
    }

    pub fn find(&self, c: *mut C) -> Result<Arc<Object<C, T>>> {
        lock(&self.0).get(&c.addr()).cloned().ok_or(Errno::INVAL)
    }

    pub fn remove(&self, c: *mut C) -> Result<Arc<Object<C, T>>> {
        lock(&self.0).remove(&c.addr()).ok_or(Errno::INVAL)
    }

    pub fn all(&self) -> Vec<Arc<Object<C, T>>> {
        lock(&self.0).values().cloned().collect()
    }
}

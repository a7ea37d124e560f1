//! What we use of `<infiniband/verbs.h>`.

mod device;
mod queues;
mod work;

pub use device::*;
pub use queues::*;
pub use work::*;

//! What we use of `<infiniband/verbs.h>`.

mod device;
mod newer;
mod queues;
mod work;

pub use device::*;
pub use newer::*;
pub use queues::*;
pub use work::*;

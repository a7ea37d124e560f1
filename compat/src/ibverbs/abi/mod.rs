//! What we use of `<infiniband/verbs.h>`.

mod device;
mod extended;
mod newer;
mod queues;
mod work;

pub use device::*;
pub use extended::*;
pub use newer::*;
pub use queues::*;
pub use work::*;

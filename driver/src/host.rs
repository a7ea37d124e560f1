//! The host's cards as Linux shows them, without opening any.
//!
//! ```
//! for function in uhca::host::Sysfs::host().mellanox() {
//!     match function.card() {
//!         Ok(card) => println!("{}: {card} on {:?}", function.address, function.driver),
//!         Err(why) => println!("{why}"),
//!     }
//! }
//! ```

pub use crate::pci::vfio::{PciFunction, Sysfs};

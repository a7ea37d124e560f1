//! Our own subnet manager, on one of a device's ports.
//!
//! ```
//! use std::time::Duration;
//! use uhca::model::{Fabric, Manager, Topology};
//!
//! let fabric = Fabric::stepped_with(&Topology::back_to_back(), Manager::None);
//! let (near, far) = (fabric.open("sinai")?, fabric.open("connectx3")?);
//! let _role = near.manage_subnet(1, Default::default(), |event| println!("{event}"))?;
//! assert_eq!(far.wait_until_active(1, Duration::from_secs(5))?.lid, uhca::Lid(2));
//! # Ok::<(), uhca::Error>(())
//! ```

use std::time::Duration;

use uhca_ib_wire::MadAddress;
use uhca_ib_wire::mad::Mad;

pub use uhca_subnet::{Cause, SmEvent, SmOptions, SmState};

use crate::device::Device;
use crate::error::Result;
use crate::hca;
use crate::sm::{Manager, SmRole};

struct OwnSm<F> {
    manager: uhca_subnet::Manager,
    on_event: F,
}

impl Device {
    /// Manages the subnet on `port` until the role is dropped, unless another SM does.
    ///
    /// The device's event loop runs the SM, and calls `on_event` with what it does; `on_event` must
    /// not block. On a real subnet, set [`SmOptions::sweep_every`].
    pub fn manage_subnet(
        &self,
        port: u8,
        options: SmOptions,
        on_event: impl FnMut(SmEvent) + Send + 'static,
    ) -> Result<SmRole> {
        let manager = uhca_subnet::Manager::new(options);
        self.host_manager(port, OwnSm { manager, on_event })
    }
}

impl<F: FnMut(SmEvent) + Send> Manager for OwnSm<F> {
    fn receive(&mut self, now: Duration, mad: &Mad, from: &MadAddress) {
        self.manager.receive(now, mad, *from);
    }

    fn changed(&mut self, _: Duration, event: hca::Event) {
        if matches!(event, hca::Event::PortDown(_)) {
            self.manager.sweep_now();
        }
    }

    fn step(&mut self, now: Duration, send: &mut dyn FnMut(&Mad, &MadAddress)) -> Option<Duration> {
        while let Some((mad, to)) = self.manager.poll(now) {
            send(&mad, &to);
        }
        while let Some(event) = self.manager.next_event() {
            (self.on_event)(event);
        }
        self.manager.next_deadline()
    }
}

//! The transports, as types: a request that a transport lacks does not compile.

use uhca_fw_cmds::context::Service;

/// [`Rc`], [`Uc`] or [`Ud`].
#[expect(private_bounds, reason = "it is sealed")]
pub trait Transport: sealed::Sealed + Send + Sync + 'static {}

/// A transport whose QPs have one peer: [`Rc`] or [`Uc`].
pub trait Connected: Transport {}

pub(super) mod sealed {
    pub(crate) trait Sealed {
        const SERVICE: super::Service;
    }
}

macro_rules! transports {
    ($($(#[$doc:meta])* $name:ident = $service:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        pub enum $name {}

        impl sealed::Sealed for $name {
            const SERVICE: Service = Service::$service;
        }

        impl Transport for $name {}
    )*};
}

transports! {
    /// A reliable connection (`IBV_QPT_RC`): sends, RDMA writes and reads, and atomics, each
    /// carried out once and in order.
    Rc = RC;
    /// An unreliable connection (`IBV_QPT_UC`): sends and RDMA writes, dropped if a packet is lost.
    Uc = UC;
    /// Unreliable datagrams (`IBV_QPT_UD`): sends of one packet, to any UD QP.
    Ud = UD;
}

impl Connected for Rc {}
impl Connected for Uc {}

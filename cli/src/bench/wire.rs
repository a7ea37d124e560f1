//! What differs between the transports: how a QP finds its peer, and how it sends to it.

use uhca::{Ah, Batch, Endpoint, Path, Pd, Qp, QpOptions, Qpn, Rc, Refused, Request, Source};
use uhca::{Result, Transport, Uc, Ud};

pub trait Wire: Transport + Sized {
    /// The bytes of a receive that come before the message.
    const HEADER_BYTES: usize;
    /// What each send must say of the peer.
    type Address;

    fn connect(
        qp: &mut Qp<Self>,
        pd: &Pd,
        options: &QpOptions,
        peer: &Endpoint,
    ) -> Result<Self::Address>;

    fn send(
        batch: &mut Batch<'_, Self>,
        source: impl Source,
        to: &Self::Address,
        request: Request,
    ) -> Result<(), Refused>;
}

macro_rules! connected {
    ($($transport:ty),*) => {$(
        impl Wire for $transport {
            const HEADER_BYTES: usize = 0;
            type Address = ();

            fn connect(qp: &mut Qp<Self>, _: &Pd, _: &QpOptions, peer: &Endpoint) -> Result<()> {
                qp.connect(peer)
            }

            #[inline(always)]
            fn send(
                batch: &mut Batch<'_, Self>,
                source: impl Source,
                (): &(),
                request: Request,
            ) -> Result<(), Refused> {
                batch.send(source, request)
            }
        }
    )*};
}

connected!(Rc, Uc);

pub struct Destination {
    port: Ah,
    qpn: Qpn,
    qkey: u32,
}

impl Wire for Ud {
    /// Room for a GRH.
    const HEADER_BYTES: usize = 40;
    type Address = Destination;

    fn connect(
        qp: &mut Qp<Self>,
        pd: &Pd,
        options: &QpOptions,
        peer: &Endpoint,
    ) -> Result<Destination> {
        qp.activate()?;
        Ok(Destination {
            port: pd.create_ah(options.port, &Path::to(peer.lid))?,
            qpn: peer.qpn,
            qkey: options.qkey,
        })
    }

    #[inline(always)]
    fn send(
        batch: &mut Batch<'_, Self>,
        source: impl Source,
        to: &Destination,
        request: Request,
    ) -> Result<(), Refused> {
        batch.send_to(source, &to.port, to.qpn, to.qkey, request)
    }
}

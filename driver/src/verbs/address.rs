//! Where packets go.

use uhca_fw_cmds::context::Route;
use uhca_fw_cmds::wqe::DatagramSegment;
use uhca_fw_cmds::{Family, Layout, mthca};
use uhca_ib_wire::mad::PortInfo;

use super::Hca;
use crate::error::within;
use crate::{Gid, Lid, Mtu, Pd, Psn, Qpn, Rate, Result};

settings! {
    /// All that one end of a connection must tell the other. See [`Qp::endpoint`](crate::Qp::endpoint).
    pub struct Endpoint {
        /// Its port's address.
        lid: Lid = Lid(0),
        /// Its QP.
        qpn: Qpn = Qpn::new(0),
        /// The PSN of its first request.
        psn: Psn = Psn::new(0),
        /// The largest MTU that it can use.
        mtu: Mtu = Mtu::B1024,
        /// The reads and atomics that it serves at once.
        max_dest_rd_atomic: u32 = 1,
    }
}

settings! {
    /// The way to a port.
    pub struct Path {
        /// The port's address.
        dlid: Lid = Lid(0),
        /// The service level, up to 15.
        sl: u8 = 0,
        /// The low bits of our own LID, where our port has several.
        path_bits: u8 = 0,
        /// The rate that packets are held to, where the way is slower than our port.
        rate: Option<Rate> = None,
        /// What the GRH says, if packets are to have one.
        global: Option<GlobalRoute> = None,
    }
}

settings! {
    /// What a global route header says.
    pub struct GlobalRoute {
        /// The port addressed.
        dgid: Gid = Gid([0; 16]),
        /// Which of our port's GIDs is the source.
        gid_index: u8 = 0,
        /// The routers that a packet may pass.
        hop_limit: u8 = 1,
        /// The traffic class.
        traffic_class: u8 = 0,
        /// The flow label, 20 bits.
        flow_label: u32 = 0,
    }
}

impl Path {
    /// The way to `dlid`, with no GRH, at service level 0.
    pub fn to(dlid: Lid) -> Self {
        Self::default().dlid(dlid)
    }

    /// As a QP's context holds it.
    pub(crate) fn route(&self, hca: &Hca, port: u8) -> Result<Route> {
        self.route_for(Holder::Qp, hca, port)
    }

    fn route_for(&self, holder: Holder, hca: &Hca, port: u8) -> Result<Route> {
        let limits = hca.port_limits(port)?;
        within("a path's LID", self.dlid.0, hca.strict.into(), u16::MAX)?;
        within("a path's service level", self.sl, 0, 15u8)?;
        within("a path's path bits", self.path_bits, 0, 127u8)?;
        let local = Route {
            dlid: self.dlid.0,
            level: self.sl,
            path_bits: self.path_bits,
            rate: self.rate_code(hca, port, holder)?,
            ..Default::default()
        };
        let Some(GlobalRoute {
            dgid,
            gid_index,
            hop_limit,
            traffic_class,
            flow_label,
        }) = self.global
        else {
            return Ok(local);
        };
        within(
            "a path's GID index",
            gid_index,
            0,
            (1u32 << limits.log_gids.min(7)) - 1,
        )?;
        within("a path's flow label", flow_label, 0, (1u32 << 20) - 1)?;
        Ok(Route {
            global: true,
            dgid: dgid.0,
            gid_index,
            hop_limit,
            traffic_class,
            flow_label,
            ..local
        })
    }

    fn rate_code(&self, hca: &Hca, port: u8, holder: Holder) -> Result<u8> {
        let Some(rate) = self.rate else { return Ok(0) };
        let firmware = &hca.firmware;
        let info: PortInfo = firmware.commands.ask(port, port.into())?;
        let offered = firmware.limits.rates;
        Ok(static_rate(
            firmware.family,
            holder,
            offered,
            info.rate(),
            rate,
        ))
    }

    /// Its rate is left out, as the card may have been given a lower one.
    pub(super) fn from_route(route: &Route) -> Self {
        let Route {
            dgid,
            gid_index,
            hop_limit,
            traffic_class,
            flow_label,
            ..
        } = *route;
        let global = route.global.then_some(GlobalRoute {
            dgid: Gid(dgid),
            gid_index,
            hop_limit,
            traffic_class,
            flow_label,
        });
        Self {
            dlid: Lid(route.dlid),
            sl: route.level,
            path_bits: route.path_bits,
            rate: None,
            global,
        }
    }
}

/// What a route is for.
#[derive(Clone, Copy)]
enum Holder {
    Qp,
    Ah,
}

/// The card's code for the fastest rate within `wanted` among those `offered`, or else the slowest.
fn static_rate(family: Family, holder: Holder, offered: u16, port: Rate, wanted: Rate) -> u8 {
    let mut choices: Vec<(u32, u8)> = match family {
        Family::Mthca => (Route::MTHCA_RATES.iter())
            .map(|&(code, divisor)| (port.mbps() / divisor, code))
            .collect(),
        Family::Mlx4 => Rate::all()
            .map(|rate| (rate.mbps(), rate.code() + Route::MLX4_RATE_BIAS))
            .collect(),
    };
    choices.retain(|&(_, code)| match (family, holder) {
        (Family::Mlx4, Holder::Qp) => Route::mlx4_qp_takes(code, offered),
        // Firmware that names none is taken to have all, as by libmlx4 and Linux's mthca.
        _ => offered == 0 || u32::from(offered) >> code & 1 == 1,
    });
    choices.push((port.mbps(), 0));
    let within = choices.iter().filter(|(mbps, _)| *mbps <= wanted.mbps());
    match within.max().or(choices.iter().min()) {
        Some(&(mbps, code)) if mbps < port.mbps() => code,
        _ => 0,
    }
}

/// An address handle: where UD sends go. A send copies it, so it may be dropped at once.
#[derive(Clone, Debug)]
pub struct Ah {
    /// The segment, less its QP and Q_Key.
    pub(super) segment: <DatagramSegment as Layout>::Raw,
    pub(super) device: u32,
}

impl Pd {
    /// Makes an address handle for this domain's UD QPs on `port`.
    pub fn create_ah(&self, port: u8, path: &Path) -> Result<Ah> {
        let (hca, family) = (self.hca(), self.hca().firmware.family);
        let limits = hca.port_limits(port)?;
        let mut route = path.route_for(Holder::Ah, hca, port)?;
        match (family, route.global) {
            // mthca's ports share one table of GIDs here.
            (Family::Mthca, true) => route.gid_index += (port - 1) << limits.log_gids.min(7),
            (Family::Mthca, false) => route.dgid = mthca::LOCAL_DGID,
            (Family::Mlx4, _) => {}
        }
        let segment = DatagramSegment {
            port,
            pd: self.number(),
            route,
            message_size: DatagramSegment::MESSAGE_2K,
            ..Default::default()
        };
        Ok(Ah {
            segment: segment.encode_for(family),
            device: hca.id,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The codes are those that Linux's drivers choose.
    #[test]
    fn a_static_rate_is_never_above_the_one_wanted() {
        let cases = [
            (Family::Mthca, 0, 20_000, 20_000, 0),
            (Family::Mthca, 0, 20_000, 10_000, 3),
            (Family::Mthca, 0, 20_000, 5_000, 1),
            (Family::Mthca, 0xf, 20_000, 2_500, 2),
            (Family::Mthca, 0x3, 10_000, 5_000, 1),
            (Family::Mlx4, 0, 40_000, 10_000, 8),
            (Family::Mlx4, 1 << 7 | 1 << 8, 40_000, 20_000, 8),
        ];
        for (family, offered, port, wanted, code) in cases {
            let [port, wanted] = [port, wanted].map(Rate::at_most);
            let found = static_rate(family, Holder::Ah, offered, port, wanted);
            assert_eq!(found, code, "{wanted}");
        }
    }

    /// As `_mlx4_set_path` does.
    #[test]
    fn an_mlx4_qp_falls_back_on_the_slowest_rate() {
        let [port, wanted] = [56_000, 10_000].map(Rate::at_most);
        let code = |offered, wanted| static_rate(Family::Mlx4, Holder::Qp, offered, port, wanted);
        assert_eq!(
            [code(0, wanted), code(1 << 8, wanted), code(0, port)],
            [7, 8, 0]
        );
    }
}

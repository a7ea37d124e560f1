//! What a card and its ports say about themselves.

use uhca_fw_cmds::command::QueryAdapter;
use uhca_fw_cmds::icm::Object;
use uhca_fw_cmds::pci::config;
use uhca_fw_cmds::query::{Adapter, WindowFeatures};
use uhca_fw_cmds::wqe::{
    self, CONTROL_BYTES, DataSegment, DatagramSegment, MIN_STRIDE_BYTES, UNIT_BYTES,
};
use uhca_fw_cmds::{Family, Layout};
use uhca_ib_wire::mad::{GuidInfo, MellanoxPortInfo, NodeInfo, PortInfo};

use super::device::Hca;
use crate::firmware::Firmware;
use crate::rings::SendShape;
use crate::{Error, Gid, Guid, Lid, Mtu, PciAddress, PcieLink, PortState, Rate, Result, Speed};

/// The IOMMU mappings that are left for the firmware, and for the tables of the regions.
const OWN_MAPPINGS: u32 = 255;

/// What a card is.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// `sinai`, `arbel`, `connectx2`, `connectx3` or `connectx3pro`.
    pub card: &'static str,
    /// Its family, by the name of Linux's driver: `mthca` or `mlx4`.
    pub family: &'static str,
    /// Where a real card is; `None` for a model.
    pub address: Option<PciAddress>,
    /// The NUMA node of its slot, if the host says.
    pub numa_node: Option<u32>,
    /// Its PCIe link, if its configuration space shows one.
    pub pcie: Option<PcieLink>,
    /// Its PCI vendor id.
    pub vendor_id: u16,
    /// Its PCI device id.
    pub device_id: u16,
    /// Its PCI revision.
    pub revision: u8,
    /// Its firmware's version.
    pub firmware: String,
    /// The board's name, by which firmware images are chosen.
    pub board_id: String,
    /// The node's GUID.
    pub node_guid: Guid,
    /// The GUID of the system that it is part of.
    pub system_image_guid: Guid,
    /// How many ports it has.
    pub ports: u8,
    /// What it can hold.
    pub limits: Limits,
}

/// The most that a device takes: its firmware's limits, and the [`Options`](crate::Options) that it
/// was opened with. Each holds for every transport.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Protection domains.
    pub pds: u32,
    /// Memory regions. On InfiniHost each queue takes one too.
    pub regions: u32,
    /// Those of them that can be [your own memory](crate::Pd::register), since each such takes one
    /// of the IOMMU's mappings. `uhca bind` lets the host allow enough for all.
    pub registrations: u32,
    /// Translation entries, which regions and queues share.
    pub translations: u32,
    /// Completion queues.
    pub cqs: u32,
    /// Completions in one CQ.
    pub cq_depth: u32,
    /// Queue pairs.
    pub qps: u32,
    /// Requests in one send queue.
    pub send_depth: u32,
    /// Requests in one receive queue.
    pub receive_depth: u32,
    /// Gather entries in one send request.
    pub max_send_sge: u32,
    /// Scatter entries in one RDMA read.
    pub max_sge_rd: u32,
    /// Scatter entries in one receive request.
    pub max_recv_sge: u32,
    /// Inline bytes in one request. On RC and UC there is room for a few more.
    pub inline_bytes: u32,
    /// With [`Options::blueflame`](crate::Options#structfield.blueflame): the inline bytes that a
    /// lone request can have and be pushed. `None` if the card has no BlueFlame.
    pub blueflame_inline_bytes: Option<u32>,
    /// Bytes in one message on a connection. A datagram's limit is its port's MTU.
    pub message_bytes: u32,
    /// Reads and atomics that a QP can have in flight.
    pub max_rd_atomic: u32,
    /// Reads and atomics that a QP can serve at once.
    pub max_dest_rd_atomic: u32,
    /// It acknowledges a request within 4.096 µs × 2^`ack_delay`.
    pub ack_delay: u8,
    /// Shared receive queues; 0 if the firmware does not offer them.
    pub srqs: u32,
    /// Requests in one shared receive queue.
    pub srq_depth: u32,
    /// Scatter entries in one of its requests.
    pub max_srq_sge: u32,
    /// Multicast groups with QPs attached; 0 if the firmware does not offer multicast.
    pub groups: u32,
    /// QPs attached to one of them.
    pub group_qps: u32,
    /// Whether it has compare-and-swap and fetch-and-add.
    pub atomics: bool,
    /// Whether it has type 2 memory windows, and requests that close them.
    pub windows: bool,
    /// Whether it has type 1 memory windows, which only [`Pd::create_raw_window`](crate::Pd::create_raw_window) makes.
    pub type_1_windows: bool,
    /// Whether a region can be [registered anew](crate::Mr::reregister) under its key.
    pub reregistration: bool,
    /// Whether a CQ's events can be moderated.
    pub cq_moderation: bool,
    /// Whether a QP can be spared what it sends to a multicast group itself.
    pub blocks_loopback: bool,
}

impl DeviceInfo {
    pub(super) fn query(firmware: &Firmware) -> Result<Self> {
        let pci = &firmware.pci;
        let board_id =
            Adapter::reverse_words(firmware.commands.run::<QueryAdapter>(0, &())?.board_id);
        let port = firmware
            .ports
            .iter()
            .position(|port| port.runs_infiniband())
            .unwrap_or(0) as u8
            + 1;
        let node: NodeInfo = firmware.commands.ask(port, 0)?;
        let [revision] = pci.config(config::REVISION_AND_CLASS)?;
        Ok(Self {
            card: pci.card.name,
            family: match firmware.family {
                Family::Mthca => "mthca",
                Family::Mlx4 => "mlx4",
            },
            address: pci.address,
            numa_node: pci.function.numa_node(),
            pcie: pci.link()?,
            vendor_id: pci.vendor_id,
            device_id: pci.device_id,
            revision,
            firmware: firmware.about.version.to_string(),
            board_id: board_id
                .split(|&byte| byte == 0)
                .next()
                .unwrap_or_default()
                .escape_ascii()
                .to_string(),
            node_guid: Guid(node.node_guid.get()),
            system_image_guid: Guid(node.system_image_guid.get()),
            ports: firmware.limits.ports,
            limits: Limits::of(firmware),
        })
    }
}

pub(super) fn longest_send_wqe(firmware: &Firmware) -> usize {
    let units = usize::from(firmware.limits.send_wqe_bytes) / UNIT_BYTES;
    units.min(wqe::MAX_UNITS) * UNIT_BYTES
}

impl Limits {
    pub(super) fn of(firmware: &Firmware) -> Self {
        let (limits, family) = (&firmware.limits, firmware.family);
        // Past 2^15 requests, the cards' 16-bit counts could not tell a full queue from an empty one.
        let depth = |log: u8| 1u32 << log.min(15);
        let segments = |most: u8, wqe_bytes: usize, header: usize| {
            u32::from(most).min(((wqe_bytes - header) / DataSegment::BYTES) as u32)
        };
        let send_bytes = longest_send_wqe(firmware);
        let receive_bytes = usize::from(limits.receive_wqe_bytes).min(wqe::MAX_UNITS * UNIT_BYTES);
        let longest_header = CONTROL_BYTES + DatagramSegment::BYTES;
        let headroom = if family == Family::Mlx4 {
            uhca_fw_cmds::mlx4::headroom(MIN_STRIDE_BYTES)
        } else {
            0
        };
        let regions = firmware.numbers(Object::Mpt).size();
        let mappings = firmware.pci.function.max_mappings();
        let max_send_sge = segments(limits.send_segments, send_bytes, longest_header);
        Self {
            pds: firmware.pds.size(),
            regions,
            registrations: regions.min(mappings.saturating_sub(OWN_MAPPINGS)),
            translations: firmware.translation_entries,
            cqs: firmware.numbers(Object::Cq).size(),
            cq_depth: (1 << limits.log_cq_depth.min(22)) - 1,
            qps: firmware.numbers(Object::Qp).size(),
            send_depth: depth(limits.log_qp_depth) - headroom,
            receive_depth: depth(limits.log_qp_depth),
            max_send_sge,
            max_sge_rd: match family {
                Family::Mthca => max_send_sge,
                Family::Mlx4 => max_send_sge.min(uhca_fw_cmds::mlx4::MAX_READ_SEGMENTS),
            },
            max_recv_sge: segments(
                limits.receive_segments,
                receive_bytes,
                wqe::receive_header_bytes(family),
            ),
            inline_bytes: SendShape::inline_room(family, longest_header, send_bytes) as u32,
            blueflame_inline_bytes: limits.blueflame.then(|| {
                SendShape::inline_room(
                    family,
                    longest_header,
                    ((1 << limits.log_blueflame_bytes) / 2).clamp(MIN_STRIDE_BYTES, send_bytes),
                ) as u32
            }),
            message_bytes: 1 << firmware.quirks.log_message_bytes,
            max_rd_atomic: 1 << limits.log_requester_depth.min(7),
            max_dest_rd_atomic: 1 << firmware.quirks.log_responder_depth,
            ack_delay: limits.ack_delay,
            srqs: firmware.numbers(Object::Srq).size(),
            srq_depth: depth(limits.log_srq_depth) - 1,
            max_srq_sge: segments(limits.receive_segments, receive_bytes, CONTROL_BYTES),
            groups: firmware.multicast.groups,
            group_qps: firmware.multicast.members,
            atomics: limits.features.atomics,
            windows: limits.windows == WindowFeatures::ALL,
            type_1_windows: family == Family::Mlx4 && limits.features.type_1_windows,
            reregistration: family == Family::Mlx4,
            cq_moderation: family == Family::Mlx4,
            blocks_loopback: family == Family::Mlx4,
        }
    }
}

/// A port, at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// Its number.
    pub number: u8,
    /// How far it has come. Only an active port carries data.
    pub state: PortState,
    /// How far link training has come: 2 is polling for a peer, 3 disabled, 5 up.
    pub physical_state: u8,
    /// Whether it can run Ethernet too. The driver runs it as InfiniBand.
    pub dual_protocol: bool,
    /// Its address; 0 until a subnet manager gives it one.
    pub lid: Lid,
    /// How many low bits of a LID choose a path to it.
    pub lmc: u8,
    /// Its subnet manager's address.
    pub sm_lid: Lid,
    /// The service level on which to reach that manager.
    pub sm_sl: u8,
    /// A packet crosses the subnet within 4.096 µs × 2^`subnet_timeout`.
    pub subnet_timeout: u8,
    /// The most virtual lanes that it can have for data: 1, 2, 4, 8 or 15.
    pub virtual_lanes: u8,
    /// Its GUID.
    pub guid: Guid,
    /// Its first GID.
    pub gid: Gid,
    /// The MTU in use.
    pub mtu: Mtu,
    /// The largest MTU.
    pub max_mtu: Mtu,
    /// The lanes of its link: 1, 4, 8 or 12.
    pub lanes: u8,
    /// The speed of each. Without a link it is SDR.
    pub speed: Speed,
    /// That speed, in Mb/s.
    pub lane_mbps: u32,
    /// Its capability mask.
    pub capabilities: u32,
    /// Packets that it has dropped for their P_Key.
    pub pkey_violations: u16,
    /// Packets that it has dropped for their Q_Key.
    pub qkey_violations: u16,
}

impl Port {
    /// The rate of its link.
    pub fn rate(&self) -> Rate {
        self.speed.rate(self.lanes)
    }

    pub(crate) fn query(hca: &Hca, number: u8) -> Result<Self> {
        let dual_protocol = hca.port_limits(number)?.ethernet;
        let info: PortInfo = hca.firmware.commands.ask(number, number.into())?;
        let guid = Guid(hca.firmware.commands.ask::<GuidInfo>(number, 0)?.guids[0].get());
        let max_mtu = Mtu::from_code(info.max_mtu())
            .ok_or_else(|| Error::bad_answer(format!("an MTU code of {}", info.max_mtu())))?;
        let speed = speed_of(hca, number, &info)?;
        Ok(Self {
            number,
            state: PortState::from_code(info.state()),
            physical_state: info.physical_state(),
            dual_protocol,
            lid: Lid(info.lid.get()),
            lmc: info.lmc(),
            sm_lid: Lid(info.sm_lid.get()),
            sm_sl: info.sm_sl(),
            subnet_timeout: info.subnet_timeout(),
            virtual_lanes: (1 << (info.vl_cap().clamp(1, 5) - 1)).min(15),
            guid,
            gid: Gid::new(info.gid_prefix.get(), guid),
            mtu: Mtu::from_code(info.mtu()).unwrap_or(Mtu::B256),
            max_mtu,
            lanes: info.link_lanes(),
            speed,
            lane_mbps: speed.lane_mbps(),
            capabilities: info.capabilities.get(),
            pkey_violations: info.pkey_violations.get(),
            qkey_violations: info.qkey_violations.get(),
        })
    }
}

fn speed_of(hca: &Hca, port: u8, info: &PortInfo) -> Result<Speed> {
    Ok(match info.link_speed(info.capabilities.get()) {
        // Firmware may go on showing the speed of a link that is gone.
        _ if info.port_state() == PortState::Down => Speed::Sdr,
        Speed::Qdr if hca.firmware.family == Family::Mlx4 => {
            match (hca.firmware.commands).ask::<MellanoxPortInfo>(port, port.into()) {
                Ok(own) if own.fdr10_active() => Speed::Fdr10,
                // Firmware from before FDR10 does not know the attribute.
                Ok(_) | Err(Error::BadAnswer { .. }) => Speed::Qdr,
                Err(error) => return Err(error),
            }
        }
        speed => speed,
    })
}

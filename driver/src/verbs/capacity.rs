//! What a QP's queues can hold.

use uhca_fw_cmds::Layout;
use uhca_fw_cmds::context::Service;
use uhca_fw_cmds::wqe::{
    self, CONTROL_BYTES, DataSegment, DatagramSegment, RemoteSegment, UNIT_BYTES,
};

use super::attributes::QpOptions;
use crate::error::{Result, within};
use crate::hca::{Hca, longest_send_wqe};
use crate::queue::{ReceiveRing, SendShape};

/// `options`, raised to all that the rings of such a QP have room for.
pub(crate) fn round_up(hca: &Hca, service: Service, options: &QpOptions) -> QpOptions {
    let family = hca.family();
    if check(hca, service, options, false).is_err() {
        return *options;
    }
    let (limits, shape) = (&hca.limits, send_shape(hca, service, options));
    let send = shape.geometry();
    let send_bytes = send.stride.min(longest_send_wqe(&hca.firmware));
    let receive = ReceiveRing::geometry(family, options.receive_depth, options.max_recv_sge);
    let sges = |bytes: usize, most: u32| most.min((bytes / DataSegment::BYTES) as u32);
    let receive_bytes = receive.stride - wqe::receive_header_bytes(family);
    QpOptions {
        send_depth: (send.entries - SendShape::spare(family, send.stride)).min(limits.send_depth),
        max_send_sge: sges(send_bytes - shape.header_bytes, limits.max_send_sge),
        inline_bytes: SendShape::inline_room(family, shape.header_bytes, send_bytes) as u32,
        receive_depth: receive.entries,
        max_recv_sge: sges(receive_bytes, limits.max_recv_sge),
        ..*options
    }
}

pub(super) fn send_shape(hca: &Hca, service: Service, options: &QpOptions) -> SendShape {
    let family = hca.family();
    SendShape {
        family,
        depth: options.send_depth,
        header_bytes: match service {
            // The packet's headers, and a unit for its ICRC.
            Service::MLX => CONTROL_BYTES + (hca.quirks().mad_header_units + 1) * UNIT_BYTES,
            Service::UD => CONTROL_BYTES + DatagramSegment::BYTES,
            _ => CONTROL_BYTES + RemoteSegment::BYTES,
        },
        max_sge: options.max_send_sge,
        inline_bytes: options.inline_bytes,
    }
}

pub(super) fn check(hca: &Hca, service: Service, options: &QpOptions, has_srq: bool) -> Result<()> {
    let (limits, features) = (&hca.limits, &hca.firmware.limits.features);
    let offered = [
        (Service::RC, features.rc),
        (Service::UC, features.uc),
        (Service::UD, features.ud),
        (Service::MLX, true),
    ];
    hca.require(offered.contains(&(service, true)), service.meaning())?;
    hca.port_limits(options.port)?;
    within("send_depth", options.send_depth, 1, limits.send_depth)?;
    within("max_send_sge", options.max_send_sge, 1, limits.max_send_sge)?;
    let (family, longest) = (hca.family(), longest_send_wqe(&hca.firmware));
    let header_bytes = send_shape(hca, service, options).header_bytes;
    let most_inline = SendShape::inline_room(family, header_bytes, longest) as u32;
    within("inline_bytes", options.inline_bytes, 0, most_inline)?;
    let can_block = limits.blocks_loopback || !options.block_loopback;
    hca.require(can_block, "QPs that are spared their own multicast")?;
    if !has_srq {
        let most = limits.receive_depth;
        within("receive_depth", options.receive_depth, 1, most)?;
        within("max_recv_sge", options.max_recv_sge, 1, limits.max_recv_sge)?;
    }
    Ok(())
}

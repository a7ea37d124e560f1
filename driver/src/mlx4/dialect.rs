//! ConnectX's contexts.

use std::sync::Arc;

use uhca_fw_cmds::command::{InitPort, ResetMlx4Qp, ResizeMlx4Cq, SetPort};
use uhca_fw_cmds::context::{
    CqContext, QpContext, QpState, QpTransition, Schedule, Service, SpecialQps, SrqContext,
};
use uhca_fw_cmds::hcr::Status;
use uhca_fw_cmds::mlx4::{self, ArmRecord, EqDoorbell, SendDoorbell};
use uhca_fw_cmds::port::{PortLimits, PortSettings};
use uhca_fw_cmds::trace::Kind;
use uhca_fw_cmds::uar::ArmDoorbell;
use uhca_fw_cmds::{Layout, PAGE_BYTES, Word};
use uhca_ib_wire::mad::PortInfo;
use zerocopy::IntoBytes;

use super::send::{BlueFlame, Owned};
use crate::family::{CqParts, Dialect, Doorbell, QpParts, Writer};
use crate::firmware::{Commands, Firmware, RingAddress, Undo};
use crate::numbers::Numbers;
use crate::pci::{Counter, Dma, Pci};
use crate::rings::{Geometry, SendFormat};
use crate::{Error, Options, Result};

/// What Linux sets.
const LOG_ACK_INTERVAL: u8 = 8;
/// A record has a cache line to itself, as different threads write different queues'.
const RECORD_BYTES: usize = 64;

pub(super) struct Mlx4 {
    /// The UAR of every queue.
    uar: u32,
    /// The BlueFlame registers in our UAR's page. A QP has one to itself, so needs no lock.
    registers: Numbers,
    register_bytes: usize,
    secure_host: bool,
}

impl Mlx4 {
    pub fn new(firmware: &Firmware, options: &Options, secure_host: bool) -> Self {
        let limits = &firmware.limits;
        let register_bytes: usize = 1 << limits.log_blueflame_bytes;
        let in_bar = 2 * limits.uar_pages() as usize * PAGE_BYTES <= firmware.pci.doorbells.len();
        // Early firmware claims more registers than a page can hold.
        let fit = (PAGE_BYTES / register_bytes).min(1 << limits.log_blueflame_registers) as u32;
        let registers = if options.blueflame && limits.blueflame && in_bar {
            fit
        } else {
            0
        };
        Self {
            uar: mlx4::EQ_UARS,
            registers: Numbers::new("BlueFlame registers", None, 0..registers),
            register_bytes,
            secure_host,
        }
    }

    fn record(firmware: &Firmware, undo: &mut Undo) -> Result<Dma> {
        firmware
            .pci
            .memory
            .allocate(RECORD_BYTES, RECORD_BYTES)
            .inspect(|record| undo.keep(record.clone()))
    }

    fn blueflame(&self, firmware: &Firmware) -> Option<BlueFlame> {
        let register = Arc::new(self.registers.take().ok()?);
        let page = firmware.limits.uar_pages() + self.uar;
        let offset = page as usize * PAGE_BYTES + register.index as usize * self.register_bytes;
        Some(BlueFlame {
            offset,
            half_bytes: self.register_bytes / 2,
            pushed: 0,
            _register: register,
        })
    }
}

impl Dialect for Mlx4 {
    fn is_secure_host(&self) -> bool {
        self.secure_host
    }

    fn configure_port(&self, commands: &Commands, port: u8, limits: &PortLimits) -> Result<()> {
        let capabilities = commands
            .ask::<PortInfo>(port, port.into())?
            .capabilities
            .get();
        let mut settings = PortSettings {
            change_mtu: true,
            max_mtu: limits.max_mtu,
            change_lanes: true,
            lanes: 8,
            capabilities,
            ..Default::default()
        };
        // Lanes and MTU share the port's buffers, so the largest MTU may leave room for fewer lanes.
        loop {
            match commands.run::<SetPort>(port.into(), &settings) {
                Err(Error::CommandFailed {
                    status: Status::EXCEEDS_LIMIT | Status::BAD_SIZE,
                    ..
                }) if settings.lanes > 1 => settings.lanes /= 2,
                outcome => return outcome,
            }
        }
    }

    fn start_port(&self, commands: &Commands, port: u8, _: &PortLimits) -> Result<()> {
        commands.run::<InitPort>(port.into(), &())
    }

    fn rearm_eq(&self, pci: &Pci, eq: u32, consumer: u32) {
        let doorbell = EqDoorbell {
            arm: true,
            consumer,
            ..Default::default()
        }
        .encode();
        pci.tracer
            .show(Kind::EqDoorbell, eq, &[doorbell.as_bytes()]);
        pci.doorbells.write(EqDoorbell::offset(eq), doorbell);
    }

    fn expose(
        &self,
        firmware: &Firmware,
        buffer: &Dma,
        pd: u32,
        _: Writer,
        undo: &mut Undo,
    ) -> Result<RingAddress> {
        Ok(RingAddress {
            pages: firmware.translate(buffer, undo)?,
            pd,
            ..Default::default()
        })
    }

    fn prepare_cq(
        &self,
        firmware: &Firmware,
        _: u32,
        ring: RingAddress,
        undo: &mut Undo,
    ) -> Result<CqParts> {
        let records = Self::record(firmware, undo)?;
        let context = CqContext {
            pages: ring.pages,
            uar: self.uar,
            consumer_record: records.iova(),
            ..Default::default()
        };
        Ok(CqParts {
            context,
            arm_record: records.part(mlx4::ARM_RECORD_OFFSET, size_of::<Word>()),
            consumer_record: records,
        })
    }

    fn record_arming(
        &self,
        record: &Dma,
        &ArmDoorbell {
            sequence,
            trigger,
            consumer,
            ..
        }: &ArmDoorbell,
    ) {
        Counter::new(record).release(
            ArmRecord {
                sequence,
                trigger,
                consumer,
                ..Default::default()
            }
            .encode(),
        );
    }

    fn resize_cq(&self, commands: &Commands, number: u32, context: &CqContext) -> Result<()> {
        commands.run::<ResizeMlx4Cq>(number, context)
    }

    fn prepare_srq(
        &self,
        firmware: &Firmware,
        _: u32,
        ring: RingAddress,
        undo: &mut Undo,
    ) -> Result<(SrqContext, Dma)> {
        let record = Self::record(firmware, undo)?;
        Ok((
            SrqContext {
                pages: ring.pages,
                uar: self.uar,
                record: record.iova(),
                xrc_domain: match firmware.limits.features.xrc {
                    true => firmware.limits.reserved_xrc_domains.into(),
                    false => 0,
                },
                ..Default::default()
            },
            record,
        ))
    }

    fn queue_offsets(&self, send: Geometry, receive: Geometry) -> (usize, usize) {
        let (send, receive) = mlx4::queue_offsets(
            (send.entries, send.stride as u32),
            (receive.entries, receive.stride as u32),
        );
        (send as usize, receive as usize)
    }

    fn prepare_qp(
        &self,
        firmware: &Firmware,
        qpn: u32,
        ring: RingAddress,
        _: usize,
        undo: &mut Undo,
    ) -> Result<QpParts> {
        let receive_record = Self::record(firmware, undo)?;
        let context = QpContext {
            pages: ring.pages,
            uar: self.uar,
            receive_record: receive_record.iova(),
            log_ack_interval: LOG_ACK_INTERVAL,
            ..Default::default()
        };
        let doorbell = Doorbell::new(&firmware.pci, self.uar, mlx4::SEND_DOORBELL_OFFSET);
        let ring = SendDoorbell {
            qpn,
            ..Default::default()
        }
        .encode();
        let send = SendFormat::Owned(Owned {
            doorbell,
            ring,
            qpn,
            // The registers are few, and are for the user's QPs.
            blueflame: (qpn >= SpecialQps::after(&firmware.limits).end())
                .then(|| self.blueflame(firmware))
                .flatten(),
        });
        Ok(QpParts {
            context,
            send,
            receive_record,
        })
    }

    fn finish_transition(
        &self,
        QpTransition {
            changes, context, ..
        }: &mut QpTransition,
        port: u8,
        from: QpState,
    ) {
        // The card learns where the queues are once. A QP on an SRQ has no record.
        if from != QpState::RESET {
            context.pages = Default::default();
        }
        if from != QpState::RESET || context.uses_srq {
            context.receive_record = 0;
        }
        let entering_rtr = context.state == QpState::RTR;
        if changes.route || entering_rtr {
            let sl = std::mem::take(&mut context.route.level);
            context.schedule = Schedule {
                data: true,
                second_port: port == 2,
                level: sl,
                policy: Schedule::POLICY,
                ..Default::default()
            };
            changes.schedule = changes.route;
        }
        if entering_rtr {
            context.counter = QpContext::NO_COUNTER;
        }
        if context.service == Service::MLX {
            context.fast_registration = true;
            context.reserved_lkey = context.state == QpState::INIT;
            if entering_rtr && SpecialQps::is_subnet_management(context.number) {
                (context.schedule.data, context.schedule.level) =
                    (false, Schedule::MANAGEMENT_LEVEL);
            }
        }
    }

    fn reset_qp(&self, commands: &Commands, number: u32) -> Result<()> {
        commands.run::<ResetMlx4Qp>(number, &())
    }
}

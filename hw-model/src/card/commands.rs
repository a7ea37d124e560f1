//! The handler of each firmware command that both families have.

use uhca_fw_cmds::command::{self, Command};
use uhca_fw_cmds::hcr::{Hcr, Opcode, Status};
use uhca_fw_cmds::Family;

use super::Card;
use super::bring_up::Phase;
use super::refusal::{Answer, Refusal};

impl Card {
    pub(super) fn dispatch(&mut self, call: &Hcr) -> Answer<u64> {
        use command::*;
        match call.control.opcode {
            Opcode::NOP => Ok(0),
            Opcode::QUERY_FW => {
                self.serve::<QueryFw>(call, |card, _, ()| Ok(card.query_firmware()))
            }
            Opcode::QUERY_ADAPTER => {
                self.serve::<QueryAdapter>(call, |card, _, ()| Ok(card.query_adapter()))
            }
            Opcode::QUERY_DEV_LIM => self.serve::<RawLimits>(call, |card, _, ()| {
                card.require(Phase::FirmwareRunning..)
                    .map(|()| card.query_limits())
            }),
            Opcode::MAP_FA => self.serve::<MapFa>(call, Self::map_firmware_area),
            Opcode::RUN_FW => self.serve::<RunFw>(call, |card, _, ()| card.run_firmware()),
            Opcode::UNMAP_FA => {
                self.serve::<UnmapFa>(call, |card, _, ()| card.unmap_firmware_area())
            }
            Opcode::SET_ICM_SIZE => {
                self.serve::<SetIcmSize>(call, |card, _, bytes| card.set_icm_size(bytes))
            }
            Opcode::MAP_ICM_AUX => self.serve::<MapIcmAux>(call, Self::map_auxiliary),
            Opcode::UNMAP_ICM_AUX => {
                self.serve::<UnmapIcmAux>(call, |card, _, ()| card.unmap_auxiliary())
            }
            Opcode::MAP_ICM => self.serve::<MapIcm>(call, Self::map_icm),
            Opcode::UNMAP_ICM => self.serve::<UnmapIcm>(call, Self::unmap_icm),
            Opcode::INIT_HCA => self.serve::<StartHca>(call, |card, _, tables| card.start(tables)),
            _ => match self.chip.family {
                Family::Mthca => self.dispatch_mthca(call),
                Family::Mlx4 => self.dispatch_mlx4(call),
            },
        }
    }

    /// The commands that both families have once INIT_HCA has run.
    pub(super) fn dispatch_running(&mut self, call: &Hcr) -> Answer<u64> {
        use command::*;
        let firmware = &self.volatile.firmware;
        let is_closed = firmware.was_closed && firmware.phase < Phase::Running;
        // As Linux unloads, a port's last event can have it query the port after CLOSE_HCA.
        if is_closed && call.control.opcode == Opcode::MAD_IFC {
            return Err(Refusal::plain(Status::BAD_SYSTEM_STATE));
        }
        self.require(Phase::Running..)?;
        match call.control.opcode {
            Opcode::CLOSE_HCA => self.serve::<CloseHca>(call, |card, _, ()| card.stop()),
            Opcode::QUERY_HCA => self.serve::<QueryHca>(call, |card, _, ()| Ok(card.chip.tables)),
            Opcode::INIT_PORT => {
                self.serve::<InitPort>(call, |card, port, ()| card.chip.set_link(port, true))
            }
            Opcode::CLOSE_PORT => {
                self.serve::<ClosePort>(call, |card, port, ()| card.chip.set_link(port, false))
            }
            Opcode::SET_PORT => {
                self.serve::<SetPort>(call, |card, port, settings| card.set_port(port, settings))
            }
            Opcode::MAD_IFC => self.serve::<MadIfc>(call, |card, modifier, mad| {
                let checks_key = call.control.variant & MadIfc::ANY_KEY == 0;
                card.answer_mad(MadIfc::port(modifier), mad, checks_key)
            }),
            Opcode::MGID_HASH => {
                self.serve::<MgidHash>(call, |card, _, mgid| Ok(card.hash_group(mgid)))
            }
            Opcode::READ_MGM => {
                self.serve::<ReadMgm>(call, |card, index, ()| card.read_group(index))
            }
            Opcode::WRITE_MGM => self.serve::<WriteMgm>(call, Self::write_group),
            Opcode::SW2HW_MPT => {
                self.serve::<Sw2HwMpt>(call, |card, index, mpt| card.chip.create_region(index, mpt))
            }
            Opcode::HW2SW_MPT => {
                self.serve::<Hw2SwMpt>(call, |card, index, ()| card.chip.destroy_region(index))
            }
            Opcode::WRITE_MTT => self.serve::<WriteMtt>(call, |card, count, list| {
                card.chip.write_translations(count, list)
            }),
            Opcode::SYNC_TPT => {
                self.serve::<SyncTpt>(call, |card, _, ()| card.chip.sync_translations())
            }
            Opcode::SW2HW_EQ => self.serve::<Sw2HwEq>(call, |card, number, context| {
                card.chip.create_eq(number, context)
            }),
            Opcode::HW2SW_EQ => {
                self.serve::<Hw2SwEq>(call, |card, number, ()| card.chip.destroy_eq(number))
            }
            Opcode::MAP_EQ => self.serve::<MapEq>(call, |card, modifier, mask| {
                card.chip.map_eq(modifier, mask)
            }),
            Opcode::SW2HW_CQ => self.serve::<Sw2HwCq>(call, |card, number, context| {
                card.chip.create_cq(number, context, false)
            }),
            Opcode::HW2SW_CQ => {
                self.serve::<Hw2SwCq>(call, |card, number, ()| card.chip.destroy_cq(number))
            }
            Opcode::SW2HW_SRQ => self.serve::<Sw2HwSrq>(call, |card, number, context| {
                card.chip.create_srq(number, context)
            }),
            Opcode::HW2SW_SRQ => {
                self.serve::<Hw2SwSrq>(call, |card, number, ()| card.chip.destroy_srq(number))
            }
            Opcode::QUERY_SRQ => {
                self.serve::<QuerySrq>(call, |card, number, ()| card.chip.query_srq(number))
            }
            Opcode::ARM_SRQ => {
                self.serve::<ArmSrq>(call, |card, number, limit| card.chip.arm_srq(number, limit))
            }
            _ => self.dispatch_qp(call),
        }
    }
}

/// QUERY_DEV_LIM with its answer as bytes, which can hold claims that have no field.
struct RawLimits;

impl Command for RawLimits {
    const OPCODE: Opcode = Opcode::QUERY_DEV_LIM;
    const VARIANT: u8 = 0;
    type Input = ();
    type Output = command::Bytes<0x100>;
}

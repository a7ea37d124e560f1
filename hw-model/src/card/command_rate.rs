//! The rate of a host's commands, which tells when its driver has finished starting.

use std::time::Duration;

use uhca_fw_cmds::hcr::Opcode;

use super::Card;

/// About how many commands the mean is over.
const SAMPLE: u32 = 128;
/// A longer time between two commands is a pause, and says little about the host's speed.
const LONGEST_GAP: Duration = Duration::from_millis(50);
/// A host has finished once it has set nothing up in the time of this many commands.
const QUIET_COMMANDS: u32 = 512;

/// The commands that set something up, unlike those with which a host waits for its link.
const SETTING_UP: [Opcode; 7] = [
    Opcode::INIT_PORT,
    Opcode::SET_PORT,
    Opcode::SW2HW_MPT,
    Opcode::SW2HW_EQ,
    Opcode::SW2HW_CQ,
    Opcode::SW2HW_SRQ,
    Opcode::RST2INIT_QP,
];

#[derive(Default)]
pub struct CommandRate {
    last_command: Duration,
    /// A moving mean of the time between commands.
    gap: Duration,
    /// When the host last set something up, and `gap` at that time.
    last_setup: (Duration, Duration),
}

impl CommandRate {
    pub fn note(&mut self, opcode: Opcode, now: Duration) {
        let gap = now.saturating_sub(std::mem::replace(&mut self.last_command, now));
        self.gap = (self.gap * (SAMPLE - 1) + gap.min(LONGEST_GAP)) / SAMPLE;
        if SETTING_UP.contains(&opcode) {
            self.last_setup = (now, self.gap);
        }
    }
}

impl Card {
    /// When the host will have finished starting, if it sets nothing more up: after at least
    /// `quiet`, and longer on a slow host.
    pub fn host_is_ready_at(&self, quiet: Duration) -> Duration {
        let (time, gap) = self.volatile.command_rate.last_setup;
        time + quiet.max(gap * QUIET_COMMANDS)
    }
}

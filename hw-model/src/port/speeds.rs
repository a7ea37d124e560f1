//! A port's link speeds: one mask of [`Speed`]s to the cable, and three sets of fields to an SM.

use uhca_ib_wire::mad::{Mad, MellanoxPortInfo, PortInfo, Speed, method};

use super::Port;
use super::agent::Reply;

/// The extended speeds allowed, in a Set: none, and all that are supported.
const NO_OR_ALL_EXTENDED: [u8; 2] = [30, 31];

/// A mask of speeds, as PortInfo's first field, Mellanox's and PortInfo's extended one hold it.
fn split(speeds: u8) -> [u8; 3] {
    let (fdr10, fdr) = (Speed::Fdr10 as u8, Speed::Fdr as u8);
    [speeds % fdr10, speeds % fdr / fdr10, speeds / fdr]
}

impl Port {
    pub(super) fn support_speeds(&mut self, speeds: u8) {
        let [basic, fdr10, extended] = split(speeds);
        self.info.set_speeds_supported(basic);
        self.mellanox.set_fdr10_supported(fdr10 != 0);
        self.info.set_extended_speeds_supported(extended);
        self.enable_speeds(speeds);
        self.set_active_speed(Speed::Sdr as u8);
    }

    pub(super) fn enable_speeds(&mut self, speeds: u8) {
        let [basic, fdr10, extended] = split(speeds);
        self.info.set_speeds_enabled(basic);
        self.mellanox.set_fdr10_enabled(fdr10 != 0);
        self.info.set_extended_speeds_enabled(extended);
    }

    pub(super) fn enabled_speeds(&self) -> u8 {
        let fdr10 = u8::from(self.mellanox.fdr10_enabled()) * Speed::Fdr10 as u8;
        let extended = self.info.extended_speeds_enabled() * Speed::Fdr as u8;
        self.info.speeds_enabled() | fdr10 | extended
    }

    /// Past QDR, PortInfo's first field says QDR, for SMs that know no better.
    pub(super) fn set_active_speed(&mut self, speed: u8) {
        let [_, fdr10, extended] = split(speed);
        self.info.set_speed(speed.min(Speed::Qdr as u8));
        self.mellanox.set_fdr10_active(fdr10 != 0);
        self.info.set_extended_speed(extended);
    }

    /// Whether a Set asks for no extended speed that the port lacks.
    pub(super) fn has_extended_speeds(&self, new: &PortInfo) -> bool {
        let (asked, supported) = (
            new.extended_speeds_enabled(),
            self.info.extended_speeds_supported(),
        );
        supported == 0 || NO_OR_ALL_EXTENDED.contains(&asked) || asked & !supported == 0
    }

    pub(super) fn answer_mellanox_info(&mut self, request: Mad) -> Reply {
        let new: MellanoxPortInfo = request.value();
        if request.method == method::SET && new.changes_speeds() {
            let enabled = new.fdr10_enabled() && self.mellanox.fdr10_supported();
            self.mellanox.set_fdr10_enabled(enabled);
        }
        Ok(request.answered(&self.mellanox))
    }
}

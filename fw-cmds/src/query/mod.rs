//! What the firmware says about itself and the card.

mod features;
mod limits;
mod offloads;

use core::fmt;

pub use features::{Features, MemoryFeatures, WindowFeatures};
pub use limits::DeviceLimits;
pub use offloads::{EthernetFeatures, Offloads};

layouts! {
    /// The answer to QUERY_FW. mthca gives bus addresses, of which only the offset in the
    /// register BAR counts; mlx4 gives offsets.
    pub struct Firmware(0x100) as "mlx4_fw" {
        /// The pages of host memory that the firmware runs in.
        area_pages: u16 = at 0x00[31:16] as "fw_pages";
        version: Version = at 0x00 as "fw_ver";
        /// Queues can lie in zero-based regions.
        zero_based_queues: bool = mthca 0x08[31];
        /// WQEs and address vectors have ConnectX's format.
        mlx4_wqes: bool = mthca 0x08[30];
        /// The physical function that asked.
        function: u8 = mlx4 0x08[23:16] as "QUERY_FW_PPF_ID";
        interface_revision: u16 = at 0x08[15:0] as "cmd_if_rev";
        /// It keeps a trace for its maker's tools.
        debug_trace: bool = at 0x0c[31];
        /// log2 of the commands that may be in flight.
        log_commands: u8 = at 0x0c[7:0] as "max_cmds";
        /// The other way to post commands.
        command_doorbells: CommandDoorbells = mthca 0x10;
        /// When it was built, in decimal digits: 0xHHMMSS.
        build_time: u32 = mlx4 0x10[31:8];
        /// Commands can end on a queue of their own.
        command_completion_queue: bool = mlx4 0x10[1];
        /// The day, likewise: 0xYYYYMMDD.
        build_date: u32 = mlx4 0x14;
        /// The register that lowers INTx.
        clear_interrupt: u64 = at 0x20 as "clr_int_base";
        /// Half the number of that register's BAR.
        clear_interrupt_bar_pair: u8 = mlx4 0x28[31:30] as "clr_int_bar";
        /// The buffer that the firmware fills when it dies.
        error_buffer: u64 = at 0x30 as "catas_offset";
        error_buffer_words: u32 = at 0x38 as "catas_size";
        /// Half the number of the error buffer's BAR.
        error_buffer_bar_pair: u8 = mlx4 0x3c[31:30] as "catas_bar";
        /// The register that arms event queues.
        eq_arm: u64 = mthca 0x40 as "eq_arm_base";
        /// The registers that take event queues' consumer indexes.
        eq_consumers: u64 = mthca 0x48 as "eq_set_ci_base";
        /// The registers through which virtual functions pass their commands.
        channel: u64 = mlx4 0x40 as "comm_base";
        /// Half the number of their BAR.
        channel_bar_pair: u8 = mlx4 0x48[31:30] as "comm_bar";
        /// The clock that stamps CQEs.
        clock: u64 = mlx4 0x50 as "clock_offset";
        /// Half the number of its BAR.
        clock_bar_pair: u8 = mlx4 0x58[31:30] as "clock_bar";
    }

    /// How an mthca card takes commands through the doorbell BAR, in [`Firmware`].
    pub struct CommandDoorbells(0x58) {
        /// Whether it does.
        offered: bool = at 0x00[0] as "QUERY_FW_CMD_DB_EN";
        /// Where each of a command's eight words goes: 16-bit offsets from `base`.
        offsets: [u8; 16] = at 0x40 as "dbell_offsets";
        /// A bus address.
        base: u64 = at 0x50 as "QUERY_FW_CMD_DB_BASE";
    }

    /// A firmware version.
    pub struct Version(0x08) {
        major: u16 = at 0x00[15:0];
        minor: u16 = at 0x04[15:0];
        patch: u16 = at 0x04[31:16] as "subminor";
    }

    /// The answer to QUERY_FUNC.
    pub struct FunctionLimits(0x100) as "mlx4_func" {
        bus: u8 = at 0x00[31:24];
        device: u8 = at 0x00[23:19];
        function: u8 = at 0x00[18:16];
        /// The physical function that it is, or belongs to.
        physical_function: u8 = at 0x00[3:0];
        /// EQs that this function must leave alone.
        reserved_eqs: u16 = at 0x04[31:16] as "rsvd_eqs";
        /// Its EQs, those included.
        eqs: u16 = at 0x04[15:0] as "max_eq";
        /// UAR pages that it must leave alone.
        reserved_uars: u8 = at 0x08[3:0] as "rsvd_uars";
    }

    /// The answer to QUERY_ADAPTER.
    pub struct Adapter(0x100) as "mthca_adapter" "mlx4_adapter" {
        /// The card's bit in the register that lowers INTx.
        interrupt_bit: u8 = at 0x10[31:24] as "inta_pin";
        /// The start of what the board's seller put in its flash, which runs up to `board_id`.
        vendor_data: [u8; 32] = at 0x20 as "vsd";
        /// The board's name, with each word reversed: see [`Adapter::reverse_words`].
        board_id: [u8; 16] = at 0xf0;
    }
}

impl Version {
    /// The version `major.minor.patch`.
    pub const fn new(major: u16, minor: u16, patch: u16) -> Self {
        Self {
            major,
            minor,
            patch,
            _more: (),
        }
    }

    /// Whether this version came before `other`.
    pub fn is_older_than(self, other: Self) -> bool {
        (self.major, self.minor, self.patch) < (other.major, other.minor, other.patch)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.major, self.minor, self.patch)
    }
}

impl Adapter {
    /// Turns a board id's text into the firmware's form, or back.
    pub fn reverse_words(mut id: [u8; 16]) -> [u8; 16] {
        id.chunks_exact_mut(4).for_each(<[u8]>::reverse);
        id
    }
}

//! Each firmware command, as a type that ties its opcode to its input and output.
//!
//! The modifier, which each command's description names, is passed beside the input.

use zerocopy::{FromBytes, IntoBytes};

use crate::context::{CqContext, EqContext, Mpt, QpContext, QpTransition, SrqContext};
use crate::hcr::{Control, Opcode};
use crate::icm::{InitHca, MapEntry};
use crate::multicast::GroupEntry;
use crate::port::{PortLimits, PortSettings, PortStart};
use crate::query::{Adapter, DeviceLimits, Firmware, FunctionLimits};
use crate::{Family, Layout, PAGE_BYTES, Shape, Word};

/// A firmware command.
pub trait Command {
    /// Its number.
    const OPCODE: Opcode;
    /// Its opcode modifier.
    const VARIANT: u8;
    /// What the host passes.
    type Input: Parameter;
    /// What the card returns.
    type Output: Parameter;
}

/// A command's input or output: nothing, an immediate, or the contents of a mailbox.
pub trait Parameter: Sized {
    /// Which of those it is.
    const CONTENTS: Contents;
    /// How much of a mailbox it fills; 0 if it needs none.
    const MAILBOX_BYTES: usize = Self::CONTENTS.mailbox_bytes();

    /// Fills the first [`Self::MAILBOX_BYTES`] of `mailbox`, or returns the immediate.
    fn pack(&self, family: Family, mailbox: &mut Mailbox) -> u64;

    /// The reverse of [`Self::pack`].
    fn unpack(family: Family, immediate: u64, mailbox: &Mailbox) -> Self;
}

/// A [`Parameter`]'s type, as data.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum Contents {
    /// There is none.
    Nothing,
    /// A number in the HCR.
    Immediate,
    /// A mailbox with this layout.
    Layout(&'static Shape),
    /// A mailbox with so many [`Bytes`].
    Bytes(usize),
    /// A [`MapList`].
    MapList,
    /// A [`GroupEntry`].
    Group,
}

impl Contents {
    /// How much of a mailbox it fills; 0 if it needs none.
    pub const fn mailbox_bytes(self) -> usize {
        match self {
            Self::Nothing | Self::Immediate => 0,
            Self::Layout(shape) => shape.bytes,
            Self::Bytes(bytes) => bytes,
            Self::MapList | Self::Group => PAGE_BYTES,
        }
    }
}

/// What a [`Command`] takes and gives, as data.
#[derive(Clone, Copy)]
pub struct Signature {
    /// What the host passes.
    pub input: Contents,
    /// What the card returns.
    pub output: Contents,
}

impl Signature {
    /// That of the command which `control` starts. An unknown variant is taken for the first known
    /// one, and an unknown command passes nothing.
    pub fn of(family: Family, control: Control) -> Self {
        let mut known = SIGNATURES.iter().filter(|(only, opcode, ..)| {
            *opcode == control.opcode && only.is_none_or(|only| only == family)
        });
        let exact = known
            .clone()
            .find(|(_, _, variant, _)| *variant == control.variant);
        let nothing = Self {
            input: Contents::Nothing,
            output: Contents::Nothing,
        };
        exact
            .or(known.next())
            .map_or(nothing, |(.., signature)| *signature)
    }
}

/// The contents of a mailbox, which is a page and is aligned to one.
pub type Mailbox = [u8; PAGE_BYTES];

impl Parameter for () {
    const CONTENTS: Contents = Contents::Nothing;

    fn pack(&self, _: Family, _: &mut Mailbox) -> u64 {
        0
    }

    fn unpack(_: Family, _: u64, _: &Mailbox) {}
}

impl Parameter for u64 {
    const CONTENTS: Contents = Contents::Immediate;

    fn pack(&self, _: Family, _: &mut Mailbox) -> u64 {
        *self
    }

    fn unpack(_: Family, immediate: u64, _: &Mailbox) -> Self {
        immediate
    }
}

impl<L: Layout> Parameter for L {
    const CONTENTS: Contents = Contents::Layout(L::SHAPE);

    fn pack(&self, family: Family, mailbox: &mut Mailbox) -> u64 {
        mailbox[..L::BYTES].copy_from_slice(self.encode_for(family).as_bytes());
        0
    }

    fn unpack(family: Family, _: u64, mailbox: &Mailbox) -> Self {
        let mut raw: L::Raw = zerocopy::FromZeros::new_zeroed();
        raw.as_mut_bytes().copy_from_slice(&mailbox[..L::BYTES]);
        L::decode_for(family, &raw)
    }
}

/// Bytes that the card takes or gives as they are.
#[derive(Clone, Copy, Debug)]
pub struct Bytes<const N: usize>(pub [u8; N]);

impl<const N: usize> Parameter for Bytes<N> {
    const CONTENTS: Contents = match N {
        PAGE_BYTES => Contents::MapList,
        _ => Contents::Bytes(N),
    };

    fn pack(&self, _: Family, mailbox: &mut Mailbox) -> u64 {
        mailbox[..N].copy_from_slice(&self.0);
        0
    }

    fn unpack(_: Family, _: u64, mailbox: &Mailbox) -> Self {
        Self(core::array::from_fn(|index| mailbox[index]))
    }
}

/// A mailbox full of [`MapEntry`]s. The command's modifier says how many count.
pub type MapList = Bytes<PAGE_BYTES>;

impl MapList {
    /// How many entries fit.
    pub const CAPACITY: usize = PAGE_BYTES / MapEntry::BYTES;

    /// A list of the first [`Self::CAPACITY`] of `entries`.
    pub fn of(entries: &[MapEntry]) -> Self {
        let mut list = Self([0; PAGE_BYTES]);
        for (bytes, entry) in list.0.chunks_exact_mut(MapEntry::BYTES).zip(entries) {
            bytes.copy_from_slice(entry.encode().as_bytes());
        }
        list
    }

    /// Every entry that fits.
    pub fn entries(&self) -> impl Iterator<Item = MapEntry> {
        let raw = self.0.chunks_exact(MapEntry::BYTES);
        raw.flat_map(<[Word; 4]>::read_from_bytes)
            .map(|raw| MapEntry::decode(&raw))
    }
}

/// Defines commands. `for FAMILY` marks one whose opcode and variant the other family uses
/// otherwise.
macro_rules! commands {
    (@only) => { None };
    (@only $family:ident) => { Some(Family::$family) };
    ($(
        $(#[$doc:meta])*
        $name:ident $(for $family:ident)? = $opcode:ident / $variant:literal: $input:ty => $output:ty;
    )*) => {
        const SIGNATURES: &[(Option<Family>, Opcode, u8, Signature)] = &[$((
            commands!(@only $($family)?),
            Opcode::$opcode,
            $variant,
            Signature { input: <$input>::CONTENTS, output: <$output>::CONTENTS },
        )),*];
    $(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        pub struct $name;

        impl Command for $name {
            const OPCODE: Opcode = Opcode::$opcode;
            const VARIANT: u8 = $variant;
            type Input = $input;
            type Output = $output;
        }
    )*};
}

commands! {
    /// Reads the firmware's version and needs.
    QueryFw = QUERY_FW / 0: () => Firmware;
    /// Starts an mthca card's attached memory, if it has any.
    EnableLam = ENABLE_LAM / 0: () => Bytes<0x100>;
    /// Stops it again. Linux sends this opcode, not DISABLE_LAM, so it is the one known to work.
    DisableLam = SYS_DIS / 0: () => ();
    /// Gives the firmware part of its area. Modifier: the entries.
    MapFa = MAP_FA / 0: MapList => ();
    /// Stops the firmware and takes its area back.
    UnmapFa = UNMAP_FA / 0: () => ();
    /// Starts the firmware, once its whole area is mapped.
    RunFw = RUN_FW / 0: () => ();
    /// Changes an mlx4 card's static configuration.
    SetStaticConfig = MOD_STAT_CFG / 0: crate::mlx4::StaticConfig => ();
    /// Reads an mlx4 port's static configuration. Modifier: the port, times 256.
    QueryPortConfig = MOD_STAT_CFG / 2: () => crate::mlx4::PortConfig;
    /// Reads the card's limits.
    QueryDevLim = QUERY_DEV_LIM / 0: () => DeviceLimits;
    /// Reads this function's share of an mlx4 card that has system EQs.
    QueryFunc = QUERY_FUNC / 0: () => FunctionLimits;
    /// Reads an mlx4 port's limits. Modifier: the port.
    QueryPort = QUERY_PORT / 0: () => PortLimits;
    /// Returns what an mlx4 port is plugged into, such as [`SensePort::INFINIBAND`]. Modifier: the
    /// port.
    SensePort = SENSE_PORT / 0: () => u64;
    /// Reads an mlx4 card's counts of failed completions.
    QueryErrorCounts = DIAG_RPRT / 2: () => crate::mlx4::ErrorCounts;
    /// Reads one of an mlx4 card's counters. Modifier: its index, with [`QueryTraffic::CLEAR`].
    QueryTraffic = QUERY_IF_STAT / 0: () => crate::mlx4::TrafficCounts;
    /// Reads the board's identity.
    QueryAdapter = QUERY_ADAPTER / 0: () => Adapter;
    /// Declares the bytes of ICM, and returns the pages of auxiliary memory that they need.
    SetIcmSize = SET_ICM_SIZE / 0: u64 => u64;
    /// Gives the card part of its auxiliary memory. Modifier: the entries.
    MapIcmAux = MAP_ICM_AUX / 0: MapList => ();
    /// Takes all auxiliary memory back.
    UnmapIcmAux = UNMAP_ICM_AUX / 0: () => ();
    /// Backs ICM with host memory. Modifier: the entries.
    MapIcm = MAP_ICM / 0: MapList => ();
    /// Takes back the ICM from this address on. Modifier: the pages.
    UnmapIcm = UNMAP_ICM / 0: u64 => ();
    /// Starts the card with its tables.
    StartHca = INIT_HCA / 0: InitHca => ();
    /// Reads back what [`StartHca`] set.
    QueryHca = QUERY_HCA / 0: () => InitHca;
    /// Stops the card.
    CloseHca = CLOSE_HCA / 0: () => ();
    /// Does nothing, which tests interrupts. Modifier: [`Nop::AT_ONCE`].
    Nop = NOP / 0: () => ();

    /// Brings an mthca link up. Modifier: the port.
    InitIb for Mthca = INIT_PORT / 0: PortStart => ();
    /// Brings an mlx4 link up. Modifier: the port.
    InitPort for Mlx4 = INIT_PORT / 0: () => ();
    /// Takes a link down. Modifier: the port.
    ClosePort = CLOSE_PORT / 0: () => ();
    /// Changes a port's capabilities. Modifier: the port.
    SetPort = SET_PORT / 0: PortSettings => ();
    /// Sets an mlx4 node's description. Modifier: 1.
    SetNode = SET_NODE / 0: Bytes<64> => ();
    /// Names port 1's QP0, or with 0 none. Modifier: its number. On mlx4 it places QP1 too.
    ConfSpecialQp = CONF_SPECIAL_QP / 0: () => ();
    /// Names port 1's QP1 on mthca. Modifier: its number.
    ConfGeneralQp = CONF_SPECIAL_QP / 1: () => ();
    /// Has the firmware answer a MAD, with no key check. Modifier: the port.
    MadIfc = MAD_IFC / 3: Bytes<256> => Bytes<256>;
    /// Has it answer one that came from the subnet, checking its keys: see
    /// [`MadOrigin`](crate::port::MadOrigin). Modifier: [`MadIfcFrom::modifier`].
    MadIfcFrom = MAD_IFC / 4: Bytes<512> => Bytes<256>;
    /// Reads which MADs the firmware must keep to itself: a [`MadDemux`](crate::mlx4::MadDemux).
    /// Modifier: their class.
    QueryMadDemux = MAD_DEMUX / 2: () => Bytes<0x100>;
    /// Leaves those MADs to the firmware. Modifier: their class.
    ConfigureMadDemux = MAD_DEMUX / 0: Bytes<0x100> => ();

    /// Returns the entry of the multicast table at which this MGID's chain starts.
    MgidHash = MGID_HASH / 0: Bytes<16> => u64;
    /// Reads an entry of the multicast table. Modifier: its index.
    ReadMgm = READ_MGM / 0: () => GroupEntry;
    /// Writes an entry of the multicast table. Modifier: its index.
    WriteMgm = WRITE_MGM / 0: GroupEntry => ();

    /// Hands a region to the card. Modifier: its index.
    Sw2HwMpt = SW2HW_MPT / 0: Mpt => ();
    /// Takes a region back. Modifier: its index.
    Hw2SwMpt = HW2SW_MPT / 1: () => ();
    /// Has the card store a [`crate::icm::TranslationList`]. Modifier: its entries.
    WriteMtt = WRITE_MTT / 0: Bytes<PAGE_BYTES> => ();
    /// Drops cached translations.
    SyncTpt = SYNC_TPT / 0: () => ();

    /// Hands an event queue to the card. Modifier: its number.
    Sw2HwEq = SW2HW_EQ / 0: EqContext => ();
    /// Takes an event queue back, with its context. Modifier: its number.
    Hw2SwEq = HW2SW_EQ / 0: () => EqContext;
    /// Routes the event types in this mask. Modifier: the queue, with [`MapEq::UNMAP`] to stop.
    MapEq = MAP_EQ / 0: u64 => ();

    /// Hands a completion queue to the card. Modifier: its number.
    Sw2HwCq = SW2HW_CQ / 0: CqContext => ();
    /// The same on mlx4, for a queue whose entries the host has marked empty itself.
    Sw2HwClearedCq for Mlx4 = SW2HW_CQ / 1: CqContext => ();
    /// Takes a completion queue back, with its context. Modifier: its number.
    Hw2SwCq = HW2SW_CQ / 0: () => CqContext;
    /// Moves an mthca CQ to the buffer and size in this context. Modifier: its number.
    ResizeMthcaCq for Mthca = MODIFY_CQ / 1: CqContext => ();
    /// Moves an mlx4 CQ to the buffer and size in this context. Modifier: its number.
    ResizeMlx4Cq for Mlx4 = MODIFY_CQ / 0: CqContext => ();
    /// Sets an mlx4 CQ's moderation from this context. Modifier: its number.
    ModerateCq for Mlx4 = MODIFY_CQ / 1: CqContext => ();

    /// Hands a shared receive queue to the card. Modifier: its number.
    Sw2HwSrq = SW2HW_SRQ / 0: SrqContext => ();
    /// Takes a shared receive queue back, with its context. Modifier: its number.
    Hw2SwSrq = HW2SW_SRQ / 0: () => SrqContext;
    /// Reads a shared receive queue's context. Modifier: its number.
    QuerySrq = QUERY_SRQ / 0: () => SrqContext;
    /// Asks for an event when fewer receives than this are left. Modifier: the queue's number.
    ArmSrq = ARM_SRQ / 0: u64 => ();

    /// Moves a QP from reset to init. Modifier, here and below: its number.
    Rst2Init = RST2INIT_QP / 0: QpTransition => ();
    /// Changes a QP in init.
    Init2Init = INIT2INIT_QP / 0: QpTransition => ();
    /// Moves a QP from init to ready-to-receive.
    Init2Rtr = INIT2RTR_QP / 0: QpTransition => ();
    /// Moves a QP from ready-to-receive to ready-to-send.
    Rtr2Rts = RTR2RTS_QP / 0: QpTransition => ();
    /// Changes a QP that is ready to send.
    Rts2Rts = RTS2RTS_QP / 0: QpTransition => ();
    /// Drains a send queue. [`Rts2Sqd::NOTIFY`] in the modifier asks for an event.
    Rts2Sqd = RTS2SQD_QP / 0: QpTransition => ();
    /// Changes a drained QP.
    Sqd2Sqd = SQD2SQD_QP / 0: QpTransition => ();
    /// Restarts a drained send queue.
    Sqd2Rts = SQD2RTS_QP / 0: QpTransition => ();
    /// Restarts a send queue after an error.
    Sqe2Rts = SQERR2RTS_QP / 0: QpTransition => ();
    /// Moves a QP from any state to error.
    ToError = TO_ERR_QP / 0: QpTransition => ();
    /// Moves an mthca QP from any state to reset, and returns its last context.
    ResetMthcaQp for Mthca = TO_RST_QP / 2: () => QpTransition;
    /// Moves an mlx4 QP from any state to reset.
    ResetMlx4Qp for Mlx4 = TO_RST_QP / 2: () => ();
    /// Reads a QP's [`QpContext`].
    QueryQp = QUERY_QP / 0: () => QpTransition;
}

impl Nop {
    /// The modifier that asks for no delay.
    pub const AT_ONCE: u32 = 0x1f;
}

impl QueryTraffic {
    /// In the modifier: clear the counter once it is read.
    pub const CLEAR: u32 = 1 << 31;
}

impl SensePort {
    /// The port hears nothing.
    pub const NOTHING: u64 = 0;
    /// It hears an InfiniBand port.
    pub const INFINIBAND: u64 = 1;
}

impl MapEq {
    /// In the modifier: stop routing these events.
    pub const UNMAP: u32 = 1 << 31;
}

impl Rts2Sqd {
    /// In the modifier: raise an event once the queue has drained.
    pub const NOTIFY: u32 = 1 << 31;
}

impl MadIfc {
    /// In the variant: do not check the M_Key.
    pub const ANY_KEY: u8 = 1;

    /// The port in a modifier, whose upper half may hold the sender's LID.
    pub const fn port(modifier: u32) -> u8 {
        modifier as u8
    }
}

impl MadIfcFrom {
    /// The modifier for a MAD that came to `port` from `slid`.
    pub const fn modifier(port: u8, slid: u16) -> u32 {
        (slid as u32) << 16 | port as u32
    }
}

impl QueryPortConfig {
    /// The port in a modifier.
    pub const fn port(modifier: u32) -> u8 {
        (modifier >> 8) as u8
    }
}

impl QpContext {
    /// The QP's number in a transition's modifier.
    pub const fn number(modifier: u32) -> u32 {
        modifier & 0xff_ffff
    }
}

/// The variant of a HW2SW or 2RST command has this bit set if the context is not wanted back.
pub const NO_OUTPUT: u8 = 1;

/// That variant of the command `C`.
pub struct NoOutput<C>(core::marker::PhantomData<C>);

impl<C: Command> Command for NoOutput<C> {
    const OPCODE: Opcode = C::OPCODE;
    const VARIANT: u8 = C::VARIANT | NO_OUTPUT;
    type Input = C::Input;
    type Output = ();
}

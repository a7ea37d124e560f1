//! What a driver must not do, and the record of its doing so.

use std::fmt;

/// Each row is `Variant = "name", KNOWN or INFERRED, "the fix";`.
macro_rules! rules {
    ($($rule:ident = $name:literal, $inferred:ident, $fix:literal;)*) => {
        /// Something that silicon demands of a driver.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Rule {
            $(#[doc = $fix] $rule,)*
        }

        impl Rule {
            /// Every rule.
            pub const ALL: &[Self] = &[$(Self::$rule),*];

            /// Its name in reports.
            pub fn name(self) -> &'static str {
                match self { $(Self::$rule => $name,)* }
            }

            /// What to do instead.
            pub fn fix(self) -> &'static str {
                match self { $(Self::$rule => $fix,)* }
            }

            /// Whether silicon's reaction is only inferred, from Linux's keeping the rule. For the
            /// others, Linux's sources or a real card's log say that breaking them does harm.
            pub fn is_inferred(self) -> bool {
                match self { $(Self::$rule => $inferred,)* }
            }
        }
    };
}

const KNOWN: bool = false;
const INFERRED: bool = true;

rules! {
    QuietAfterReset = "quiet-after-reset", KNOWN,
        "Leave the card alone for a second after a reset, then restore its command register.";
    ResetSemaphores = "reset-semaphores", INFERRED,
        "Take an mlx4 card's ownership word and its flash semaphore before you reset it.";
    FlashSemaphore = "flash-semaphore", KNOWN,
        "Do not read an mlx4 card's flash semaphore between its reset and RUN_FW.";
    RegisterAccess = "register-access", KNOWN,
        "Use aligned 32-bit words on registers that exist; doorbells also take 64 bits.";
    CommandRegisterBusy = "command-register-busy", INFERRED,
        "Wait until the go bit is clear before writing the HCR.";
    CommandToggle = "command-toggle", INFERRED,
        "Set the toggle bit in the first command after a reset, and flip it in each later one.";
    UnknownCommand = "unknown-command", KNOWN,
        "Send only commands and variants that this family has, and that the model implements.";
    BringUpOrder = "bring-up-order", INFERRED,
        "Go MAP_FA, RUN_FW, SET_ICM_SIZE, MAP_ICM_AUX, MAP_ICM, INIT_HCA, and back in reverse.";
    MapEntry = "map-entry", INFERRED,
        "Map at most 256 blocks a command, each aligned to its size, and no ICM page twice.";
    TableLayout = "table-layout", INFERRED,
        "Make each table fit the card's limits and the ICM size, aligned to its size and disjoint.";
    IcmNotMapped = "icm-not-mapped", KNOWN,
        "Back an object's ICM before its first command, and the firmware's own before INIT_HCA.";
    DirtyIcm = "dirty-icm", KNOWN,
        "Zero each page before you map it as a running mthca card's ICM.";
    IcmWritten = "icm-written", INFERRED,
        "Leave an object's ICM alone while the card has the object, and give each object its own.";
    FreedWhileMapped = "freed-while-mapped", INFERRED,
        "Take memory back with its UNMAP command, or stop bus mastering, before you free it.";
    ReservedObject = "reserved-object", INFERRED,
        "Leave the first objects of each kind, as many as the card's limits say, to the firmware.";
    ObjectState = "object-state", INFERRED,
        "Hand over only free objects, take back only handed ones, and move a QP from its state.";
    ObjectInUse = "object-in-use", INFERRED,
        "Take back QPs before their CQs and SRQs, CQs before their EQs, and queues before their regions.";
    BadContext = "bad-context", INFERRED,
        "Keep a context's fields within the card's limits, and name only objects that exist.";
    MissingTranslation = "missing-translation", INFERRED,
        "Store each MTT entry, with its present bit, before the command that names it.";
    StaleTranslation = "stale-translation", INFERRED,
        "Change an MTT entry only once its region or queue is taken back, or send SYNC_TPT.";
    TranslationList = "translation-list", INFERRED,
        "Give WRITE_MTT an address, a zero word, and up to 510 entries: on mthca an even number.";
    DmaFault = "dma-fault", KNOWN,
        "Keep memory mapped, and bus mastering on, for as long as the card may use it.";
    EqOverflow = "eq-overflow", KNOWN,
        "Give an EQ more entries than can be pending, and report its consumer index as you read.";
    EntryOwnership = "entry-ownership", INFERRED,
        "On mthca, set each CQE's or EQE's owner bit at first and after each read. On mlx4, never change it.";
    ConsumerIndex = "consumer-index", INFERRED,
        "Report only entries that the card has written, and on mthca only after giving them back.";
    ArmSequence = "arm-sequence", INFERRED,
        "Start a CQ's arm sequence number at 1, and advance it once for each event, not each arming.";
    ArmRecord = "arm-record", INFERRED,
        "Write a CQ's arm record, then a barrier, then the doorbell.";
    WrongUar = "wrong-uar", INFERRED,
        "Ring a queue on the UAR page that its context names.";
    Doorbell = "doorbell", INFERRED,
        "Ring only queues that exist, and announce each request once, in order.";
    DoorbellRecord = "doorbell-record", INFERRED,
        "Tag a record, start its count at 0, and keep that between the doorbell and a full ring.";
    RecordPlace = "record-place", INFERRED,
        "Within its UAR's context, fill arm and send records from the bottom, and others from the top.";
    WqeChanged = "wqe-changed", KNOWN,
        "Write all of a WQE before the word that hands it over, then leave it until it completes.";
    SendLink = "send-link", INFERRED,
        "Describe each mthca send in the WQE before it, with the DBD bit, as its doorbell does.";
    SendOwnership = "send-ownership", KNOWN,
        "Set the ownership bit of every mlx4 send WQE before RST2INIT.";
    Headroom = "headroom", KNOWN,
        "Keep 2 KiB and one WQE of an mlx4 send queue unused, or turn prefetch off.";
    Stamp = "stamp", KNOWN,
        "Stamp each later 64-byte block of the mlx4 WQEs in the headroom, and replace a stamp last.";
    InlineSegment = "inline-segment", KNOWN,
        "On mlx4, split inline data so that no segment crosses a 64-byte boundary.";
    AddressVector = "address-vector", KNOWN,
        "On mthca, index GIDs across both ports, and without a GRH end the DGID with the word 2.";
    ScatterList = "scatter-list", INFERRED,
        "End a scatter list that is shorter than its WQE with L_Key 0x100 and length 0.";
    SrqList = "srq-list", INFERRED,
        "Link each posted SRQ WQE to a free one in the queue, and always leave one unposted.";
    ReceiveLink = "receive-link", INFERRED,
        "Link each mthca receive WQE to the next, with its size, when the queue is made.";
    MlxHeader = "mlx-header", INFERRED,
        "Build a whole UD packet with room for its ICRC; repeat its VL, DLID and SL in the control segment.";
    MulticastChain = "multicast-chain", INFERRED,
        "Start at the entry that MGID_HASH names; write an entry before linking it; refill an emptied head.";
    MulticastMembers = "multicast-members", INFERRED,
        "Keep a multicast entry's members together at its start, and no more than fit.";
}

/// One occasion on which a driver broke a [`Rule`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BrokenRule {
    /// The card, counted from 0 in the order of adding.
    pub card: usize,
    /// The rule.
    pub rule: Rule,
    /// The register, command, queue or region concerned.
    pub object: String,
    /// What was wrong with it, with the offending bytes decoded.
    pub detail: String,
}

impl fmt::Display for BrokenRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            card,
            rule,
            object,
            detail,
        } = self;
        let (name, fix) = (rule.name(), rule.fix());
        write!(f, "card {card} broke {name} on {object}: {detail}. {fix}")?;
        if rule.is_inferred() {
            f.write_str(" (What silicon would do is only inferred.)")?;
        }
        Ok(())
    }
}

/// The first rules broken on one card. Later ones mostly follow from them.
#[derive(Default)]
pub(crate) struct RuleLog(Vec<BrokenRule>);

impl RuleLog {
    const KEPT: usize = 64;

    #[cold]
    pub fn broke(&mut self, rule: Rule, object: impl fmt::Display, detail: impl fmt::Display) {
        if self.0.len() < Self::KEPT {
            tracing::warn!(target: "uhca::model", "broke {} on {object}: {detail}", rule.name());
            self.0.push(BrokenRule {
                card: 0,
                rule,
                object: object.to_string(),
                detail: detail.to_string(),
            });
        }
    }

    /// All but the first `known`.
    pub fn since(&self, known: usize) -> &[BrokenRule] {
        self.0.get(known..).unwrap_or_default()
    }

    pub fn records(&self, card: usize) -> impl Iterator<Item = BrokenRule> {
        (self.0.iter().cloned()).map(move |record| BrokenRule { card, ..record })
    }
}

/// An object as records name it: its kind, then its number.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Named(pub &'static str, pub u32);

impl fmt::Display for Named {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:#x}", self.0, self.1)
    }
}

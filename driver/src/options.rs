//! How a card is opened.

use std::time::Duration;

settings! {
    /// How a card is opened. Each count is cut to what the card can have: see
    /// [`Limits`](crate::Limits). Room that is not used costs almost no locked memory.
    pub struct Options {
        /// Room for this many QPs.
        qps: u32 = 15_000,
        /// Room for this many CQs. Each takes 32 to 128 bytes of locked memory, used or not.
        cqs: u32 = 3_900,
        /// Room for this many SRQs.
        srqs: u32 = 900,
        /// Room for this many memory regions. On InfiniHost each queue takes one too.
        regions: u32 = 130_000,
        /// Room for this many translation entries. A region or queue takes 1 to about 40, and
        /// memory given to [`Pd::register`](crate::Pd::register) no more.
        translations: u32 = 2_000_000,
        /// Room for this many multicast groups with QPs attached, up to 4096. Each takes 512 bytes
        /// of locked memory on InfiniHost and 2 KiB on ConnectX, used or not.
        groups: u32 = 64,
        /// On ConnectX, push a lone small request to the card instead of ringing for it. This
        /// pays only with write-combining, which `vfio-pci` does not give. The first eight QPs
        /// alive get a register each; the rest ring.
        blueflame: bool = false,
        /// Put buffers and regions in huge pages of 2 MiB, which the host must have set aside. Each
        /// region, or call that makes buffers, then takes at least one.
        huge_pages: bool = false,
        /// The NUMA node that the card's memory comes from while it has any free. Without one it is
        /// the card's own, where the host knows that.
        numa_node: Option<u32> = None,
        /// A CPU that the device's service thread keeps off, unless the process has no other.
        reserved_cpu: Option<usize> = None,
        /// On a model card, how long the open gives the built-in manager before it returns with the
        /// ports as they are, as it does on a real card. Without this it fails unless they are
        /// active within 30 s.
        manager_wait: Option<Duration> = None,
        /// Say on stderr, once, that the card has overheated, or that a model card has lost its
        /// fabric: for programs that read no events.
        print_warnings: bool = false,
        /// How long a firmware command may take.
        command_timeout: Duration = Duration::from_secs(60),
    }
}

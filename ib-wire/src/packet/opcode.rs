//! The BTH's opcode: a transport, and an action on it.

macro_rules! actions {
    ($($name:ident $(= $bits:literal)?,)*) => {
        /// What a packet does. The values are an opcode's low five bits; UC and UD have only some.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        #[allow(missing_docs, reason = "these are the specification's names")]
        pub enum Action {
            $($name $(= $bits)?,)*
        }

        const ACTIONS: &[Action] = &[$(Action::$name,)*];
    };
}

actions! {
    SendFirst = 0x00,
    SendMiddle,
    SendLast,
    SendLastImmediate,
    SendOnly,
    SendOnlyImmediate,
    WriteFirst,
    WriteMiddle,
    WriteLast,
    WriteLastImmediate,
    WriteOnly,
    WriteOnlyImmediate,
    ReadRequest,
    ReadResponseFirst,
    ReadResponseMiddle,
    ReadResponseLast,
    ReadResponseOnly,
    Acknowledge,
    AtomicAcknowledge,
    CompareSwap,
    FetchAdd,
    SendLastInvalidate = 0x16,
    SendOnlyInvalidate,
}

impl Action {
    pub(super) fn has_payload(self) -> bool {
        use Action::*;
        !matches!(
            self,
            ReadRequest | Acknowledge | AtomicAcknowledge | CompareSwap | FetchAdd
        )
    }
}

/// A transport. The values are an opcode's high three bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// A reliable connection.
    Rc = 0x00,
    /// An unreliable connection.
    Uc = 0x20,
    /// Unreliable datagrams.
    Ud = 0x60,
}

impl Transport {
    /// The opcode of `action` on it.
    pub const fn opcode(self, action: Action) -> u8 {
        self as u8 | action as u8
    }

    /// The reverse of [`Self::opcode`], for the opcodes that RC, UC and UD have.
    pub fn split(opcode: u8) -> Option<(Self, Action)> {
        use Action::*;
        let offers: [(Self, &[Action]); 3] = [
            (Self::Rc, ACTIONS),
            (Self::Uc, &ACTIONS[..ReadRequest as usize]),
            (Self::Ud, &[SendOnly, SendOnlyImmediate]),
        ];
        offers.into_iter().find_map(|(transport, actions)| {
            let action = actions.iter().find(|&&it| transport.opcode(it) == opcode)?;
            Some((transport, *action))
        })
    }
}

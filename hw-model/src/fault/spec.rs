//! Faults in words, as `--fault` takes them.

use std::str::FromStr;
use std::time::Duration;

use uhca_fw_cmds::hcr::Status;

use super::{Fault, LinkFaults};

/// Longer times are refused, which keeps sums of them from overflowing.
const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);

/// A fault with its card and its time, parsed from `KIND` or `KIND:KEY=VALUE,KEY=VALUE`.
///
/// Blanks do not matter, nor does letter case, but for the `b` of a rate. The forms are [`FaultSpec::FORMS`].
#[derive(Clone, Debug, PartialEq)]
pub struct FaultSpec {
    pub(crate) card: usize,
    pub(crate) at: Option<Duration>,
    pub(crate) action: Action,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Action {
    Card(Fault),
    Links(LinkFaults),
    Unplug {
        port: u8,
    },
    Flap {
        port: u8,
        down: Duration,
        times: u32,
    },
}

/// Why a string is no [`FaultSpec`]. Its message lists the right forms.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}. A fault is one of these, shown with the defaults:\n{forms}", forms = FaultSpec::FORMS)]
pub struct FaultSpecError(String);

impl FaultSpec {
    /// Every form, in words for a user.
    pub const FORMS: &str = "  command-fails:after=0,status=0x01
  command-hangs:after=0
  mapping-fails:after=0
  interrupt-lost:after=0
  nonsense-cqe:after=0
  nonsense-eqe:after=0
  doorbells-lost:after=0
  interrupts-lost
  config-unreadable
  ownership-stuck
  slow-reset:extra=1s
  late-reset
  firmware-dies
  overheats:celsius=105
  leaves-the-bus
  no-cable:port=1
  link-flaps:port=1,down=10ms,times=1
  link:drop=0%,duplicate=0%,reorder=0%,corrupt=0%,delay=0us,rate=0Gb/s,seed=0
`after` is how many go well first. Each also takes at=TIME and, but for `link`, card=0. A card's
`at` counts from when it has an active port, which firmware-dies, overheats, leaves-the-bus and
link-flaps always wait for.";

    /// The card that it is for, counted from 0 in the order of adding. `link` is for every link.
    pub fn card(&self) -> Option<usize> {
        (!matches!(self.action, Action::Links(_))).then_some(self.card)
    }

    /// The port that it is for, if it is for one.
    pub fn port(&self) -> Option<u8> {
        match self.action {
            Action::Unplug { port } | Action::Flap { port, .. } => Some(port),
            _ => None,
        }
    }

    /// Whether it waits for an active port. Before that, a driver's first reset would undo it, or
    /// there would be nothing to flap.
    pub(crate) fn awaits_a_link(&self) -> bool {
        let strikes_bring_up = match self.action {
            Action::Card(fault) => !matches!(
                fault,
                Fault::FirmwareDies | Fault::Overheats { .. } | Fault::LeavesTheBus
            ),
            Action::Unplug { .. } => true,
            _ => false,
        };
        self.at.is_some() || !strikes_bring_up
    }
}

impl FromStr for FaultSpec {
    type Err = FaultSpecError;

    fn from_str(given: &str) -> Result<Self, FaultSpecError> {
        parse(given).map_err(FaultSpecError)
    }
}

fn parse(words: &str) -> Result<FaultSpec, String> {
    let (kind, keys) = words.split_once([':', ',']).unwrap_or((words, ""));
    let (kind, mut keys) = (
        kind.trim().to_lowercase().replace('_', "-"),
        Keys::of(keys)?,
    );
    let mut after = || keys.take("after", COUNT).map(Option::unwrap_or_default);
    let action = match kind.as_str() {
        "command-fails" => Action::Card(Fault::CommandFails {
            after: after()?,
            status: keys
                .take("status", STATUS)?
                .unwrap_or(Status::INTERNAL_ERROR),
        }),
        "command-hangs" => Action::Card(Fault::CommandHangs { after: after()? }),
        "mapping-fails" => Action::Card(Fault::MappingFails { after: after()? }),
        "interrupt-lost" => Action::Card(Fault::InterruptLost { after: after()? }),
        "nonsense-cqe" => Action::Card(Fault::NonsenseCqe { after: after()? }),
        "nonsense-eqe" => Action::Card(Fault::NonsenseEqe { after: after()? }),
        "doorbells-lost" => Action::Card(Fault::DoorbellsLost { after: after()? }),
        "config-unreadable" => Action::Card(Fault::ConfigUnreadable),
        "interrupts-lost" => Action::Card(Fault::InterruptsLost),
        "ownership-stuck" => Action::Card(Fault::OwnershipStuck),
        "slow-reset" => Action::Card(Fault::SlowReset {
            extra: keys.take("extra", TIME)?.unwrap_or(Duration::from_secs(1)),
        }),
        "late-reset" => Action::Card(Fault::LateReset),
        "firmware-dies" => Action::Card(Fault::FirmwareDies),
        "overheats" => Action::Card(Fault::Overheats {
            celsius: keys.take("celsius", CELSIUS)?.unwrap_or(105),
        }),
        "leaves-the-bus" => Action::Card(Fault::LeavesTheBus),
        "no-cable" => Action::Unplug {
            port: keys.take("port", PORT)?.unwrap_or(1),
        },
        "link-flaps" => Action::Flap {
            port: keys.take("port", PORT)?.unwrap_or(1),
            down: keys
                .take("down", SOME_TIME)?
                .unwrap_or(Duration::from_millis(10)),
            times: keys.take("times", TIMES)?.unwrap_or(1),
        },
        "link" if keys.0.is_empty() => {
            return Err("`link` needs a chance, a delay or a rate".into());
        }
        "link" => Action::Links(LinkFaults {
            seed: keys.take("seed", SEED)?.unwrap_or_default(),
            drop: keys.take("drop", CHANCE)?.unwrap_or_default(),
            duplicate: keys.take("duplicate", CHANCE)?.unwrap_or_default(),
            reorder: keys.take("reorder", CHANCE)?.unwrap_or_default(),
            corrupt: keys.take("corrupt", CHANCE)?.unwrap_or_default(),
            delay: keys.take("delay", TIME)?.unwrap_or_default(),
            rate: keys.take("rate", RATE)?.unwrap_or_default(),
        }),
        _ => return Err(format!("there is no fault {kind:?}")),
    };
    let card = match action {
        Action::Links(_) => 0,
        _ => keys.take("card", COUNT)?.unwrap_or_default(),
    };
    let at = keys.take("at", TIME)?;
    match keys.0.first() {
        Some((key, _)) => Err(format!("`{kind}` does not take {key:?}, or has it twice")),
        None => Ok(FaultSpec {
            card: card as usize,
            at,
            action,
        }),
    }
}

/// The keys that have not been asked for yet, with their values.
struct Keys<'a>(Vec<(&'a str, &'a str)>);

impl<'a> Keys<'a> {
    fn of(words: &'a str) -> Result<Self, String> {
        let pairs = words
            .split(',')
            .map(str::trim)
            .filter(|pair| !pair.is_empty());
        let split = |pair: &'a str| match pair.split_once('=') {
            Some((key, value)) => Ok((key.trim(), value.trim())),
            None => Err(format!("{pair:?} is not KEY=VALUE")),
        };
        pairs.map(split).collect::<Result<_, _>>().map(Self)
    }

    fn take<T>(&mut self, key: &str, (wanted, read): Form<T>) -> Result<Option<T>, String> {
        let Some(place) = self
            .0
            .iter()
            .position(|(other, _)| other.eq_ignore_ascii_case(key))
        else {
            return Ok(None);
        };
        let (_, value) = self.0.remove(place);
        read(value)
            .map(Some)
            .ok_or_else(|| format!("`{key}` is {value:?}, and must be {wanted}"))
    }
}

/// What a value must be, and how to read it.
type Form<T> = (&'static str, fn(&str) -> Option<T>);

const COUNT: Form<u32> = ("a whole number", number);
const CELSIUS: Form<u16> = ("a whole number of degrees", number);
const SEED: Form<u64> = ("a whole number", number);
const TIMES: Form<u32> = ("1 or more", |text| number(text).filter(|&times| times > 0));
const PORT: Form<u8> = ("1 or 2", |text| {
    number(text).filter(|port| (1..=2).contains(port))
});
const STATUS: Form<Status> = ("from 0x01 to 0xff", |text| {
    number(text)
        .map(Status)
        .filter(|&status| status != Status::OK)
});
const TIME: Form<Duration> = ("a time with its unit, such as 5us, up to a year", time);
const SOME_TIME: Form<Duration> = ("a time with its unit, from 1ns to a year", |text| {
    time(text).filter(|time| !time.is_zero())
});
const RATE: Form<u64> = (
    "in Gb/s or Mb/s, such as 8Gb/s, from 1Mb/s up; or 0Gb/s for no limit. A capital B could mean \
     bytes or bits, so give bits, with b or bit",
    |text| {
        let (digits, unit) = text.split_at(text.find(['g', 'G', 'm', 'M'])?);
        let (prefix, unit) = unit.split_at(1);
        let is_bits = match &*unit.to_lowercase() {
            "b/s" | "bps" => unit.starts_with('b'),
            spelt_out => matches!(spelt_out, "bit/s" | "bits/s"),
        };
        let scale = if prefix.eq_ignore_ascii_case("g") {
            1e9
        } else {
            1e6
        };
        let rate = digits.trim().parse::<f64>().ok().filter(|_| is_bits)? * scale;
        (rate == 0.0 || (1e6..=1e15).contains(&rate)).then_some(rate as u64)
    },
);
const CHANCE: Form<f64> = ("from 0 to 1, or from 0% to 100%", |text| {
    let (digits, whole) = text
        .strip_suffix('%')
        .map_or((text, 1.0), |digits| (digits.trim(), 100.0));
    Some(digits.parse::<f64>().ok()? / whole).filter(|chance| (0.0..=1.0).contains(chance))
});

fn number<T: TryFrom<u64>>(text: &str) -> Option<T> {
    let text = &*text.to_lowercase();
    let (digits, radix) = text
        .strip_prefix("0x")
        .map_or((text, 10), |digits| (digits, 16));
    u64::from_str_radix(digits, radix).ok()?.try_into().ok()
}

fn time(text: &str) -> Option<Duration> {
    humantime::parse_duration(&text.to_lowercase())
        .ok()
        .filter(|time| *time <= LONGEST)
}

//! One line of an `ibnetdiscover` listing.

use uhca_ib_wire::Guid;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Switch,
    Card,
}

/// A node as lines name it: `"S-0002c90200400001"`.
#[derive(Clone, Copy)]
pub struct Name(pub Kind, pub Guid);

/// A port as lines name it: `[1]`, perhaps with its GUID.
#[derive(Clone, Copy)]
pub struct Plug {
    pub number: u8,
    pub guid: Option<Guid>,
}

pub enum Line<'a> {
    /// Nothing that the model needs.
    Remark,
    /// The next node's system image GUID.
    System(Guid),
    /// The GUID of the next switch's port 0.
    SwitchPort(Guid),
    Node {
        name: Name,
        ports: u8,
        description: Option<&'a str>,
    },
    /// From a port of the last node.
    Cable(Plug, Name, Plug),
}

/// The headings that `ibnetdiscover --grouping` adds, and the settings that the model has no use for.
const REMARKS: [&str; 7] = [
    "chassis", "non", "hostname", "vendid", "devid", "caguid", "rtguid",
];
const NO_ROUTERS: &str = "the model has no routers; take the router and its cables out";

impl<'a> Line<'a> {
    /// The error says what is wrong, and what would be right.
    pub fn parse(line: &'a str) -> Result<Self, String> {
        let (text, comment) = line.split_once('#').unwrap_or((line, ""));
        let mut rest = Rest(text);
        let line = match rest
            .run(char::is_ascii_alphabetic)
            .to_ascii_lowercase()
            .as_str()
        {
            "" if rest.is_empty() => Self::Remark,
            "" if rest.0.starts_with('[') => Self::Cable(rest.plug()?, rest.name()?, rest.plug()?),
            "sysimgguid" => Self::System(rest.expect('=')?.guid()?),
            "switchguid" => {
                let node = rest.expect('=')?.guid()?;
                Self::SwitchPort(rest.port_guid()?.unwrap_or(node))
            }
            "switch" => rest.node(Kind::Switch, comment)?,
            "ca" | "hca" => rest.node(Kind::Card, comment)?,
            "rt" => return Err(NO_ROUTERS.into()),
            word if REMARKS.contains(&word) => return Ok(Self::Remark),
            _ => {
                return Err(format!(
                    "{} is not a Switch, a Ca or a [port]; give what ibnetdiscover prints without \
                     --list or --ports, and start remarks with #",
                    Rest(text).shown()
                ));
            }
        };
        if !rest.is_empty() {
            return Err(rest.expected("the end of the line, or #"));
        }
        Ok(line)
    }
}

/// What is left of a line. Blanks may come between any two things.
struct Rest<'a>(&'a str);

impl<'a> Rest<'a> {
    fn is_empty(&self) -> bool {
        self.0.trim().is_empty()
    }

    fn shown(&self) -> String {
        match self.0.trim() {
            "" => "the end of the line".into(),
            text => format!("{:?}", &text[..text.floor_char_boundary(40)]),
        }
    }

    fn expected(&self, what: &str) -> String {
        format!("expected {what}, but found {}", self.shown())
    }

    fn run(&mut self, belongs: impl Fn(&char) -> bool) -> &'a str {
        let text = self.0.trim_start();
        let (run, rest) = text.split_at(text.find(|c| !belongs(&c)).unwrap_or(text.len()));
        self.0 = rest;
        run
    }

    fn eat(&mut self, sign: char) -> bool {
        let rest = self.0.trim_start().strip_prefix(sign);
        self.0 = rest.unwrap_or(self.0);
        rest.is_some()
    }

    fn expect(&mut self, sign: char) -> Result<&mut Self, String> {
        if self.eat(sign) {
            Ok(self)
        } else {
            Err(self.expected(&format!("{sign:?}")))
        }
    }

    /// The next word, as `read` takes it.
    fn word<T>(&mut self, what: &str, read: impl Fn(&str) -> Option<T>) -> Result<T, String> {
        let start = Rest(self.0);
        let word = self.run(char::is_ascii_alphanumeric).to_ascii_lowercase();
        read(&word).ok_or_else(|| start.expected(what))
    }

    fn number(&mut self, what: &str) -> Result<u8, String> {
        let fits = |number: &u8| (1..=super::Topology::MAX_SWITCH_PORTS).contains(number);
        let what = format!("{what} from 1 to {}", super::Topology::MAX_SWITCH_PORTS);
        self.word(&what, |word| word.parse().ok().filter(fits))
    }

    fn guid(&mut self) -> Result<Guid, String> {
        self.word("a GUID of at most 16 hexadecimal digits", |word| {
            let digits = word.strip_prefix("0x").unwrap_or(word);
            u64::from_str_radix(digits, 16).ok().map(Guid)
        })
    }

    fn port_guid(&mut self) -> Result<Option<Guid>, String> {
        if !self.eat('(') {
            return Ok(None);
        }
        let guid = self.guid()?;
        self.expect(')')?;
        Ok(Some(guid))
    }

    fn name(&mut self) -> Result<Name, String> {
        self.expect('"')?;
        let kind = self.word("S-GUID or H-GUID", |letter| match letter {
            "s" => Some(Ok(Kind::Switch)),
            "h" => Some(Ok(Kind::Card)),
            "r" => Some(Err(NO_ROUTERS)),
            _ => None,
        })??;
        let guid = self.expect('-')?.guid()?;
        self.expect('"')?;
        Ok(Name(kind, guid))
    }

    fn plug(&mut self) -> Result<Plug, String> {
        let number = self.expect('[')?.number("a port")?;
        self.expect(']')?;
        // With --grouping, the number on the chassis follows.
        if self.eat('[') {
            self.word("ext", |word| (word == "ext").then_some(()))?;
            self.run(char::is_ascii_digit);
            self.expect(']')?;
        }
        let guid = self.port_guid()?;
        Ok(Plug { number, guid })
    }

    fn node(&mut self, kind: Kind, comment: &'a str) -> Result<Line<'a>, String> {
        let (ports, name) = (self.number("a number of ports")?, self.name()?);
        if name.0 != kind {
            return Err("a Switch is named \"S-GUID\", and a Ca \"H-GUID\"".into());
        }
        // A description may have quotes of its own.
        let quoted = comment
            .split_once('"')
            .and_then(|(_, rest)| rest.rsplit_once('"'));
        Ok(Line::Node {
            name,
            ports,
            description: quoted.map(|(description, _)| description),
        })
    }
}

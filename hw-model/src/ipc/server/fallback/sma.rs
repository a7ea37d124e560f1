//! A cache of a client's SMA responses, so that an SM's sweep does not drop a stopped client.

use std::collections::BTreeMap;

use uhca_ib_wire::mad::{
    At, Attribute, GuidInfo, Hop, Mad, NodeDescription, NodeInfo, PkeyTable, PortInfo, method,
};

/// The attributes that a sweep reads, but for SMInfo: a stopped SM is to be found out.
const ATTRIBUTES: [u16; 5] = [
    NodeInfo::ID,
    NodeDescription::ID,
    PortInfo::ID,
    GuidInfo::ID,
    PkeyTable::ID,
];
/// More than two ports have of those.
const MAX_ANSWERS: usize = 256;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct SmpKey {
    port: u8,
    attribute: u16,
    modifier: u32,
    m_key: u64,
}

impl SmpKey {
    fn of(port: u8, smp: &Mad) -> Option<Self> {
        let attribute = smp.attribute.get();
        let modifier = match (attribute, smp.modifier.get() as u8) {
            // Port 0 is the one that is asked.
            (PortInfo::ID, 0) => port.into(),
            (PortInfo::ID, number) => number.into(),
            _ => smp.modifier.get(),
        };
        (smp.is_smp() && ATTRIBUTES.contains(&attribute)).then(|| Self {
            port,
            attribute,
            modifier,
            m_key: smp.smp().m_key.get(),
        })
    }
}

#[derive(Default)]
pub struct Sma(BTreeMap<SmpKey, Vec<u8>>);

impl Sma {
    /// Learns from a MAD that the client has sent from `port`.
    pub fn note(&mut self, port: u8, mad: &Mad) {
        if mad.method == method::GET_RESPONSE
            && mad.outcome() == 0
            && let Some(key) = SmpKey::of(port, mad)
        {
            if self.0.len() == MAX_ANSWERS {
                self.0.clear();
            }
            self.0.insert(key, mad.data().into());
        }
    }

    /// The response to a Get that the client has answered before, ready to leave `port`.
    pub fn answer(&self, port: u8, mut request: Mad) -> Option<Mad> {
        let (data, at) = (
            self.0.get(&SmpKey::of(port, &request)?)?,
            At::Adapter { port },
        );
        if request.method != method::GET || request.arrive(at) != Hop::Local {
            return None;
        }
        let mut response = request.carrying(&data[..]).refused(0);
        matches!(response.depart(at), Hop::AsAddressed | Hop::Out(_)).then_some(response)
    }
}

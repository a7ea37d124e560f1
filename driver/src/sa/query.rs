//! Queries to the SA, which is at the SM's LID.

use uhca_ib_wire::mad::{Attribute, Mad, sa};

use crate::error::{Error, Result};
use crate::mad::{MadPort, Patience};

impl MadPort {
    /// Sends `request`, and gives `on_done` the record in its response. `explain` says what a
    /// status means for this request, where it knows more than the specification's few words.
    pub(crate) fn query_sa<A: Attribute>(
        &self,
        request: Mad,
        patience: Patience,
        explain: impl FnOnce(u16) -> Option<&'static str> + Send + 'static,
        on_done: impl FnOnce(&Self, Result<A>) + Send + 'static,
    ) -> Result<u64> {
        let (port, sa_address) = (self.number, self.settings().sm_address());
        let read = move |response: Result<Mad>| match response {
            Ok(response) if response.outcome() == 0 => Ok(response.value()),
            Ok(response) => {
                let status = response.outcome();
                let why = explain(status).unwrap_or(sa::status::meaning(status));
                Err(Error::AdministratorRefused { status, why })
            }
            Err(Error::Unanswered { tries, timeout, .. }) => Err(Error::AdministratorSilent {
                port,
                lid: sa_address.path.dlid,
                waited: timeout.saturating_mul(tries),
            }),
            Err(error) => Err(error),
        };
        self.request(request, sa_address, patience, |port, response| {
            on_done(port, read(response))
        })
    }
}

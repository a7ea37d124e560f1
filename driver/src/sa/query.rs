//! Queries to the SA, which is at the SM's LID.

use uhca_ib_wire::mad::{Attribute, Mad, sa};

use crate::error::{Error, Result};
use crate::mad::{MadPort, Patience};

impl MadPort {
    /// Sends `request`, and gives `then` the record in its response. `explain` says what a status
    /// means for this request, where it knows more than the specification's few words.
    pub(crate) fn query_sa<A: Attribute>(
        &self,
        request: Mad,
        patience: Patience,
        explain: impl FnOnce(u16) -> Option<&'static str> + Send + 'static,
        then: impl FnOnce(&Self, Result<A>) + Send + 'static,
    ) -> Result<u64> {
        let (port, administrator) = (self.number, self.settings().manager());
        let read = move |response: Result<Mad>| match response {
            Ok(response) if response.outcome() == 0 => Ok(response.value()),
            Ok(response) => {
                let status = response.outcome();
                let why = explain(status).unwrap_or(sa::status::meaning(status));
                Err(Error::AdministratorRefused { status, why })
            }
            Err(Error::Unanswered { tries, timeout, .. }) => Err(Error::AdministratorSilent {
                port,
                lid: administrator.path.dlid,
                waited: timeout.saturating_mul(tries),
            }),
            Err(error) => Err(error),
        };
        self.request(request, administrator, patience, |port, response| {
            then(port, read(response))
        })
    }
}

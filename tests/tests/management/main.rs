//! Management datagrams, path records and multicast, on every card.

mod agents;
mod attachments;
mod firmware;
mod memberships;
mod ports;
mod rig;

use uhca::Error;

#[track_caller]
fn assert_says(error: &Error, phrases: &[&str]) {
    let message = error.to_string();
    for phrase in phrases {
        assert!(message.contains(phrase), "no {phrase:?} in {message:?}");
    }
}

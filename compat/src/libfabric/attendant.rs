//! The thread that answers peers and moves QPs, so that connections need no call to progress.
//!
//! The device's own service cannot: what it wakes must not wait for the device.

use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};
use std::thread::{self, JoinHandle};

use crate::boundary::{self, Result};
use crate::process::without_signals;

pub trait Attended: Send + Sync {
    /// Deals with what it was woken for, which may be nothing by now. Calls come in the order of
    /// the wakings.
    fn attend(&self);
}

/// `None` ends the thread.
type Summons = Option<Weak<dyn Attended>>;

pub struct Attendant {
    summonses: Sender<Summons>,
    thread: Option<JoinHandle<()>>,
}

struct Bell {
    summonses: Sender<Summons>,
    caller: Weak<dyn Attended>,
}

impl Attendant {
    pub fn start() -> Result<Self> {
        let (summonses, summoned) = channel::<Summons>();
        let work = move || {
            let callers = summoned.iter().map_while(|summons| summons);
            for caller in callers.filter_map(|caller| caller.upgrade()) {
                boundary::errno(|| {
                    caller.attend();
                    Ok(())
                });
            }
        };
        let thread = thread::Builder::new().name("uhca-libfabric".into());
        Ok(Self {
            summonses,
            thread: Some(without_signals(|| thread.spawn(work))?),
        })
    }

    /// A waker that has `caller` attended to.
    pub fn waker(&self, caller: Weak<dyn Attended>) -> Waker {
        let summonses = self.summonses.clone();
        Arc::new(Bell { summonses, caller }).into()
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        // Once the fabric has closed, there is no one left to attend to.
        let _ = self.summonses.send(Some(self.caller.clone()));
    }
}

impl Drop for Attendant {
    fn drop(&mut self) {
        let _ = self.summonses.send(None);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

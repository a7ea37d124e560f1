//! Telling what a process has made from what it has inherited through `fork`.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Once, OnceLock};

/// How many forks lie between this process and the first that used the library.
static FORKS: AtomicU32 = AtomicU32::new(0);
static CHILD_HOOK: OnceLock<fn()> = OnceLock::new();

/// Runs `hook` in each new child, while [`PerProcess`] still gives the parent's values. It must not
/// lock or allocate. Only the first call counts.
pub fn set_child_hook(hook: fn()) {
    CHILD_HOOK.get_or_init(|| hook);
}

/// The process that made a value, as a count of forks.
#[derive(Clone, Copy)]
pub struct Generation(u32);

impl Generation {
    /// This process's generation, which its children will not share.
    #[allow(unsafe_code)]
    pub fn current() -> Self {
        extern "C" fn in_child() {
            CHILD_HOOK.get().inspect(|hook| hook());
            FORKS.fetch_add(1, Ordering::Relaxed);
        }
        static REGISTERED: Once = Once::new();
        // SAFETY: the handler takes no lock and allocates nothing, as one must in a new child.
        REGISTERED.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        Self(FORKS.load(Ordering::Relaxed))
    }

    #[inline(always)]
    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Ordering::Relaxed)
    }
}

/// A global that starts afresh in a forked child, which has none of its parent's threads or card.
pub struct PerProcess<T>(OnceLock<Box<(Generation, T, PerProcess<T>)>>);

impl<T: Default> PerProcess<T> {
    pub const fn new() -> Self {
        Self(OnceLock::new())
    }

    pub fn get(&self) -> &T {
        let fresh = || Box::new((Generation::current(), T::default(), Self::new()));
        let (generation, value, in_child) = &**self.0.get_or_init(fresh);
        if generation.is_current() {
            value
        } else {
            in_child.get()
        }
    }

    /// This process's value, if it has made one. It allocates nothing.
    pub fn made(&self) -> Option<&T> {
        let (generation, value, in_child) = &**self.0.get()?;
        (generation.is_current().then_some(value)).or_else(|| in_child.made())
    }
}

//! Notices a `fork`, after which a process has neither its parent's threads nor its GPU contexts.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};

static GENERATION: AtomicUsize = AtomicUsize::new(0);

/// How many forks lie between this process and the first one that asked.
pub fn generation() -> usize {
    #[cfg(unix)]
    {
        extern "C" fn in_child() {
            GENERATION.fetch_add(1, Ordering::Relaxed);
        }
        static WATCHING: std::sync::Once = std::sync::Once::new();
        // SAFETY: the handler only changes an atomic, which is allowed in a new child.
        WATCHING.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
    }
    GENERATION.load(Ordering::Relaxed)
}

/// In a child, rayon's global pool would wait for ever for threads that are gone. This gives the
/// calling thread a pool of its own there.
pub fn revive_thread_pool() {
    thread_local!(static REVIVED: Cell<usize> = const { Cell::new(0) });
    let generation = generation();
    if REVIVED.replace(generation) != generation {
        // It fails for a thread that is in a pool already, and such a thread does its own work.
        let pool = rayon::ThreadPoolBuilder::new().use_current_thread().build();
        std::mem::forget(pool);
    }
}

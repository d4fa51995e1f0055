//! Stops a compile or a run early: at a deadline, or when another thread asks.
//!
//! A limit belongs to the calling thread, so that the loops which check it need no parameter.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crate::{Error, ErrorKind, Result};

thread_local! {
    static CURRENT: RefCell<Option<Limit>> = const { RefCell::new(None) };
}

/// When to give up. It is checked between passes, kernels and loop iterations, and during waits.
///
/// ```
/// use std::time::Duration;
///
/// use hipwright::exec::{Executable, create_param_map};
/// use hipwright::interrupt::Limit;
/// use hipwright::target::Target;
///
/// let program = hipwright::onnx::load("models/example.onnx".as_ref(), &Default::default())?;
/// let executable = Executable::compile(&program, Target::Cpu, &Default::default())?;
/// let (mut context, arguments) = (executable.context()?, create_param_map(&executable)?);
/// let outcome = Limit::after(Duration::ZERO).apply(|| context.run(&arguments));
/// assert_eq!(outcome.unwrap_err().kind(), hipwright::ErrorKind::Interrupted);
/// # Ok::<(), hipwright::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Limit {
    pub deadline: Option<Instant>,
    /// Another thread sets it to stop the work.
    pub cancelled: Option<Arc<AtomicBool>>,
}

impl Limit {
    pub fn after(time: Duration) -> Self {
        Self { deadline: Instant::now().checked_add(time), cancelled: None }
    }

    /// Does `work`, in which compiles and runs on this thread obey the limit.
    pub fn apply<T>(self, work: impl FnOnce() -> T) -> T {
        struct Restore(Option<Limit>);
        impl Drop for Restore {
            fn drop(&mut self) {
                CURRENT.set(self.0.take());
            }
        }
        let _outer = Restore(CURRENT.replace(Some(self)));
        work()
    }
}

pub(crate) fn is_limited() -> bool {
    CURRENT.with_borrow(Option::is_some)
}

/// Fails once this thread's limit has been reached.
pub(crate) fn check() -> Result<()> {
    CURRENT.with_borrow(|limit| {
        let Some(Limit { deadline, cancelled }) = limit else { return Ok(()) };
        let cause = if cancelled.as_ref().is_some_and(|flag| flag.load(Ordering::Relaxed)) {
            "the work was cancelled"
        } else if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            "the deadline has passed"
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::Interrupted, cause))
    })
}

//! Long work on a thread of its own, while Python handles Ctrl-C and logs what the work reports.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use hipwright::interrupt::Limit;
use hipwright::logging::{self, Level};
use pyo3::prelude::*;

use crate::errors::{HipwrightError, raise};

/// As much as a main thread has.
const STACK_BYTES: usize = 8 << 20;
const SIGNAL_PERIOD: Duration = Duration::from_millis(50);

enum Message<T> {
    Log(Level, String),
    Done(hipwright::Result<T>),
}

/// After Ctrl-C this returns at once, and the work stops at its next pass or kernel.
pub fn interruptibly<T: Send + 'static>(
    py: Python,
    work: impl FnOnce() -> hipwright::Result<T> + Send + 'static,
) -> PyResult<T> {
    let ((sender, receiver), cancelled) = (mpsc::channel(), Arc::new(AtomicBool::new(false)));
    let (lines, limit) =
        (sender.clone(), Limit { deadline: None, cancelled: Some(cancelled.clone()) });
    let log = move |level, line: &str| _ = lines.send(Message::Log(level, line.into()));
    let work = move || _ = sender.send(Message::Done(logging::forward(log, || limit.apply(work))));
    thread::Builder::new().stack_size(STACK_BYTES).spawn(work)?;
    listen(py, receiver).inspect_err(|_| cancelled.store(true, Ordering::Relaxed))
}

fn listen<T: Send>(py: Python, mut receiver: Receiver<Message<T>>) -> PyResult<T> {
    loop {
        let messages = &mut receiver;
        match py.detach(move || messages.recv_timeout(SIGNAL_PERIOD)) {
            Ok(Message::Done(result)) => return result.map_err(raise),
            Ok(Message::Log(level, line)) => {
                let logger = py.import("logging")?.call_method1("getLogger", ("hipwright",))?;
                let method = if level == Level::INFO { "info" } else { "warning" };
                logger.call_method1(method, ("%s", line))?;
            }
            Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(RecvTimeoutError::Disconnected) => {
                return Err(HipwrightError::new_err("stopped by an internal fault"));
            }
        }
    }
}

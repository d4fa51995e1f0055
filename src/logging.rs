//! Log lines for a host that has a logger of its own, and progress where there is no terminal.

use std::io;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

pub use tracing::Level;
use tracing_subscriber::fmt::MakeWriter;

/// How far one stage of a compile has come.
#[derive(Clone, Copy, Debug)]
pub struct Progress<'a> {
    pub stage: &'a str,
    pub done: usize,
    pub total: usize,
}

/// Hears of a compile's progress, possibly from several threads.
pub type ProgressCallback = Arc<dyn Fn(Progress<'_>) + Send + Sync>;

/// Does `work`, and hands `sink` each line that it logs on this thread, from `INFO` upwards.
pub fn forward<T>(
    sink: impl Fn(Level, &str) + Send + Sync + 'static,
    work: impl FnOnce() -> T,
) -> T {
    let lines = tracing_subscriber::fmt().without_time().with_target(false).with_level(false);
    tracing::subscriber::with_default(lines.with_writer(Sink(Box::new(sink))).finish(), work)
}

type Listener = dyn Fn(Level, &str) + Send + Sync;

struct Sink(Box<Listener>);

/// The formatter writes each line in one piece.
struct Line<'a>(&'a Listener, Level);

impl<'a> MakeWriter<'a> for Sink {
    type Writer = Line<'a>;

    fn make_writer(&'a self) -> Line<'a> {
        Line(&*self.0, Level::INFO)
    }

    fn make_writer_for(&'a self, event: &tracing::Metadata<'_>) -> Line<'a> {
        Line(&*self.0, *event.level())
    }
}

impl io::Write for Line<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0(self.1, String::from_utf8_lossy(bytes).trim());
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Does one stage of a load or a compile, and logs at the level `DEBUG` how long it took.
pub(crate) fn timed<T>(stage: &str, work: impl FnOnce() -> T) -> T {
    let began = Instant::now();
    let result = work();
    tracing::debug!("{stage} took {:.1?}", began.elapsed());
    result
}

/// Logs a long compile's progress every two seconds, so that a watchdog sees it is alive.
pub fn progress() -> ProgressCallback {
    progress_every(Duration::from_secs(2))
}

fn progress_every(period: Duration) -> ProgressCallback {
    let last = Mutex::new(Instant::now());
    Arc::new(move |Progress { stage, done, total }| {
        let mut last = last.lock().unwrap_or_else(PoisonError::into_inner);
        if last.elapsed() >= period {
            *last = Instant::now();
            tracing::info!("{stage}: {done} of {total}");
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn progress_reaches_the_sink_once_the_period_is_over() {
        let (sender, lines) = std::sync::mpsc::channel();
        let step = Progress { stage: "timing kernels", done: 3, total: 7 };
        forward(
            move |level, line| sender.send((level, line.to_owned())).unwrap(),
            || [Duration::MAX, Duration::ZERO].map(|period| progress_every(period)(step)),
        );
        assert_eq!(Vec::from_iter(lines), [(Level::INFO, "timing kernels: 3 of 7".into())]);
    }
}

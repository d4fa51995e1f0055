//! The terminal: results on stdout; log lines, errors and progress on stderr.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::fmt::writer::{BoxMakeWriter, MakeWriterExt};

use crate::target::{Progress, ProgressCallback};

/// Draws only when stderr is a terminal.
static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Standard output. Once its reader has gone, as after `| head`, the rest is dropped and the command
/// goes on, so that files are still written and the exit status still tells the outcome.
pub struct Stdout;

fn unless_closed<T>(outcome: io::Result<T>, dropped: T) -> io::Result<T> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(dropped),
        other => other.map_err(|cause| io::Error::other(format!("standard output: {cause}"))),
    }
}

impl Write for Stdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        unless_closed(io::stdout().write(bytes), bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        unless_closed(io::stdout().flush(), ())
    }
}

/// Standard error, with any progress bar moved out of the way.
struct Stderr;

impl Write for Stderr {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        BARS.suspend(|| io::stderr().write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Says why a command failed, whatever the log level.
pub fn report(error: &anyhow::Error) {
    // With stderr gone too, only the exit status is left to tell.
    let _ = writeln!(Stderr, "error: {error:#}");
}

#[derive(clap::Args)]
#[command(next_help_heading = "Logging")]
pub struct LogFlags {
    /// none, error, warn, info, debug or trace, or 0 to 5
    #[arg(long, global = true, value_name = "LEVEL", default_value = "info", value_parser = level)]
    log_level: LevelFilter,
    /// Also append log lines to these files
    #[arg(long, global = true, num_args = 1.., value_name = "FILE")]
    log_file: Vec<PathBuf>,
}

fn level(word: &str) -> Result<LevelFilter> {
    Ok(if word == "none" { LevelFilter::OFF } else { word.parse()? })
}

impl LogFlags {
    pub fn start(&self) -> Result<()> {
        let mut writer = BoxMakeWriter::new(|| Stderr);
        for path in &self.log_file {
            let file = File::options().create(true).append(true).open(path);
            writer = BoxMakeWriter::new(
                writer.and(file.map_err(|cause| crate::Error::io(path, cause))?),
            );
        }
        let lines = tracing_subscriber::fmt().without_time().with_target(false);
        lines.with_max_level(self.log_level).log_internal_errors(false).with_writer(writer).init();
        Ok(())
    }
}

/// A bar for one compile. It appears once the compile has proved long, and goes with each stage.
/// Without a terminal, log lines take its place.
pub fn progress() -> ProgressCallback {
    const QUIET: Duration = Duration::from_millis(400);
    if !io::stderr().is_terminal() {
        return crate::logging::progress();
    }
    let style = ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len} {elapsed}");
    let bar = ProgressBar::no_length().with_style(style.expect("the template is valid"));
    let bar = BARS.add(bar.with_finish(ProgressFinish::AndClear));
    let began = Instant::now();
    Arc::new(move |Progress { stage, done, total }| {
        if done >= total {
            bar.finish_and_clear();
        } else if began.elapsed() > QUIET {
            if bar.is_finished() {
                bar.reset();
            }
            bar.set_length(total as u64);
            bar.set_position(done as u64);
            bar.set_message(stage.to_owned());
        }
    })
}

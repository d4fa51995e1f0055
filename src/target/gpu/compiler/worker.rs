//! Compiling in child processes. hipRTC holds one lock for a whole compile and NVRTC for part of
//! one, so threads alone leave cores idle.
//!
//! A worker is this program, started again. Messages are a length and that many bytes. The worker
//! greets once it has loaded the compiler, and answers each source with a log and an image, empty on failure.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::path::Path;
use std::process::{self, Child, Command, Stdio};
use std::sync::OnceLock;
use std::{env, thread};

use super::rtc::Rtc;
use super::{COMPILER_STACK_BYTES, CodeObject, Outcome};
use crate::target::gpu::driver::library;

const WORKER_FLAG: &str = "--kernel-compiler-worker";

/// A program and its first arguments, which together reach [`serve_if_asked`].
static COMMAND: OnceLock<Vec<OsString>> = OnceLock::new();

/// Lets kernels compile in child processes of this program. Call it first in `main`: in a child it
/// serves the parent and never returns. Without it, kernels compile on threads.
pub fn serve_if_worker() {
    serve_if_asked(&Vec::from_iter(env::args_os().skip(1)));
    if let Ok(program) = env::current_exe() {
        start_workers_with(vec![program.into()]);
    }
}

/// For a library that has no `main`: `command` gives its further arguments to [`serve_if_asked`].
pub fn start_workers_with(command: Vec<OsString>) {
    COMMAND.get_or_init(|| command);
}

/// If these are a worker's arguments, it serves the parent and ends the process.
pub fn serve_if_asked(arguments: &[OsString]) {
    let [flag, architecture, path] = arguments else { return };
    if flag != WORKER_FLAG {
        return;
    }
    let path = Path::new(path);
    if let Ok(architecture) = architecture.to_string_lossy().parse()
        && let Ok(library) = library::open(path)
        && let Ok(rtc) = Rtc::new(architecture, library, path)
    {
        let server =
            thread::Builder::new().stack_size(COMPILER_STACK_BYTES).spawn(move || serve(&rtc));
        let _ = server.map(thread::JoinHandle::join);
    }
    process::exit(0);
}

/// Answers until the parent closes the pipe.
fn serve(rtc: &Rtc) -> io::Result<()> {
    let (mut input, mut output) = (io::stdin().lock(), io::stdout().lock());
    send(&mut output, WORKER_FLAG.as_bytes())?;
    loop {
        let source = receive(&mut input)?;
        let outcome = rtc.compile(&String::from_utf8_lossy(&source));
        let code = outcome.unwrap_or_else(|log| CodeObject { image: Vec::new(), log });
        send(&mut output, code.log.as_bytes())?;
        send(&mut output, &code.image)?;
    }
}

pub(super) struct Worker(Child);

impl Worker {
    /// Compiles with the worker in `slot`, starting one if it is empty. `None` if none can start.
    pub(super) fn compile(slot: &mut Option<Self>, rtc: &Rtc, source: &str) -> Option<Outcome> {
        let mut worker = slot.take().or_else(|| Self::start(rtc))?;
        let Ok(code) = worker.exchange(source) else {
            return Some(Err("the compiler's process crashed or was killed".into()));
        };
        *slot = Some(worker);
        Some(if code.image.is_empty() { Err(code.log) } else { Ok(code) })
    }

    fn start(rtc: &Rtc) -> Option<Self> {
        let (program, arguments) = COMMAND.get()?.split_first()?;
        let mut command = Command::new(program);
        command.args(arguments).arg(WORKER_FLAG).arg(rtc.architecture.to_string()).arg(&rtc.path);
        let mut worker = Self(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().ok()?);
        let greeting = receive(worker.0.stdout.as_mut()?).ok()?;
        tracing::debug!("compiling in process {}", worker.0.id());
        (greeting == WORKER_FLAG.as_bytes()).then_some(worker)
    }

    fn exchange(&mut self, source: &str) -> io::Result<CodeObject> {
        let pipes = self.0.stdin.as_mut().zip(self.0.stdout.as_mut());
        let (requests, answers) = pipes.ok_or(io::ErrorKind::BrokenPipe)?;
        send(requests, source.as_bytes())?;
        let log = String::from_utf8_lossy(&receive(answers)?).into_owned();
        Ok(CodeObject { image: receive(answers)?, log })
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // An idle worker has nothing to save, and a compiler's exit handlers are slow.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn send(pipe: &mut dyn Write, message: &[u8]) -> io::Result<()> {
    pipe.write_all(&(message.len() as u64).to_le_bytes())?;
    pipe.write_all(message)?;
    pipe.flush()
}

fn receive(pipe: &mut dyn Read) -> io::Result<Vec<u8>> {
    let mut length = [0; 8];
    pipe.read_exact(&mut length)?;
    // Text that a library printed into the pipe reads as a length far past this.
    let length =
        u32::try_from(u64::from_le_bytes(length)).map_err(|_| io::ErrorKind::InvalidData)?;
    let mut message = vec![0; length as usize];
    pipe.read_exact(&mut message)?;
    Ok(message)
}

//! Compiling in child processes. hipRTC holds one lock for a whole compile and NVRTC for part of
//! one, so threads alone leave cores idle.
//!
//! A worker is this program, started again. Messages are a length and that many bytes: the parent
//! sends a source, and the worker answers with a log and an image, empty on failure.

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{self, Child, Command, Stdio};
use std::sync::OnceLock;
use std::{env, thread};

use super::rtc::Rtc;
use super::{COMPILER_STACK_BYTES, CodeObject, Outcome};
use crate::target::gpu::driver::library;

const WORKER_FLAG: &str = "--kernel-compiler-worker";

/// This program's file, once it has shown that it can serve as a worker.
static PROGRAM: OnceLock<PathBuf> = OnceLock::new();

/// Lets kernels compile in child processes of this program. Call it first in `main`: in a child it
/// serves the parent and never returns. Without it, kernels compile on threads.
pub fn serve_if_worker() {
    let arguments: Vec<_> = env::args_os().skip(1).collect();
    if let [flag, architecture, path] = &arguments[..]
        && flag == WORKER_FLAG
    {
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
    if let Ok(program) = env::current_exe() {
        PROGRAM.get_or_init(|| program);
    }
}

/// Answers until the parent closes the pipe.
fn serve(rtc: &Rtc) -> io::Result<()> {
    let (mut input, mut output) = (io::stdin().lock(), io::stdout().lock());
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
        let mut command = Command::new(PROGRAM.get()?);
        command.arg(WORKER_FLAG).arg(rtc.architecture.to_string()).arg(&rtc.path);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().ok().map(Self)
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

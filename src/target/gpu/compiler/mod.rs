//! Turns HIP C++ into code objects with hipRTC or NVRTC: many at once, and each only once.

mod cache;
mod limits;
mod rtc;
mod worker;

use std::cmp::Reverse;
use std::path::PathBuf;
use std::sync::{Mutex, OnceLock, mpsc};
use std::thread;

pub use worker::{serve_if_asked, serve_if_worker, start_workers_with};

use self::cache::Cache;
use self::rtc::Rtc;
use self::worker::Worker;
use super::driver::library::Search;
use super::driver::{Architecture, Device};
use crate::cache::Store;
use crate::{Error, ErrorKind, Result};

/// One self-contained translation unit.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Source {
    /// What messages call it.
    pub name: String,
    pub text: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CodeObject {
    /// An ELF file: a cubin or an AMD code object.
    pub image: Vec<u8>,
    /// The compiler's notes, which include each kernel's registers and spills.
    pub log: String,
}

impl CodeObject {
    /// The notes that mean a slow kernel: spilled registers, and `wgmma`s that ptxas serialised.
    pub fn slow_code_notes(&self) -> impl Iterator<Item = &str> {
        self.log.lines().filter(|line| {
            let serialised = line.contains("Potential Performance Loss");
            let nvidia_spill =
                line.contains("spill stores") && !line.contains(" 0 bytes spill stores");
            let amd_spill = line.contains("VGPRs Spill: ") && !line.contains("VGPRs Spill: 0");
            serialised || nvidia_spill || amd_spill
        })
    }
}

/// What one run of the compiler gave: the code, or the log that says why not.
type Outcome = std::result::Result<CodeObject, String>;

/// Starting workers costs more than it saves on fewer sources.
const FEWEST_SOURCES_FOR_WORKERS: usize = 4;
/// The compilers recurse deeply on long expressions.
const COMPILER_STACK_BYTES: usize = 64 << 20;

/// A compiler for one architecture. Its library is loaded by the first source that is not cached.
pub struct Compiler {
    architecture: Architecture,
    search: Search,
    candidates: Vec<PathBuf>,
    rtc: OnceLock<Result<Rtc>>,
    identity: OnceLock<String>,
    cache: OnceLock<Cache>,
}

impl Compiler {
    /// A compiler for a GPU that need not be present.
    pub fn new(architecture: Architecture) -> Self {
        Self::for_driver(architecture, None)
    }

    /// A compiler whose code this device's driver can load.
    pub fn for_device(device: &Device) -> Self {
        Self::for_driver(device.architecture(), Some(device.driver_version().0))
    }

    fn for_driver(architecture: Architecture, major_version: Option<u32>) -> Self {
        let search = rtc::search(architecture, major_version);
        let candidates = search.candidates();
        let (rtc, identity, cache) = Default::default();
        Self { architecture, search, candidates, rtc, identity, cache }
    }

    pub fn architecture(&self) -> Architecture {
        self.architecture
    }

    /// Loads the library, checks that it knows the architecture, and names it.
    pub fn describe(&self) -> Result<String> {
        self.rtc().map(Rtc::to_string)
    }

    pub fn compile(&self, source: &Source) -> Result<CodeObject> {
        self.compile_all(std::slice::from_ref(source), &|_, _| {}).remove(0)
    }

    /// Compiles many at once; the results are in the order of `sources`. `progress` hears how many
    /// of those that were not cached are done, and their total.
    pub fn compile_all(
        &self,
        sources: &[Source],
        progress: &dyn Fn(usize, usize),
    ) -> Vec<Result<CodeObject>> {
        let cache = self.cache();
        let mut results: Vec<_> = sources.iter().map(|s| cache.read(&s.text).map(Ok)).collect();
        let mut missing: Vec<_> = (0..sources.len()).filter(|&i| results[i].is_none()).collect();
        // Starting the longest first keeps one straggler from ending the batch alone.
        missing.sort_by_key(|&i| Reverse(sources[i].text.len()));

        let total = missing.len();
        let threads = if total > 1 { limits::compilers().min(total) } else { total };
        let use_workers = threads > 1 && total >= FEWEST_SOURCES_FOR_WORKERS;
        let queue = &Mutex::new(missing.into_iter());
        let (sender, finished) = mpsc::channel();
        thread::scope(|scope| {
            for sender in vec![sender; threads] {
                let work = move || {
                    let mut worker = None;
                    while let Some(i) = queue.lock().ok().and_then(|mut queue| queue.next()) {
                        let result = self.build(&sources[i], use_workers.then_some(&mut worker));
                        let _ = sender.send((i, result));
                    }
                };
                // The threads that do start empty the queue.
                let _ = thread::Builder::new()
                    .stack_size(COMPILER_STACK_BYTES)
                    .spawn_scoped(scope, work);
            }
            for (done, (i, result)) in finished.iter().enumerate() {
                results[i] = Some(result);
                progress(done + 1, total);
                if let (Err(error), Ok(mut queue)) = (crate::interrupt::check(), queue.lock()) {
                    queue.by_ref().for_each(|i| results[i] = Some(Err(error.clone())));
                }
            }
        });
        let no_thread =
            || Err(Error::new(ErrorKind::OutOfMemory, "no compiler thread could start"));
        results.into_iter().map(|result| result.unwrap_or_else(no_thread)).collect()
    }

    /// Compiles one source, in a worker process if there is a slot for one and one can start.
    fn build(&self, source: &Source, worker: Option<&mut Option<Worker>>) -> Result<CodeObject> {
        let rtc = self.rtc()?;
        let outcome = worker
            .and_then(|slot| Worker::compile(slot, rtc, &source.text))
            .unwrap_or_else(|| rtc.compile(&source.text));
        let code =
            outcome.map_err(|log| rtc.rejection(&log).at(format!("kernel `{}`", source.name)))?;
        for note in code.slow_code_notes() {
            tracing::debug!("kernel `{}`: {}", source.name, note.trim());
        }
        self.cache().write(&source.text, &code);
        Ok(code)
    }

    fn rtc(&self) -> Result<&Rtc> {
        let loaded = self.rtc.get_or_init(|| {
            let (library, path) = self.search.load_first(&self.candidates)?;
            Rtc::new(self.architecture, library, path)
        });
        loaded.as_ref().map_err(Error::clone)
    }

    fn cache(&self) -> &Cache {
        self.cache.get_or_init(|| Cache(Store::kernels(self.identity())))
    }

    /// Everything but the source that decides the code. The library's file stands for its version,
    /// so a warm start loads no compiler.
    pub fn identity(&self) -> &str {
        self.identity.get_or_init(|| {
            let file = self.candidates.first().and_then(|path| {
                let facts = path.metadata().ok().filter(|_| path.is_absolute())?;
                Some(format!(
                    "{:?} {} {:?}",
                    path.canonicalize().ok()?,
                    facts.len(),
                    facts.modified().ok()?
                ))
            });
            let version = file.unwrap_or_else(|| self.describe().unwrap_or_default());
            let options = rtc::options(self.architecture).join(" ");
            format!("{version} {options}")
        })
    }
}

//! Compiles and loads kernels, each distinct source once.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustc_hash::{FxHashMap, FxHashSet};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::compiler::{CodeObject, Compiler, Source};
use super::driver::{Architecture, Device, Function, Vendor};
use crate::ir::Dim;
use crate::target::CompileOptions;
use crate::target::kernels::{Kernel, dump_file, file_stem};
use crate::{Error, ErrorKind, Result};

pub struct Code {
    compiler: Compiler,
    device: Option<Device>,
    options: CompileOptions,
    built: Mutex<FxHashMap<Arc<str>, Built>>,
}

struct Built {
    object: CodeObject,
    function: Option<Function>,
    /// The most that any launch of it takes.
    shared_bytes: u32,
}

impl Code {
    pub fn new(compiler: Compiler, device: Option<Device>, options: CompileOptions) -> Self {
        Self { compiler, device, options, built: Mutex::default() }
    }

    pub fn compiler_identity(&self) -> &str {
        self.compiler.identity()
    }

    /// Compiles, in parallel, those that are new.
    pub fn compile<'a>(&self, kernels: impl Iterator<Item = &'a Kernel>) -> Result<()> {
        let (mut built, mut seen) = (self.built(), FxHashSet::default());
        let mut missing: Vec<_> = kernels
            .filter(|kernel| !built.contains_key(&kernel.source) && seen.insert(&kernel.source))
            .collect();
        let architecture = self.compiler.architecture().to_string();
        missing.retain(|kernel| {
            let saved = self.options.artifacts.get(&[&architecture, &kernel.source]);
            let Some(image) = saved else { return true };
            let object = CodeObject { image, log: String::new() };
            built.insert(kernel.source.clone(), Built { object, function: None, shared_bytes: 0 });
            false
        });
        if missing.is_empty() {
            return Ok(());
        }
        let sources: Vec<_> = missing
            .iter()
            .map(|kernel| Source { name: file_stem(kernel), text: kernel.source.to_string() })
            .collect();
        let progress = |done, total| self.options.report("compiling kernels", done, total);
        for (kernel, object) in missing.iter().zip(self.compiler.compile_all(&sources, &progress)) {
            if object.is_err() {
                dump_file(&self.options, kernel, "hip", kernel.source.as_bytes())?;
            }
            built.insert(
                kernel.source.clone(),
                Built { object: object?, function: None, shared_bytes: 0 },
            );
        }
        Ok(())
    }

    /// A compiled kernel, loaded on the device.
    pub fn function(&self, kernel: &Kernel) -> Result<Function> {
        crate::interrupt::check()?;
        let mut built = self.built();
        let built = built.get_mut(&kernel.source).ok_or_else(not_compiled)?;
        let function = match built.function.take() {
            Some(function) => function,
            None => {
                let device = self.device.as_ref().ok_or_else(no_device)?;
                let function = device.load_module(&built.object.image)?.function(kernel.entry)?;
                if overlaps_neighbours(kernel, device) {
                    function.prefer_shared_memory()?;
                }
                function
            }
        };
        if kernel.shared_bytes > built.shared_bytes {
            function.allow_shared_bytes(kernel.shared_bytes)?;
            built.shared_bytes = kernel.shared_bytes;
        }
        Ok(built.function.insert(function).clone())
    }

    /// Adds a compiled kernel to the artifacts.
    pub fn save(&self, kernel: &Kernel) -> Result<()> {
        let image = self.built().get(&kernel.source).ok_or_else(not_compiled)?.object.image.clone();
        let architecture = self.compiler.architecture().to_string();
        self.options.artifacts.insert(&[&architecture, &kernel.source], image);
        Ok(())
    }

    /// Saves a kernel that a program uses, and dumps it if the options ask for that.
    pub fn keep(&self, kernel: &Kernel) -> Result<()> {
        let extension = match self.compiler.architecture().vendor() {
            Vendor::Amd => "hsaco",
            Vendor::Nvidia => "cubin",
        };
        if kernel.shared_bytes as usize > self.compiler.architecture().shared_bytes_per_block() {
            let name = file_stem(kernel);
            return Err(Error::internal(format!("kernel `{name}` takes too much shared memory")));
        }
        self.save(kernel)?;
        let built = self.built();
        let object = &built.get(&kernel.source).ok_or_else(not_compiled)?.object;
        dump_file(&self.options, kernel, "hip", kernel.source.as_bytes())?;
        dump_file(&self.options, kernel, "log", object.log.as_bytes())?;
        dump_file(&self.options, kernel, extension, &object.image)
    }

    /// A hash of compiled kernels' code.
    pub fn digest(&self, kernels: &[Kernel]) -> Result<u64> {
        let built = self.built();
        kernels.iter().try_fold(0, |digest, kernel| {
            let object = &built.get(&kernel.source).ok_or_else(not_compiled)?.object;
            Ok(xxh3_64_with_seed(&object.image, digest))
        })
    }

    fn built(&self) -> MutexGuard<'_, FxHashMap<Arc<str>, Built>> {
        self.built.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Whether a kernel gains more from starting beside its neighbours than from a larger L1 cache.
fn overlaps_neighbours(kernel: &Kernel, device: &Device) -> bool {
    let threads = Dim::product(&kernel.grid).estimate().saturating_mul(kernel.threads.into());
    let is_one_wave = threads <= 2048 * device.facts().multiprocessors as i64;
    matches!(device.architecture(), Architecture::Sm(90..))
        && (is_one_wave || kernel.shared_bytes > 0)
}

/// For whatever needs a device, after a compile without one.
pub fn no_device() -> Error {
    Error::new(ErrorKind::Unavailable, "a program compiled for a named architecture cannot run")
        .help("leave out `--arch` to compile for this machine's GPU")
}

fn not_compiled() -> Error {
    Error::internal("a kernel was used before it was compiled")
}

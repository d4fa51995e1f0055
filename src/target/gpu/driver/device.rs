//! Finding GPUs, and the handle from which everything else on one is made.

use std::ffi::c_int;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use super::api::{Handle, NO_DEVICE, NOT_READY, Runtime, SUCCESS, SharedCalls};
use super::cuda::{self, Cuda};
use super::hip::{self, Hip};
use super::memory::Budget;
use super::{Architecture, DeviceProperties, TensorMap, TensorMapLayout, Vendor};
use crate::target::MathMode;
use crate::{Error, ErrorKind, Result, fork};

/// What choosing and launching kernels needs to know of a GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceFacts {
    pub name: String,
    pub architecture: Architecture,
    pub multiprocessors: usize,
    pub wave_size: usize,
    pub shared_bytes_per_block: usize,
    pub shared_bytes_per_multiprocessor: usize,
    pub l2_bytes: usize,
    pub memory_bytes: usize,
    /// Whether the GPU shares the host's memory.
    pub integrated: bool,
    /// Set when the matrix instructions have failed their trial on this card.
    pub distrusts_matrix_cores: bool,
    pub math: MathMode,
}

impl DeviceFacts {
    /// A typical card of an architecture, for compiling with no GPU. It has no memory.
    pub fn typical(architecture: Architecture) -> Self {
        let (multiprocessors, l2_bytes) = architecture.typical_size();
        let reserved_per_block =
            if matches!(architecture, Architecture::Sm(80..)) { 1024 } else { 0 };
        let shared_bytes_per_block = architecture.shared_bytes_per_block();
        Self {
            name: architecture.to_string(),
            architecture,
            multiprocessors,
            wave_size: architecture.wave_size(),
            shared_bytes_per_block,
            shared_bytes_per_multiprocessor: shared_bytes_per_block + reserved_per_block,
            l2_bytes,
            memory_bytes: 0,
            integrated: false,
            distrusts_matrix_cores: false,
            math: MathMode::default(),
        }
    }
}

/// One GPU. Clones are cheap and share it.
#[derive(Clone)]
pub struct Device(Arc<Inner>);

struct Inner {
    runtime: Arc<dyn Runtime>,
    ordinal: c_int,
    facts: DeviceFacts,
    driver_version: c_int,
    /// Made on first use, so that listing devices stays quick.
    context: OnceLock<Handle>,
    budget: Budget,
    /// The [`fork::generation`] that started the runtime.
    generation: usize,
}

impl Device {
    /// Every usable GPU, discrete ones first. With none, the error says what each vendor lacks.
    pub fn all() -> Result<&'static [Device]> {
        static DEVICES: OnceLock<Result<Vec<Device>>> = OnceLock::new();
        DEVICES.get_or_init(discover).as_deref().map_err(Error::clone)
    }

    /// The GPU at `index` in [`Device::all`].
    pub fn open(index: usize) -> Result<Self> {
        let devices = Self::all()?;
        devices.get(index).cloned().ok_or_else(|| {
            let message = format!("there is no GPU {index}: this machine has {}", devices.len());
            Error::new(ErrorKind::Unavailable, message).help("`hipwright devices` lists them")
        })
    }

    pub fn facts(&self) -> &DeviceFacts {
        &self.0.facts
    }

    pub fn properties(&self) -> Result<DeviceProperties> {
        self.0.runtime.properties(self.0.ordinal, DeviceProperties::of_facts(self.facts()))
    }

    pub fn architecture(&self) -> Architecture {
        self.0.facts.architecture
    }

    /// Its number in its vendor's runtime.
    pub fn ordinal(&self) -> i32 {
        self.0.ordinal
    }

    pub(super) fn budget(&self) -> &Budget {
        &self.0.budget
    }

    /// The major and minor version of HIP or CUDA that the driver implements.
    pub fn driver_version(&self) -> (u32, u32) {
        let version = self.0.driver_version as u32;
        match self.architecture().vendor() {
            Vendor::Amd => (version / 10_000_000, version / 100_000 % 100),
            Vendor::Nvidia => (version / 1000, version % 1000 / 10),
        }
    }

    /// Bytes of device memory that nobody holds.
    pub fn free_bytes(&self) -> Result<usize> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: writes two integers.
        self.call("measuring free memory", |c| unsafe { (c.memory_info)(&mut free, &mut total) })?;
        Ok(free)
    }

    /// Encodes a tensor map. This is host arithmetic, allowed during capture.
    pub fn tensor_map(&self, layout: &TensorMapLayout) -> Result<TensorMap> {
        self.runtime()?.tensor_map(layout)
    }

    /// The runtime, with this thread's calls directed to this device.
    pub(super) fn runtime(&self) -> Result<&dyn Runtime> {
        if self.is_inherited() {
            return Err(Error::new(ErrorKind::Unavailable, "the GPU cannot be used after a fork")
                .help("start the process with `spawn`, or first use the GPU in the child"));
        }
        let Inner { runtime, ordinal, context, .. } = &*self.0;
        let context = match context.get() {
            Some(context) => context,
            None => {
                let made = runtime.context(*ordinal)?;
                context.get_or_init(|| made)
            }
        };
        runtime.check(runtime.make_current(*ordinal, *context), "selecting the device")?;
        Ok(&**runtime)
    }

    /// Makes one call on this device.
    pub(super) fn call(&self, doing: &str, call: impl FnOnce(&SharedCalls) -> c_int) -> Result<()> {
        let runtime = self.runtime()?;
        runtime.check(call(runtime.shared()), doing)
    }

    fn is_inherited(&self) -> bool {
        self.0.generation != fork::generation()
    }

    /// Waits while `query` says that work is running. The runtimes' own waits spin a core however
    /// long they last. This one soon sleeps, in naps of a hundredth of the time so far.
    pub(super) fn poll(
        &self,
        query: &dyn Fn(&SharedCalls) -> c_int,
        give_up: fn() -> Result<()>,
    ) -> Result<()> {
        const SPIN: Duration = Duration::from_millis(5);
        let (runtime, began) = (self.runtime()?, Instant::now());
        loop {
            match query(runtime.shared()) {
                NOT_READY => give_up()?,
                status => return runtime.check(status, "running queued work"),
            }
            let waited = began.elapsed();
            if waited > SPIN {
                thread::sleep((waited / 100).min(SPIN));
            }
        }
    }

    /// Makes a call that frees something or undoes a state, even if the device cannot be selected.
    /// A failure here follows one that has been reported, so it is only logged.
    pub(super) fn release(&self, call: impl FnOnce(&SharedCalls) -> c_int) {
        if self.is_inherited() {
            return;
        }
        let selected = self.runtime().map(drop);
        let runtime = &self.0.runtime;
        if let Err(error) = selected.and(runtime.check(call(runtime.shared()), "cleaning up")) {
            tracing::debug!("{error}");
        }
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.facts().name, self.architecture())
    }
}

fn discover() -> Result<Vec<Device>> {
    // Naming one vendor's library chooses that vendor.
    let vendors: &[_] = match (hip::LIBRARY.named(), cuda::LIBRARY.named()) {
        (Some(_), None) => &[Vendor::Amd],
        (None, Some(_)) => &[Vendor::Nvidia],
        _ => &[Vendor::Amd, Vendor::Nvidia],
    };
    let (mut devices, mut report) = (Vec::new(), String::from("no GPU can be used"));
    for &vendor in vendors {
        match devices_of(vendor) {
            Ok(found) => devices.extend(found),
            Err(error) => report += &format!("\n  {}", error.to_string().replace('\n', "\n  ")),
        }
    }
    if devices.is_empty() {
        return Err(Error::new(ErrorKind::Unavailable, report));
    }
    devices.sort_by_key(|device| device.facts().integrated);
    Ok(devices)
}

/// At least one device, or the reason that there is none.
fn devices_of(vendor: Vendor) -> Result<Vec<Device>> {
    let (runtime, title, advice): (Arc<dyn Runtime>, _, fn() -> String) = match vendor {
        Vendor::Amd => (Arc::new(Hip::load()?), hip::LIBRARY.title, hip::setup_advice),
        Vendor::Nvidia => {
            (Arc::new(Cuda::load()?), cuda::LIBRARY.title, || cuda::SETUP_ADVICE.into())
        }
    };
    let (calls, mut count, mut driver_version) = (runtime.shared(), 0, 0);
    // SAFETY: each call writes at most one integer.
    let status = unsafe {
        match (calls.init)(0) {
            SUCCESS => (calls.device_count)(&mut count),
            failure => failure,
        }
    };
    if status != SUCCESS || count == 0 {
        let cause = runtime.describe(if status == SUCCESS { NO_DEVICE } else { status });
        runtime.forget_failure();
        let message = format!("{title} is installed but finds no GPU: {cause}");
        return Err(Error::new(ErrorKind::Unavailable, message).help(advice()));
    }
    // SAFETY: writes one integer.
    runtime.check(unsafe { (calls.driver_version)(&mut driver_version) }, "reading its version")?;

    // One card that is too old must not hide the others.
    let (mut devices, mut failure) = (Vec::new(), None);
    for ordinal in 0..count {
        match runtime.facts(ordinal) {
            Ok(facts) => {
                let (runtime, context) = (runtime.clone(), OnceLock::new());
                devices.push(Device(Arc::new(Inner {
                    runtime,
                    ordinal,
                    facts,
                    driver_version,
                    context,
                    budget: Budget::from_environment()?,
                    generation: fork::generation(),
                })));
            }
            Err(error) => failure = Some(error),
        }
    }
    match failure {
        Some(error) if devices.is_empty() => Err(error),
        _ => Ok(devices),
    }
}

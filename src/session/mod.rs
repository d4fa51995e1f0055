//! A model as applications and the bindings use it: one value that any thread may run.
//!
//! A [`Session`] lends each caller a context, and orders runs with the caller's own GPU work. A
//! [`Model`] is MIGraphX's `program`, which is read, changed, compiled and saved in place.

mod device;
mod interface;
mod model;
mod settings;
mod warm_up;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use interface::{Interface, Signature, output_position};
pub use model::Model;
pub use settings::{Settings, within};

use crate::exec::{Call, Context, Executable, ParameterMap, Placer, StepProfile};
use crate::target::gpu::interop::Exchange;
use crate::target::{Argument, DeviceTensor, NativeStream, Target};
use crate::{Error, ErrorKind, Result, Tensor};

/// How many idle contexts may each be kept for one of the callers' streams.
const MOST_STREAMS: usize = 16;

/// A compiled program that threads and streams share, with one copy of its weights.
///
/// ```
/// use hipwright::exec::create_param_map;
/// use hipwright::session::{Model, RunOptions};
/// use hipwright::target::Target;
///
/// let mut model = Model::open("models/example.onnx".as_ref(), Default::default())?;
/// let session = model.compile(Target::Cpu)?;
/// let arguments = create_param_map(session.executable())?;
/// std::thread::scope(|scope| {
///     for _ in 0..4 {
///         scope.spawn(|| session.run(&arguments, &RunOptions::default()).unwrap());
///     }
/// });
/// # Ok::<(), hipwright::Error>(())
/// ```
pub struct Session {
    executable: Executable,
    device: usize,
    /// Whether a run has met the caller's device buffers. Others may then still be reading a result.
    shares_device: AtomicBool,
    /// Each context that no run is using, with the caller's stream that it served last.
    idle: Mutex<Vec<(Option<NativeStream>, Context)>>,
}

/// How a run on a GPU meets the caller's own memory and work. Other targets take the default.
#[derive(Clone, Default)]
pub struct RunOptions {
    /// Makes the run a part of this stream's work, instead of waiting for it.
    pub stream: Option<NativeStream>,
    /// Leaves the results on the GPU even if the program has offload copies.
    pub results_on_device: bool,
    /// The positions of results that the offload copies bring to the host all the same.
    pub results_on_host: Vec<usize>,
    /// Lets caches that stay on the GPU have [spare room](DeviceTensor::room), and grow in place.
    pub grows_caches: bool,
    /// By position, the caller's buffers for some of the results. It implies `results_on_device`.
    pub outputs: Vec<Option<DeviceTensor>>,
}

impl RunOptions {
    pub fn set_output(&mut self, position: usize, buffer: DeviceTensor) {
        self.outputs.resize(self.outputs.len().max(position + 1), None);
        self.outputs[position] = Some(buffer);
    }
}

pub struct Results {
    /// The variant of the program that ran, whose ports describe the results.
    pub executable: Executable,
    pub values: Vec<Argument>,
}

impl Results {
    pub fn to_host(&self) -> Result<Vec<Tensor>> {
        self.values.iter().map(Argument::to_host).collect()
    }
}

impl Session {
    /// `device` is the GPU that the program was compiled for, if any.
    pub fn new(executable: Executable, device: usize) -> Self {
        Self { executable, device, shares_device: false.into(), idle: Mutex::default() }
    }

    pub fn executable(&self) -> &Executable {
        &self.executable
    }

    /// The number of its GPU, if it runs on the `gpu` target.
    pub fn device(&self) -> Option<usize> {
        (self.executable.target() == Target::Gpu).then_some(self.device)
    }

    /// Where the caller's device buffers and streams meet this program, if it runs on a GPU.
    pub fn exchange(&self) -> Result<&'static Exchange> {
        match self.executable.target() {
            Target::Gpu => Exchange::of(self.device),
            other => Err(Error::invalid_input(format!(
                "the {other} target takes neither device buffers nor streams"
            ))),
        }
    }

    /// Runs the program. With offload copy, each argument may be on the host or on the device.
    /// Nothing refers to a [borrowed](Tensor::viewing) one afterwards.
    pub fn run(&self, arguments: &ParameterMap, options: &RunOptions) -> Result<Results> {
        let Results { executable, values } = self.run_call(arguments, options, Call::default())?;
        Ok(Results { executable, values: values.into_iter().map(Argument::into_owned).collect() })
    }

    /// Runs the program on the host's buffers. Results that `place` was not asked about may lie
    /// anywhere, even in an argument.
    pub fn run_placing(&self, arguments: &ParameterMap, place: Placer) -> Result<Results> {
        let call = Call { place: Some(place), ..Call::default() };
        self.run_call(arguments, &RunOptions::default(), call)
    }

    /// `plain` is the call to make if no device buffers are shared.
    fn run_call(
        &self,
        arguments: &ParameterMap,
        options: &RunOptions,
        plain: Call,
    ) -> Result<Results> {
        let shares_device = options.stream.is_some()
            || options.results_on_device
            || !options.outputs.is_empty()
            || arguments.values().any(Argument::is_on_device);
        let exchange = (shares_device || self.shares_device.load(Ordering::Relaxed))
            .then(|| self.exchange())
            .transpose()?;
        self.shares_device.fetch_or(exchange.is_some(), Ordering::Relaxed);
        let mut context = self.take_context(options.stream)?;
        let values = match exchange {
            Some(exchange) => device::run(exchange, &mut context, arguments, options),
            None => context.enqueue_call(arguments, plain),
        };
        let values = values.and_then(|values| match options.stream {
            Some(_) => Ok(values),
            None => context.wait().map(|()| values),
        });
        let executable = context.executable().clone();
        // What a run that was too large did allocate would starve the smaller ones after it.
        if !values.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutOfMemory) {
            self.idle().push((options.stream, context));
        }
        Ok(Results { executable, values: values? })
    }

    /// Times each step of a run in which caches grow in place, as [`Context::profile`] does. Device
    /// buffers among the arguments must be ready.
    pub fn profile(&self, arguments: &ParameterMap) -> Result<Vec<StepProfile>> {
        let (mut context, gate) = (self.take_context(None)?, |_| Ok(()));
        let call = Call {
            gate: Some(&gate),
            results_on_device: true,
            grows_caches: true,
            ..Call::default()
        };
        let steps = context.profile_call(arguments, call);
        self.idle().push((None, context));
        steps
    }

    /// Waits for the runs that were put on streams, and reports an index out of range in any.
    pub fn wait(&self) -> Result<()> {
        let mut queued: Vec<_> =
            self.idle().extract_if(.., |(stream, _)| stream.is_some()).collect();
        let outcome =
            queued.iter_mut().map(|(_, context)| context.wait()).fold(Ok(()), Result::and);
        self.idle().append(&mut queued);
        outcome
    }

    /// Runs on different streams get different contexts, so that they can overlap.
    fn take_context(&self, stream: Option<NativeStream>) -> Result<Context> {
        let mut idle = self.idle();
        let serving = |wanted| idle.iter().rposition(|(last, _)| *last == wanted);
        if let Some(at) = serving(stream).or_else(|| serving(None)) {
            return Ok(idle.remove(at).1);
        }
        let stalest = (idle.len() >= MOST_STREAMS).then(|| idle.remove(0));
        drop(idle);
        stalest.map(|(_, mut context)| context.wait()).transpose()?;
        self.executable.context()
    }

    fn idle(&self) -> MutexGuard<'_, Vec<(Option<NativeStream>, Context)>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

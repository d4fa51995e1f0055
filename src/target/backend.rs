//! What a target implements. Control flow, input checks and the reuse of results are the executor's.

use std::sync::Arc;
use std::time::Duration;

use super::{
    Argument, Caches, DeviceMemory, DeviceTensor, NativeStream, Precision, Quantization, Repetition,
};
use crate::ir::{Dim, Module, Origins, Sizes};
use crate::{DType, Error, Result, Tensor};

/// An opened target, with the options that it was opened with.
pub trait Backend: Send + Sync {
    /// The hardware, in a line.
    fn description(&self) -> String;

    /// Compiles a module that has no control flow, binds no sizes and holds no offload copies.
    ///
    /// Each output is a distinct value that is not a parameter, though it may be a view of one, or
    /// a literal.
    fn compile(&self, module: Module) -> Result<Arc<dyn Compiled>>;

    /// Whether [`crate::ir::Op::Attention`] has a kernel for keys and values of these widths.
    /// Without one, `compile` receives its decomposition.
    fn has_attention_kernel(&self, _dtype: DType, _key_width: usize, _value_width: usize) -> bool {
        false
    }

    /// The precision that it was opened with.
    fn precision(&self) -> Precision {
        Precision::Original
    }

    /// The quantisation that it was opened with.
    fn quantization(&self) -> Quantization {
        Quantization::default()
    }

    /// Whether it has matrix instructions for [`DType::F8`]. If not, it never meets that type.
    fn has_float8_products(&self) -> bool {
        false
    }

    /// Whether it takes [`super::MathMode::f8_is_fnuz`].
    fn has_fnuz_products(&self) -> bool {
        false
    }

    /// Whether [`crate::ir::Op::PackedDot`] has a kernel for this type and codes of this shape.
    /// Without one, `compile` receives its decomposition.
    fn has_packed_dot(&self, _dtype: DType, _codes: [usize; 3]) -> bool {
        false
    }

    /// How many input channels a convolution reads at once. Passes pad others up to a multiple.
    fn channel_multiple(&self, _dtype: DType) -> usize {
        1
    }

    /// Whether the kernel that makes f16 rows of this width can also take their mean and variance.
    fn gathers_moments(&self, _width: usize) -> bool {
        false
    }

    /// Whether convolutions and pooling of 16-bit floats should arrive in f32.
    fn widens_windows(&self) -> bool {
        false
    }

    /// Whether a convolution with very few outputs should arrive with an output for each tap.
    fn spreads_taps(&self) -> bool {
        false
    }

    /// Whether gathering is dearer than a further pass over an enlarged image.
    fn resamples_by_axis(&self) -> bool {
        false
    }

    /// Whether a long reduction to one value should arrive as two, since one thread or block makes each result.
    fn reduces_in_stages(&self) -> bool {
        false
    }

    /// Whether it runs programs as they were written, so that it can judge the passes too.
    fn is_oracle(&self) -> bool {
        false
    }

    /// Whether its runners have [`Runner::repeat`].
    fn queues_loops(&self) -> bool {
        false
    }

    /// Whether runners take [`Argument::Device`] rather than [`Argument::Host`].
    fn has_device_memory(&self) -> bool {
        false
    }

    /// Uninitialised device memory. `bytes` may be zero.
    fn allocate(&self, _bytes: usize) -> Result<Arc<dyn DeviceMemory>> {
        Err(Error::invalid_input("this target has no device memory"))
    }

    /// Copies a cache without its spare room, and waits for the copy.
    fn dense_copy(&self, _cache: &DeviceTensor) -> Result<DeviceTensor> {
        Err(Error::invalid_input("this target cannot read another's cache"))
    }

    /// A host tensor that takes long to make, but to which offload copies are quicker.
    fn pinned_tensor(&self, _dtype: DType, _shape: &[usize]) -> Option<Tensor> {
        None
    }

    /// Puts a tensor where this target computes.
    fn upload(&self, tensor: &Tensor) -> Result<Argument> {
        if !self.has_device_memory() {
            return Ok(tensor.clone().into());
        }
        let memory = self.allocate(tensor.bytes().len())?;
        memory.write(tensor.bytes())?;
        Ok(DeviceTensor::new(tensor.dtype(), tensor.shape(), memory)?.into())
    }
}

/// A compiled module, with its weights. Callers share it.
pub trait Compiled: Send + Sync {
    /// The steps, in the order in which they run.
    fn steps(&self) -> Vec<StepInfo>;

    /// The inputs and outputs that may have spare room and share their memory. A run's sizes must
    /// say how they lie.
    fn caches(&self) -> &[Caches] {
        &[]
    }

    fn runner(self: Arc<Self>) -> Result<Box<dyn Runner>>;
}

/// One caller's arena, stream and replays for a compiled module.
///
/// `sizes` gives every symbol a value. `inputs` and `outputs` follow the module's order and have
/// their types at those sizes. But for caches, no output shares memory with anything else, and its old contents are
/// arbitrary. The executor passes the same few buffers run after run, so addresses repeat.
pub trait Runner: Send {
    /// Starts a run after all that was queued before it. It may return before the run ends.
    fn enqueue(
        &mut self,
        sizes: &Sizes,
        inputs: &[Argument],
        outputs: &mut [Argument],
    ) -> Result<()>;

    /// Starts all iterations of a loop whose body is the module.
    fn repeat(&mut self, _sizes: &Sizes, _repetition: &Repetition) -> Result<()> {
        Err(Error::internal("this target cannot queue a loop"))
    }

    /// Waits for all queued work, and reports an index that was out of range.
    fn wait(&mut self) -> Result<()> {
        Ok(())
    }

    /// The stream that it queues its work on, if others can be ordered with it.
    fn stream(&self) -> Option<NativeStream> {
        None
    }

    /// Runs once, waits, and gives a time for each of [`Compiled::steps`].
    fn time_steps(
        &mut self,
        sizes: &Sizes,
        inputs: &[Argument],
        outputs: &mut [Argument],
    ) -> Result<Vec<StepTime>>;

    /// Repeats the last run `runs` times in a row, for each of `samples` timings by the device's
    /// clock, and gives the time of one run in each. Nothing if it has no such clock.
    fn time_repeats(&mut self, _runs: usize, _samples: usize) -> Result<Option<Vec<Duration>>> {
        Ok(None)
    }

    /// Queues an offload copy to the device. `from` may change as soon as this returns.
    fn copy_to_device(&mut self, from: &Tensor, to: &DeviceTensor) -> Result<()> {
        self.wait()?;
        to.memory().write(from.bytes())
    }

    /// Makes an offload copy to the host after all queued work, and waits for it.
    fn copy_to_host(&mut self, from: &DeviceTensor, to: &mut Tensor) -> Result<()> {
        self.wait()?;
        from.memory().read(to.bytes_mut())
    }
}

/// The error for a run in which these ONNX nodes met an index outside its axis.
pub fn index_error(origins: &Origins) -> Error {
    Error::invalid_input("an index is out of range")
        .at_nodes(origins)
        .help("check the inputs that it comes from, such as token ids")
}

/// One kernel of a compiled module.
#[derive(Clone, Debug)]
pub struct StepInfo {
    /// The kind of step, by which reports group times.
    pub name: String,
    /// Its line of program text.
    pub text: String,
    pub origins: Origins,
    pub flops: Dim,
    /// The bytes that it must read and write.
    pub bytes: Dim,
}

/// When a step ran, counted from the start of its run.
#[derive(Clone, Copy, Debug, Default)]
pub struct StepTime {
    pub start: Duration,
    pub duration: Duration,
}

//! A kernel's launch and arguments, at certain sizes and addresses.

use super::driver::{Arguments, Device, DeviceAddress, EditableGraph, Function, Launch, Stream};
use crate::Result;
use crate::ir::{Origins, Sizes};
use crate::plan::BufferId;
use crate::target::kernels::{Field, Kernel};

/// Of each buffer within an allocation.
pub const ALIGNMENT: usize = 256;

/// Where things lie in one run.
pub struct Addresses<'a> {
    pub buffer: &'a dyn Fn(BufferId) -> DeviceAddress,
    /// The status word, and the code to write there for a lookup.
    pub fault: &'a dyn Fn(&Origins) -> [u64; 2],
    pub stamps: DeviceAddress,
    pub backwards: bool,
}

/// Steps go through their results in alternate directions, so that each starts with what the one
/// before has left in the cache.
pub fn runs_backwards(step: usize) -> bool {
    step % 2 == 1
}

/// A kernel with everything that one launch needs.
pub struct Call {
    function: Function,
    launch: Launch,
    arguments: Arguments,
}

impl Call {
    /// Nothing if the grid is empty.
    pub fn new(
        kernel: &Kernel,
        function: &Function,
        device: &Device,
        sizes: &Sizes,
        at: &Addresses,
    ) -> Result<Option<Self>> {
        let launch = Launch {
            grid: kernel.blocks(sizes)?,
            block: [kernel.threads, 1, 1],
            shared_bytes: kernel.shared_bytes,
            cluster: kernel.cluster,
            overlap: !kernel.runs_at_load,
        };
        if launch.grid.contains(&0) {
            return Ok(None);
        }
        Ok(Some(Self {
            function: function.clone(),
            launch,
            arguments: arguments(kernel, device, sizes, at)?,
        }))
    }

    /// Takes the place of a launch of the same kernel.
    pub fn replace_in(&self, graph: &mut EditableGraph, position: usize) -> Result<()> {
        graph.edit(position, &self.function, self.launch.grid, &self.arguments)
    }

    /// Of two launches of one kernel.
    pub fn differs_from(&self, other: &Self) -> bool {
        (&self.launch, &self.arguments) != (&other.launch, &other.arguments)
    }

    /// # Safety
    /// The addresses that it was made with must hold their buffers until it has run.
    pub unsafe fn enqueue(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the arguments follow the fields that the source declares.
        unsafe { stream.launch(&self.function, &self.launch, &self.arguments) }
    }
}

fn arguments(kernel: &Kernel, device: &Device, sizes: &Sizes, at: &Addresses) -> Result<Arguments> {
    let mut arguments = Arguments::default();
    for field in &kernel.fields {
        match field {
            Field::TensorMap(buffer, layout) => {
                let layout = layout((at.buffer)(*buffer), sizes)?;
                arguments.push_tensor_map(&device.tensor_map(&layout)?)
            }
            Field::Pointer(buffer) | Field::Words(buffer, _) => {
                arguments.push((at.buffer)(*buffer))
            }
            Field::Fault(origins) => arguments.push((at.fault)(origins)),
            Field::Stamps => arguments.push(at.stamps),
            Field::Backwards => arguments.push(i32::from(at.backwards)),
            Field::I64(dim) => arguments.push(dim.evaluate(sizes)?),
            Field::I32(dim) => arguments.push(dim.evaluate(sizes)? as i32),
            Field::Divisor(dim) => arguments.push(divisor(dim.evaluate(sizes)? as u32)),
        };
    }
    Ok(arguments)
}

/// The multiplier and shift of `Divisor` in `kernels/types.hip`.
fn divisor(by: u32) -> [u32; 2] {
    let by = u64::from(by.clamp(1, 1 << 31));
    let shift = by.next_power_of_two().ilog2();
    [((((1 << shift) - by) << 32) / by + 1) as u32, shift]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn multiplying_and_shifting_divides() {
        let mut rng = fastrand::Rng::with_seed(1);
        let top = i32::MAX as u32;
        for _ in 0..20_000 {
            let by = (rng.u32(..=top) >> rng.u32(0..31)).max(1);
            let [multiplier, shift] = divisor(by);
            for n in [0, by - 1, by, top / by * by - 1, top / by * by, top, rng.u32(..=top)] {
                let high = ((u64::from(n) * u64::from(multiplier)) >> 32) as u32;
                assert_eq!((high + n) >> shift, n / by, "{n} / {by}");
            }
        }
    }
}

//! A kernel: its source, and its launch and arguments as functions of the sizes and addresses.

use std::sync::Arc;

use crate::ir::{Dim, Origins, Sizes};
use crate::plan::BufferId;
use crate::target::gpu::driver::{Arguments, Device, DeviceAddress, Launch, TensorMapLayout};
use crate::{Error, ErrorKind, Result};

/// Describes a tensor, given where its buffer starts.
pub type MapLayout = Arc<dyn Fn(DeviceAddress, &Sizes) -> Result<TensorMapLayout> + Send + Sync>;

/// A member of the one struct that a kernel takes.
#[derive(Clone)]
pub enum Field {
    TensorMap(BufferId, MapLayout),
    Pointer(BufferId),
    /// A buffer as WGSL binds it: in words of this many bytes.
    Words(BufferId, usize),
    /// Where and as what to report a bad index. Without origins, the step's own are named.
    Fault(Origins),
    /// Where to note when the kernel starts and ends; null unless the run is being timed.
    Stamps,
    /// Whether to walk the data from its end. Steps alternate, so that each starts where the one
    /// before has left its results in the L2 cache.
    Backwards,
    I64(Dim),
    /// The low 32 bits: index arithmetic wraps, and only its results are known to fit.
    I32(Dim),
    Divisor(Dim),
}

#[derive(Clone)]
pub struct Kernel {
    pub entry: &'static str,
    /// Complete in itself. Equal layers give equal text.
    pub source: Arc<str>,
    pub fields: Vec<Field>,
    pub grid: [Dim; 3],
    pub threads: u32,
    pub shared_bytes: u32,
    pub cluster: Option<[u32; 3]>,
    pub reads: Vec<BufferId>,
    pub writes: Vec<BufferId>,
    /// Whether it prepares constants, once, when the program is loaded.
    pub runs_at_load: bool,
    /// Whether it summarises a mask. Layers share it, so the tuner leaves it out, and takes the mask
    /// for zeros, whose summary is zeros.
    pub is_summary: bool,
}

/// Where things lie in one run.
pub struct Addresses<'a> {
    pub buffer: &'a dyn Fn(BufferId) -> DeviceAddress,
    /// The status word, and the code to write there for a lookup.
    pub fault: &'a dyn Fn(&Origins) -> [u64; 2],
    pub stamps: DeviceAddress,
    pub backwards: bool,
}

impl Kernel {
    pub fn launch(&self, sizes: &Sizes) -> Result<Launch> {
        let mut grid = [0; 3];
        for (blocks, dim) in grid.iter_mut().zip(&self.grid) {
            let count = dim.evaluate_extent(sizes)?;
            *blocks = i32::try_from(count).map_err(|_| {
                Error::new(ErrorKind::OutOfMemory, format!("{count} blocks are too many to launch"))
            })? as u32;
        }
        Ok(Launch {
            grid,
            block: [self.threads, 1, 1],
            shared_bytes: self.shared_bytes,
            cluster: self.cluster,
            overlap: !self.runs_at_load,
        })
    }

    pub fn arguments(&self, device: &Device, sizes: &Sizes, at: &Addresses) -> Result<Arguments> {
        let mut arguments = Arguments::default();
        for field in &self.fields {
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

    /// Equal for kernels that make the same results from the same buffers. Nothing if that cannot
    /// be told, or if the kernel reads what it writes.
    pub fn identity(&self) -> Option<(Arc<str>, Vec<Dim>)> {
        let mut sizes = self.grid.to_vec();
        for field in &self.fields {
            match field {
                Field::TensorMap(..) => return None,
                Field::I64(dim) | Field::I32(dim) | Field::Divisor(dim) => sizes.push(dim.clone()),
                _ => {}
            }
        }
        let updates = self.writes.iter().any(|buffer| self.reads.contains(buffer));
        (!updates).then(|| (self.source.clone(), sizes))
    }

    /// Whether nothing about its launch depends on a symbol.
    pub fn is_static(&self) -> bool {
        let is_size =
            |field: &Field| matches!(field, Field::I64(_) | Field::I32(_) | Field::Divisor(_));
        self.grid.iter().all(|blocks| blocks.constant().is_some())
            && !self.fields.iter().any(is_size)
    }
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

//! A kernel: its source, and its launch and arguments as functions of the sizes and addresses.

use std::sync::Arc;

use super::tensor_map::TensorMapLayout;
use crate::ir::{Dim, Origins, Sizes};
use crate::plan::BufferId;
use crate::{Error, ErrorKind, Result};

/// Describes a tensor, given where its buffer starts.
pub type MapLayout = Arc<dyn Fn(u64, &Sizes) -> Result<TensorMapLayout> + Send + Sync>;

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

impl Kernel {
    pub fn blocks(&self, sizes: &Sizes) -> Result<[u32; 3]> {
        let mut grid = [0; 3];
        for (blocks, dim) in grid.iter_mut().zip(&self.grid) {
            let count = dim.evaluate_extent(sizes)?;
            *blocks = i32::try_from(count).map_err(|_| {
                Error::new(ErrorKind::OutOfMemory, format!("{count} blocks are too many to launch"))
            })? as u32;
        }
        Ok(grid)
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

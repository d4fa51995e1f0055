//! A kernel that checks the matrix instructions against plain sums: `kernels/core_trial.hip`.

use super::{COMMON, Core};
use crate::DType;
use crate::ir::{Dim, Sizes};
use crate::plan::{Region, Work};
use crate::target::gpu::codegen::{Entry, Kernel, Operand, Problem, Source, stored_type};
use crate::target::gpu::driver::DeviceFacts;

const SKELETON: &str = include_str!("../../../../../kernels/core_trial.hip");

/// The kernel, unless the device has no cores. Each thread writes to buffer 0 whether it agrees.
pub fn kernel(device: &DeviceFacts) -> Option<Kernel> {
    let core = Core::of(device, DType::F16)?;
    let types = [DType::F16, DType::BF16, DType::F32, DType::F64, DType::I8, DType::F8].into_iter();
    let types: Vec<_> =
        types.filter(|&it| Core::of(device, it).is_some()).map(stored_type).collect();
    let verdicts = Operand::new(DType::Bool, core.wave.into(), false);
    let work = Work::Region(Region::default());
    let problem =
        Problem { work, buffers: vec![verdicts], device, sizes: Sizes::new(), is_wide: false };
    let mut source = Source::new(&problem, &[COMMON, core.file, SKELETON]);
    let call = format!("core_trial<{}>({})", types.join(", "), source.write(0));
    Some(source.finish(Entry::new("core_trial_kernel", call, Dim::ONE, core.wave)))
}

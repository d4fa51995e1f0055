//! The `cpu` target: SIMD kernels chosen at run time, on a pool of threads.
//!
//! Compiling plans the module and packs its weights. The first run at a set of sizes binds each
//! step to a kernel for those sizes, and later runs only execute the kernels.

#[cfg(target_arch = "x86_64")]
mod amx;
mod attention;
mod bands;
mod binder;
mod crossed;
mod doubles;
mod finish;
mod gemm;
mod memory;
mod narrow;
mod nest;
mod planar;
mod pool;
mod primitive;
mod region;
mod runner;
mod simd;
mod step;
#[cfg(test)]
mod tests;
mod tile;
mod weights;
mod winograd;

use std::sync::Arc;

use pool::Pool;
use runner::CpuRunner;
use simd::Isa;
use weights::Weights;

use super::{Backend, CompileOptions, Compiled, Runner, StepInfo};
use crate::ir::Module;
use crate::plan::{self, Abilities, Plan};
use crate::{DType, Error, Result};

const MOST_THREADS: usize = 1024;

#[derive(Clone)]
struct Cpu {
    isa: Isa,
    pool: Arc<Pool>,
    /// Whether the methods for large layers take small ones too, as tests need.
    is_eager: bool,
    precision: super::Precision,
    quantization: super::Quantization,
}

pub(super) fn open(options: &CompileOptions) -> Result<Arc<dyn Backend>> {
    let cores =
        || std::thread::available_parallelism().map_or(1, |cores| cores.get().min(MOST_THREADS));
    let threads = options.threads.unwrap_or_else(cores);
    if !(1..=MOST_THREADS).contains(&threads) {
        return Err(Error::invalid_input(format!("cannot run on {threads} threads"))
            .help(format!("ask for 1 to {MOST_THREADS}")));
    }
    Ok(Arc::new(Cpu {
        isa: Isa::choose()?,
        pool: Arc::new(Pool::new(threads)),
        is_eager: false,
        precision: options.precision,
        quantization: options.quantization.clone(),
    }))
}

impl Backend for Cpu {
    fn description(&self) -> String {
        let threads = self.pool.threads();
        format!(
            "{} kernels on {threads} thread{}",
            self.isa.name(),
            if threads == 1 { "" } else { "s" }
        )
    }

    fn precision(&self) -> super::Precision {
        self.precision
    }

    fn quantization(&self) -> super::Quantization {
        self.quantization.clone()
    }

    fn compile(&self, module: Module) -> Result<Arc<dyn Compiled>> {
        let abilities = Abilities { pads_with_any_byte: true, busy_rows: 0, ..Abilities::NONE };
        let mut plan = plan::plan_with(&module, abilities)?;
        // Packing frees each weight that only the plan holds.
        drop(module);
        let weights = weights::pack(&mut plan, self)?;
        Ok(Arc::new(Program { plan, weights, cpu: self.clone() }))
    }

    fn widens_windows(&self) -> bool {
        true
    }

    fn has_packed_dot(&self, dtype: DType, [_, blocks, bytes]: [usize; 3]) -> bool {
        dtype.arithmetic() == DType::F32 && blocks > 0 && primitive::takes_blocks_of(bytes)
    }

    fn resamples_by_axis(&self) -> bool {
        true
    }

    fn spreads_taps(&self) -> bool {
        true
    }

    fn reduces_in_stages(&self) -> bool {
        true
    }

    fn has_attention_kernel(&self, dtype: DType, _: usize, _: usize) -> bool {
        dtype.arithmetic() == DType::F32
    }
}

struct Program {
    plan: Plan,
    /// For each step, its packed weights.
    weights: Vec<Option<Weights>>,
    cpu: Cpu,
}

impl Compiled for Program {
    fn steps(&self) -> Vec<StepInfo> {
        let info = |step: &plan::Step| StepInfo {
            name: step.name(),
            text: step.to_string(),
            origins: step.origins.clone(),
            flops: step.flops(),
            bytes: step.bytes(&self.plan),
        };
        self.plan.steps.iter().map(info).collect()
    }

    fn runner(self: Arc<Self>) -> Result<Box<dyn Runner>> {
        Ok(Box::new(CpuRunner::new(self)?))
    }
}

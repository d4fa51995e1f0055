//! The roofline's two limits, measured on the target rather than taken from a data sheet.

use std::time::{Duration, Instant};

use serde::Serialize;

use crate::exec::{Executable, create_param_map};
use crate::ir::{Builder, Module, Op, Type};
use crate::target::{CompileOptions, Target};
use crate::{DType, Result, inputs};

/// A larger size is tried only if its run would take less than this.
const LONGEST_RUN: Duration = Duration::from_millis(100);
const RUNS: u32 = 5;

#[derive(Serialize)]
pub struct Roof {
    /// That of the product, before any narrowing or quantising.
    element_type: &'static str,
    flops_per_second: f64,
    bytes_per_second: f64,
}

impl Roof {
    /// The best rates of square matrix products, and of adding two long vectors.
    pub fn measure(dtype: DType, target: Target, options: &CompileOptions) -> Result<Self> {
        let options = CompileOptions {
            offload_copy: false,
            dump_kernels: None,
            exhaustive_tune: false,
            ..options.clone()
        };
        let product = |side: usize| {
            let b = Builder::new();
            let rows = b.parameter("rows", Type::new(dtype, [side, side]))?;
            let result = b.matmul(rows, b.literal(inputs::random(dtype, &[side, side], 0)?))?;
            Ok(b.finish(vec![result]))
        };
        let sum = |length: usize| {
            let (b, ty) = (Builder::new(), Type::new(DType::F32, [length]));
            let result = b.add(b.parameter("x", ty.clone())?, b.parameter("y", ty)?)?;
            Ok(b.finish(vec![result]))
        };
        let products =
            rates(&[64, 256, 1024, 4096], &product, |side| 2.0 * side.powi(3), target, &options)?;
        let sums =
            rates(&[1 << 16, 1 << 21, 1 << 25], &sum, |length| 12.0 * length, target, &options)?;
        Ok(Self {
            element_type: dtype.name(),
            flops_per_second: products.into_iter().fold(0.0, f64::max),
            // The shorter vectors stay in caches.
            bytes_per_second: sums.last().copied().unwrap_or_default(),
        })
    }

    /// The type of a model's first product.
    pub fn type_for(module: &Module) -> DType {
        let mut products = module
            .instructions()
            .filter(|(_, it)| matches!(it.op, Op::Dot | Op::Convolution { .. }));
        let dtype = products.next().map(|(_, it)| module.ty(it.inputs[0]).dtype);
        dtype.filter(|dtype| dtype.is_float()).unwrap_or(DType::F32)
    }
}

/// The work done in a second, at each size that is quick enough.
fn rates(
    sizes: &[usize],
    build: &dyn Fn(usize) -> Result<Module>,
    work_at: fn(f64) -> f64,
    target: Target,
    options: &CompileOptions,
) -> Result<Vec<f64>> {
    let mut rates: Vec<f64> = Vec::new();
    for &size in sizes {
        let work = work_at(size as f64);
        if rates.last().is_some_and(|rate| work / rate > LONGEST_RUN.as_secs_f64()) {
            break;
        }
        let executable = Executable::compile_owned(build(size)?.into(), target, options)?;
        let (mut context, arguments) = (executable.context()?, create_param_map(&executable)?);
        let mut series = || {
            let began = Instant::now();
            (0..RUNS).try_for_each(|_| context.enqueue(&arguments).map(drop))?;
            context.wait().map(|()| began.elapsed() / RUNS)
        };
        // The first series allocates, and records any graph.
        let best = series()?.min(series()?).min(series()?);
        rates.push(work / best.as_secs_f64());
    }
    Ok(rates)
}

//! Checks an adapter's cooperative matrices before they are used, as few drivers have run them for us.

use super::bench::Bench;
use super::device::Device;
use super::facts::Facts;
use super::pipelines::Pipelines;
use crate::ir::{Builder, Type};
use crate::target::kernels::choice::trials::agree;
use crate::target::kernels::{Machine, Problem};
use crate::{DType, Error, ErrorKind, Result, plan};

/// The device's facts, without cooperative matrices unless they work.
pub fn trusted_facts(device: &'static Device) -> Facts {
    let mut facts = device.facts.clone();
    if facts.matrices.is_some()
        && let Err(fault) = compare_with_plain_sums(device)
    {
        tracing::warn!("using slower kernels, without cooperative matrices: {fault}");
        facts.matrices = None;
    }
    facts
}

fn compare_with_plain_sums(device: &'static Device) -> Result<()> {
    let b = Builder::new();
    let left = b.parameter("left", Type::new(DType::F16, [24, 64]))?;
    let product = b.matmul(left, b.parameter("right", Type::new(DType::F16, [64, 32]))?)?;
    let plan = plan::plan(&b.finish(vec![product]))?;
    let (problem, _) = Problem::new(&plan, &plan.steps[0], device.facts);
    let (candidates, pipelines) = (Facts::candidates(&problem)?, Pipelines::new(device));
    let mut bench = Bench::new(&pipelines)?;
    let mut results = |family: &str| {
        let candidate = candidates.iter().find(|candidate| candidate.name.starts_with(family));
        let candidate = candidate.ok_or_else(|| Error::unsupported("no tile fits the adapter"))?;
        Ok::<_, Error>(bench.run(&candidate.solve(&problem)?, f64::INFINITY)?.1)
    };
    match agree(&problem.work, &results("thin")?, &results("cooperative")?) {
        true => Ok(()),
        false => Err(Error::new(ErrorKind::Device, "their products are wrong")),
    }
}

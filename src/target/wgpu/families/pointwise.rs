//! Regions without a reduction: `kernels/wgsl/pointwise.wgsl`.

use super::{Candidate, Solution};
use crate::Result;
use crate::plan::Region;
use crate::target::kernels::cost;
use crate::target::kernels::{Lanes, Loops};
use crate::target::wgpu::wgsl::{Printer, Source};

const SKELETON: &str = include_str!("../../../../kernels/wgsl/pointwise.wgsl");
const THREADS: usize = 128;

pub fn candidate(region: &Region) -> Candidate<'_> {
    Candidate::new("pointwise", 0.0, |solution| build(solution, region))
}

fn build(solution: &mut Solution, region: &Region) -> Result<()> {
    let problem = &solution.problem;
    let rows = cost::by_falling_stride(problem, 0..region.loops.len(), &region.stores[0].access.at);
    let lanes = Lanes::along(region, &rows, cost::lane_limit(problem, region, rows.last()).min(8));
    let points = cost::extent(region, &rows);

    let mut source = Source::new(problem, &[SKELETON]);
    source.define_constants(&[("LANES", lanes.count)]);
    source.define_sizes(&[("rows", &points)]);
    let mut printer = Printer::new(&mut source, region, Loops { rows, ..Loops::default() }, lanes);
    printer.block("fn finish(row: PointRow)", |printer| printer.store(&region.stores));
    printer.finish("Point");
    let kernel =
        source.finish("pointwise", "run", points.ceil_div(THREADS * lanes.count), THREADS)?;
    solution.kernels.push(kernel);
    Ok(())
}

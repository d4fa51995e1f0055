//! Non-maximum suppression: `kernels/primitives/suppress.hip`.

use super::sort::{self, Order};
use super::{LINES, print};
use crate::DType;
use crate::plan::Strided;
use crate::target::gpu::codegen::{Entry, Solution, Source};
use crate::target::kernels::lines::Axis;

const SKELETON: &str = include_str!("../../../../../kernels/primitives/suppress.hip");
const CHUNK: usize = 128;

pub fn build(solution: &mut Solution, inputs: &[Strided], picks: &Strided) {
    let (boxes, ranks, threshold) = (&inputs[0], &inputs[1], &inputs[2]);
    let (axis, count) = (Axis::new(&ranks.shape, 2..3), &picks.shape[2]);
    let order = Order {
        lines: axis.lines(),
        length: axis.length.clone(),
        count: axis.length.clone(),
        has_wide_keys: false,
        key: &|source| sort::element_key(source, ranks.buffer, &axis, false),
    };
    let sorted = order.records(solution);
    let picked = solution.scratch(DType::F32, axis.lines() * count * 4);

    let mut source = Source::new(&solution.problem, &[LINES, sort::SKELETON, SKELETON]);
    let [outer, inner, length] = [0, 1, 2].map(|at| ranks.shape[at].clone());
    let call = format!(
        "suppress<{CHUNK}>({}, {}, {}, {}, {}, {}, {})",
        print(&Axis { outer, length, inner }, &mut source),
        source.size(count),
        source.read(boxes.buffer),
        source.read(sorted),
        source.read(threshold.buffer),
        source.write(picked),
        source.write(picks.buffer),
    );
    let entry = Entry::new("suppress_kernel", call, axis.lines(), CHUNK * CHUNK / 32);
    solution.kernels.push(source.finish(entry));
}

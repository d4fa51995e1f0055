//! Kernel families. Each lists its legal candidates for a problem, with estimated times.

mod attention;
mod contraction;
mod crowded;
mod operands;
mod pointwise;
mod primitive;
mod reduce;
mod split;

pub use attention::has_kernel as has_attention_kernel;

use super::facts::Facts;
use crate::plan::Work;
use crate::target::kernels::reduction::has_reduced_loops;
use crate::target::kernels::{self, Machine};
use crate::{Error, Result};

type Problem<'a> = kernels::Problem<'a, Facts>;
type Solution<'a> = kernels::Solution<'a, Facts>;
type Candidate<'a> = kernels::Candidate<'a, Facts>;

impl Machine for Facts {
    fn name(&self) -> &str {
        &self.name
    }

    fn architecture(&self) -> String {
        self.api.to_string()
    }

    fn multiprocessors(&self) -> usize {
        self.multiprocessors
    }

    fn catalogue() -> Vec<String> {
        contraction::catalogue()
    }

    fn candidates<'a>(problem: &'a Problem) -> Result<Vec<Candidate<'a>>> {
        let mut all = match &problem.work {
            Work::Region(region) if crowded::is_crowded(problem, region) => {
                vec![Candidate::new("in parts", 0.0, |solution| crowded::build(solution, region))]
            }
            Work::Region(region) if region.contraction.is_some() => {
                contraction::candidates(problem, region)?
            }
            Work::Region(region) if has_reduced_loops(region) => {
                reduce::candidates(problem, region)?
            }
            Work::Region(region) => vec![pointwise::candidate(region)],
            Work::Together(_) => Vec::new(),
            Work::Attention(attention) => attention::candidates(problem, attention),
            Work::Primitive(primitive) => Vec::from_iter(primitive::candidate(primitive)),
        };
        all.sort_by(|a, b| a.microseconds.total_cmp(&b.microseconds));
        if all.is_empty() {
            return Err(Error::internal("no WGSL kernel takes this step"));
        }
        Ok(all)
    }
}

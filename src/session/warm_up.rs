//! Does before the first run all that could make a later one slow.

use std::collections::BTreeSet;

use super::{RunOptions, Session};
use crate::Result;
use crate::exec::{ParameterMap, fill_param_map_at};
use crate::ir::{SizeRange, Sizes};

/// The first run allocates, and a GPU records its graph when it meets the same sizes again.
const RUNS: usize = 2;

impl Session {
    /// Runs the program at the greatest, the least and each optimal size of its ranges, once for
    /// each of `samples`. A sample holds the arguments that cannot be generated, and may be empty.
    ///
    /// Afterwards no run compiles: one that would have to fails at once instead.
    pub fn warm_up(&self, samples: &[ParameterMap]) -> Result<()> {
        let (executable, generated) = (self.executable(), [ParameterMap::new()]);
        let samples = if samples.is_empty() { &generated } else { samples };
        let ranges = executable.ranges();
        let each = |pick: &dyn Fn(&SizeRange) -> usize| -> Sizes {
            ranges.iter().map(|(symbol, range)| (symbol.clone(), pick(range) as i64)).collect()
        };
        let optimals = ranges.values().map(|range| range.optimals.len()).max().unwrap_or(0);
        let optimal = |at| each(&|it| *it.optimals.get(at).unwrap_or(&it.default_size()));
        let mut corners = vec![each(&|range| range.max), each(&|range| range.min)];
        corners.extend((0..optimals).map(optimal));
        let mut seen = BTreeSet::new();
        corners.retain(|sizes| seen.insert(sizes.clone()));

        let run_all = || {
            for (done, sizes) in corners.iter().enumerate() {
                tracing::info!("warming up: {} of {} sizes", done + 1, corners.len());
                for mut arguments in samples.iter().cloned() {
                    fill_param_map_at(&mut arguments, executable, sizes)?;
                    (0..RUNS)
                        .try_for_each(|_| self.run(&arguments, &RunOptions::default()).map(drop))?;
                }
            }
            Ok(())
        };
        executable.allow_compiles(true);
        run_all()?;
        if executable.allow_compiles(false) {
            // Variants are kept in a bounded cache, from which the first may have been dropped.
            run_all().inspect_err(|_| _ = executable.allow_compiles(true))?;
        }
        Ok(())
    }
}

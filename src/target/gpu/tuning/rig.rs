//! The GPU's way to give what tuning needs of a device.

use std::time::{Duration, Instant};

use super::bench::Bench;
use super::{Choice, Contest, chain};
use crate::target::gpu::code::no_device;
use crate::target::gpu::codegen::{Kernel, Problem, Solution};
use crate::target::gpu::driver::{Device, DeviceFacts};
use crate::target::gpu::opened::Gpu;
use crate::target::kernels::choice::{Rig, Tuning, choose_by};
use crate::target::kernels::posing::Run;
use crate::{Result, Tensor};

const PROBES: usize = 9;
/// An idle GPU does a trifle in some microseconds. Another process's turn on it lasts milliseconds.
const LONGEST_IDLE_ANSWER: Duration = Duration::from_micros(500);

/// One choice for each problem, with its kernels compiled.
pub fn choose<'a>(gpu: &Gpu, problems: &[Problem<'a>], runs: &[Run]) -> Result<Vec<Choice<'a>>> {
    let tuning =
        if gpu.device.is_none() && gpu.tuning.is_timed() { Tuning::Off } else { gpu.tuning };
    let mut rig = GpuRig { gpu, runs, bench: None, began_shared: false };
    choose_by(tuning, &gpu.options, &gpu.facts, problems, &mut rig)
}

struct GpuRig<'a> {
    gpu: &'a Gpu,
    runs: &'a [Run<'a>],
    /// Made by the first timing, since a warm start has none.
    bench: Option<Bench<'a>>,
    began_shared: bool,
}

impl<'a> GpuRig<'a> {
    fn device(&self) -> Result<&'a Device> {
        self.gpu.device.as_ref().ok_or_else(no_device)
    }

    fn bench(&mut self) -> Result<&mut Bench<'a>> {
        let bench = match self.bench.take() {
            Some(bench) => bench,
            None => {
                self.began_shared = is_shared(self.device()?)?;
                Bench::new(self.device()?, &self.gpu.code)?
            }
        };
        Ok(self.bench.insert(bench))
    }
}

impl Rig<DeviceFacts> for GpuRig<'_> {
    fn compiler(&self) -> String {
        self.gpu.code.compiler_identity().into()
    }

    fn compile(&mut self, kernels: Vec<&Kernel>) -> Result<()> {
        self.gpu.code.compile(kernels.into_iter())
    }

    fn measure(
        &mut self,
        solution: &Solution,
        estimate: f64,
    ) -> Result<Option<(f64, Vec<Tensor>)>> {
        self.bench()?.measure(solution, estimate)
    }

    fn refine(&mut self, contests: &mut [Contest]) -> Result<()> {
        self.runs.iter().try_for_each(|run| chain::refine(self.bench()?, run, contests))
    }

    fn doubts_matrix_units(&self) -> bool {
        !self.gpu.facts.architecture.has_been_run()
    }

    fn can_run(&self) -> bool {
        self.gpu.device.is_some()
    }

    fn keep(&self, kernels: &[Kernel]) -> Result<()> {
        kernels.iter().try_for_each(|kernel| self.gpu.code.save(kernel))
    }

    fn code_digest(&self, kernels: &[Kernel]) -> Result<u64> {
        self.gpu.code.digest(kernels)
    }

    fn was_shared(&mut self) -> Result<bool> {
        Ok(self.began_shared || is_shared(self.device()?)?)
    }
}

/// Whether trifles typically have to wait for their turn.
fn is_shared(device: &Device) -> Result<bool> {
    let (stream, word) = (device.stream()?, device.allocate(4)?);
    let mut late = 0;
    for _ in 0..PROBES {
        let start = Instant::now();
        stream.fill(word.address(), 0, 4)?;
        stream.synchronize()?;
        late += usize::from(start.elapsed() > LONGEST_IDLE_ANSWER);
    }
    Ok(2 * late > PROBES)
}

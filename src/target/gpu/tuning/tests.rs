//! Choosing on a device whose matrix units are fast, and may be wrong.

use std::sync::Arc;
use std::time::Instant;

use crate::gemm::{ArithmeticUnit, DataType};
use crate::ir::Sizes;
use crate::target::gpu::codegen::{Kernel, Problem, Solution};
use crate::target::gpu::driver::DeviceFacts;
use crate::target::kernels::choice::{Rig, Tuning, choose_by};
use crate::target::tuning::{Chooser, uses_matrix_units};
use crate::target::{CompileOptions, Target};
use crate::{Result, Tensor, gemm, passes, plan};

struct Device {
    /// Whether a kernel on the matrix units is wrong, by its number in the order of first timings.
    is_wrong: fn(usize) -> bool,
    seen: Vec<Arc<str>>,
}

impl Rig<DeviceFacts> for Device {
    fn compiler(&self) -> String {
        "none".into()
    }

    fn compile(&mut self, _: Vec<&Kernel>) -> Result<()> {
        Ok(())
    }

    fn measure(&mut self, solution: &Solution, _: f64) -> Result<Option<(f64, Vec<Tensor>)>> {
        let kernel = &solution.kernels[0];
        let (mut time, mut result) = (100.0, 1.0_f32);
        if kernel.entry == "core_contraction_kernel" {
            self.seen.extend((!self.seen.contains(&kernel.source)).then(|| kernel.source.clone()));
            let number = self.seen.iter().take_while(|&it| *it != kernel.source).count();
            (time, result) = if (self.is_wrong)(number) { (1.0, 2.0) } else { (10.0, 1.0) };
        }
        Ok(Some((time, vec![Tensor::from_slice(&[1], &[result])?])))
    }

    /// Keeps made-up times out of the database.
    fn was_shared(&mut self) -> Result<bool> {
        Ok(true)
    }
}

/// The winner's name and time.
fn winner(tuning: Tuning, is_wrong: fn(usize) -> bool) -> Result<(String, f64)> {
    let program = gemm::Problem::gemm([true, false], [512, 512, 1, 512], DataType::Half).program();
    let mut options = CompileOptions::default();
    options.tuning.requirements.arithmetic_unit = ArithmeticUnit::Matrix;
    let backend = Target::Cpu.open(&options).unwrap();
    let module = passes::optimize(&program.unwrap().main, &*backend, &mut |_, _| {}).unwrap();
    let (plan, facts) =
        (plan::plan(&module).unwrap(), DeviceFacts::typical("gfx942".parse().unwrap()));
    let problems = [Problem::new(&plan, &plan.steps[0], &facts).0.at(&Sizes::new())];
    let mut device = Device { is_wrong, seen: Vec::new() };
    let choice = choose_by(tuning, &options, &facts, &problems, &mut device)?.remove(0);
    assert!(matches!(choice.chooser, Chooser::Timing | Chooser::Autotuner), "{}", choice.chooser);
    Ok((choice.name, choice.microseconds))
}

#[test]
fn a_search_fails_where_every_solution_is_wrong() {
    let error = winner(Tuning::Exhaustive(Instant::now()), |_| true).unwrap_err();
    assert!(error.message().contains("wrong result"), "{error}");
}

#[test]
fn the_fastest_kernels_cannot_win_with_wrong_results() {
    for tuning in [Tuning::Quick, Tuning::Exhaustive(Instant::now())] {
        for is_wrong in [|number| number == 0, |number| number != 1] as [fn(usize) -> bool; 2] {
            let (name, time) = winner(tuning, is_wrong).unwrap();
            assert!(uses_matrix_units(&name) && time == 10.0, "{tuning:?}: {name} in {time}");
        }
    }
}

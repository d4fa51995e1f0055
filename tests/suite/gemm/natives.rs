//! What a GPU does for a problem without further kernels: xf32, fp8, and D in C's place.

use std::collections::BTreeSet;

use hipwright::autotune::{Solver, solution_index};
use hipwright::gemm::{Fill, Problem};
use hipwright::target::tuning::{Pin, engine_of};
use hipwright::target::{CompileOptions, Target};
use hipwright::{DType, Tensor};

use super::problem;
use crate::emulator::on_each;

const TRANSPOSED_A: &str = "--problem-identifier Contraction_l_Alik_Bljk_Cijk_Dijk";

/// The best solution of each engine.
fn solvers(problem: &Problem) -> Vec<Solver> {
    let solver = |name: Option<&String>| {
        let mut options = CompileOptions::default();
        options.tuning.pin = name.map(|it| Pin { index: solution_index(it), origin: it.clone() });
        Solver::new(problem, Target::Gpu, &options).unwrap()
    };
    let (names, mut engines) = (solver(None).record().solutions.clone(), BTreeSet::new());
    names.iter().filter(|it| engines.insert(engine_of(it))).map(Some).map(solver).collect()
}

#[test]
fn xf32_and_fp8_are_one_kernel_on_every_engine() {
    on_each(&["sm_90a", "gfx942"], || {
        for types in ["--type XFloat32", "--type Float8 --c-type Float --d-type Float"] {
            let problem = problem(&format!("-p 40,24,1,272 {TRANSPOSED_A} {types}"));
            let mut operands = problem.operands([Fill::Random; 3]).unwrap();
            let solvers = solvers(&problem);
            assert!(solvers.len() >= 3);
            for mut solver in solvers {
                let result = solver.run(&mut operands).unwrap();
                let validation = problem.validate(&operands, &result, usize::MAX).unwrap();
                let name = solver.record().chosen.clone();
                let cut = Tensor::from_fn(result.shape(), |at| {
                    result.get(at).to_f64() as f32 * (1.0 - 1.0 / 1024.0)
                });
                assert_eq!(
                    solver
                        .validate(&problem, &operands, &cut.unwrap(), usize::MAX)
                        .unwrap()
                        .passed(),
                    types.contains("Float8") && ["wgmma", "mma"].contains(&engine_of(&name)),
                    "only NVIDIA's fp8 instructions may lose so much: {types}, {name}"
                );
                assert!(
                    validation.relative_error < 1e-4 && validation.passed(),
                    "{types}, {name}: {validation}"
                );
                assert_eq!(solver.record().footprint.workspace_bytes, 0, "{name}");
                assert_eq!(solver.context().executable().steps().len(), 1, "{name}");
            }
        }
    });
}

#[test]
fn gfx942_takes_every_fnuz_code_as_it_is() {
    on_each(&["gfx942"], || {
        let types = "--type Float8_fnuz --c-type Float --d-type Float";
        // The second reads A through a copy.
        for layout in [TRANSPOSED_A, "--strided-batched false"] {
            let problem = problem(&format!("-p 16,24,1,16 {layout} {types}"));
            let mut operands = problem.operands([Fill::Random; 3]).unwrap();
            operands.insert("a", Tensor::from_fn(&[256], |code| code as u8).unwrap());
            for mut solver in solvers(&problem) {
                let result = solver.run(&mut operands).unwrap();
                let validation = problem.validate(&operands, &result, usize::MAX).unwrap();
                assert!(validation.passed(), "{}: {validation}", solver.record().chosen);
                assert_eq!(solver.context().executable().parameters()[0].1.dtype, DType::F8);
            }
        }
    });
}

#[test]
fn d_takes_the_memory_of_c() {
    on_each(&["gfx942"], || {
        for words in
            ["-p 37,21,2,24 --c-strides 1,40 --d-strides 1,40", "-p 3,2,1,4 --type ComplexFloat"]
        {
            let problem = problem(&format!("{words} --c-equal-d"));
            let operands = problem.operands([Fill::Random; 3]).unwrap();
            for mut solver in solvers(&problem) {
                let mut arguments = solver.upload(&operands).unwrap();
                let c = arguments["c"].as_device().unwrap().clone();
                let d = solver.enqueue(&mut arguments).unwrap();
                solver.context().wait().unwrap();
                assert_eq!(d.as_device().unwrap().address(), c.address());
                let validation = problem.validate(&operands, &d.to_host().unwrap(), usize::MAX);
                assert!(validation.unwrap().passed(), "{words}: {}", solver.record().chosen);
            }
        }
    });
}

//! The `wgpu` target, on this machine's first adapter. In CI that is Mesa's lavapipe.
//!
//! Most checks are those of the `gpu` target, run here with WGSL kernels in the place of its own.

use hipwright::DType::*;
use hipwright::check::{TestCase, find_cases};
use hipwright::ir::{Dim, Op, Program, ReduceKind, Type};
use hipwright::target::{CompileOptions, Target};
use hipwright::{ErrorKind, Tensor};

use crate::command::{Invocation, assert_holds, hipwright};
use crate::gpu_case::{Case, TARGET, compile, run, sliding};
use crate::support::{model_folder, or_skip, repository};
use crate::{attention, conformance, differential, gpu_kernels, gpu_primitives};

/// Runs a test if there is an adapter, with `wgpu` as the target of its cases.
fn on_wgpu(test: impl FnOnce()) {
    if or_skip(Target::Wgpu.open(&CompileOptions::default())).is_some() {
        TARGET.set(Target::Wgpu);
        test();
        TARGET.set(Target::Gpu);
    }
}

fn adapter() -> String {
    Target::Wgpu.open(&CompileOptions::default()).unwrap().description()
}

macro_rules! shared_tests {
    ($module:ident: $($name:ident),*) => {$(
        #[test]
        fn $name() {
            on_wgpu($module::$name);
        }
    )*};
}

shared_tests!(gpu_primitives: scans, sorts, scatters, suppression);

shared_tests!(gpu_kernels:
    scalar_operations_on_special_values,
    fast_functions_are_within_one_step_for_every_f16,
    approximations_do_not_reach_a_floor,
    views_pads_and_lookups_at_symbolic_sizes,
    rows_of_several_passes,
    a_constant_row_normalises_to_zeros,
    reductions_over_the_same_rows_share_a_pass,
    columns_and_long_rows_are_split,
    depthwise_convolutions_and_pooling,
    added_taps_and_joined_groups_let_no_infinity_through,
    contractions_on_multiply_adds,
    a_bad_index_names_its_node_and_spoils_no_later_run
);

shared_tests!(attention:
    heads_of_many_widths_and_types,
    one_compile_serves_all_lengths,
    rows_masked_throughout_or_not_a_number,
    huge_scores_and_negative_scales
);

#[test]
fn the_repository_s_cases() {
    on_wgpu(|| {
        for folder in find_cases(&repository("tests/cases")) {
            let result = TestCase::open(&folder).unwrap().run(Target::Wgpu, &Default::default());
            result.unwrap_or_else(|error| panic!("{}: {error}", folder.display()));
        }
    });
}

#[test]
fn node_cases() {
    on_wgpu(|| conformance::check_node_cases(Target::Wgpu));
}

#[test]
fn random_graphs() {
    on_wgpu(|| differential::agree(Target::Wgpu, 40));
}

#[test]
fn minilm_at_three_sizes() {
    let Some(folder) = or_skip(model_folder("minilm")) else { return };
    on_wgpu(|| TestCase::open(&folder).unwrap().run(Target::Wgpu, &Default::default()).unwrap());
}

#[test]
fn every_tiling_of_a_ragged_convolution() {
    on_wgpu(|| {
        let case = Case { ranks: usize::MAX, ..Case::new() };
        let inputs = [case.image(F16, [2, 24, 9, 8]), case.weight(F16, &[136, 24, 3, 3])];
        let op = Op::Convolution { sliding: sliding(1, 1, 1), groups: 1 };
        let sums = case.b.instruction(op, &inputs).unwrap();
        let outputs = vec![case.b.add(sums, case.weight(F16, &[136, 1, 1]))];
        case.check(&[], outputs);
    });
}

#[test]
fn terms_that_cancel_keep_their_nan() {
    on_wgpu(|| {
        let case = Case { specials_every: Some(8), ..Case::new() };
        let (b, x) = (&case.b, case.input(F32, [8]));
        let outputs = vec![b.sub(x, x), b.div(x, x), b.mul(x, 0.0)];
        case.check(&[], outputs);
    });
}

#[test]
fn a_sum_in_slices() {
    on_wgpu(|| {
        let case = Case { lengths: &[20, 0, 70], expected: Some(20), ..Case::new() };
        let x = case.input(F32, [Dim::symbol("n"), 512.into()]);
        let product = case.b.matmul(x, case.weight(F32, &[512, 30])).unwrap();
        let outputs = vec![case.b.max(product, case.weight(F32, &[30]))];
        Case { ranks: 0, ..case }.check(&["slices=4"], outputs);
    });
}

#[test]
fn a_region_with_more_buffers_than_bindings() {
    on_wgpu(|| {
        let case = Case { lengths: &[5, 0, 64], ranks: 0, ..Case::new() };
        let terms: Vec<_> = (0..40).map(|_| case.input(F32, [Dim::symbol("n")])).collect();
        let sum = terms.iter().skip(1).try_fold(terms[0], |sum, &term| case.b.add(sum, term));
        let outputs = vec![case.b.neg(sum.clone().unwrap()), sum];
        case.check(if adapter().contains(" 8 bindings") { &["in parts"] } else { &[""] }, outputs);
    });
}

/// Past 128 MiB a buffer takes two bindings on lavapipe, and past 65,535 blocks a grid has rows.
#[test]
fn a_buffer_of_several_pages() {
    on_wgpu(|| {
        let (b, length) = (Case::new().b, (1 << 25) + 1001);
        let x = b.parameter("x", Type::new(I32, [Dim::symbol("n")])).unwrap();
        let outputs = vec![b.neg(x).unwrap()];
        let program = Program::from(b.finish(outputs));
        let mut context = compile(&program, Target::Wgpu, "").context().unwrap();
        let mut input = vec![0; length];
        let marked = (0..length).rev().step_by(997);
        marked.clone().for_each(|at| input[at] = at as i32);
        let found = run(&mut context, &[("x", Tensor::from_slice(&[length], &input).unwrap())]);
        marked.for_each(|at| input[at] = -(at as i32));
        assert!(found.unwrap()[0].bytes() == bytemuck::cast_slice::<_, u8>(&input));
    });
}

#[test]
fn a_loop_that_the_driver_cuts_short_is_an_error() {
    on_wgpu(|| {
        let (b, length) = (Case::new().b, 1 << 26);
        let x = b.parameter("x", Type::new(U32, [1])).unwrap();
        let terms = b.add(b.cast(b.iota(&[(length + 1).into()], 0).unwrap(), U32).unwrap(), x);
        let outputs = vec![b.reduce(ReduceKind::Max, terms.unwrap(), &[0]).unwrap()];
        let program = Program::from(b.finish(outputs));
        let mut context = compile(&program, Target::Wgpu, "").context().unwrap();
        match run(&mut context, &[("x", Tensor::from_slice(&[1], &[0_u32]).unwrap())]) {
            Ok(found) => assert_eq!(found[0].get(0).to_i128(), i128::from(length)),
            Err(error) => {
                assert!(adapter().contains("llvmpipe") && error.kind() == ErrorKind::Unsupported);
                assert_holds(error.message(), &["65,535 loop iterations"]);
            }
        }
    });
}

/// With no subgroups, 8 bindings and 16 KiB of workgroup memory.
#[test]
fn the_least_that_an_adapter_may_have() {
    on_wgpu(|| {
        let tests = ["rows_of_several", "more_buffers_than", "rows_masked", "the_repository_s"];
        let mut command = std::process::Command::new(std::env::current_exe().unwrap());
        command.env("HIPWRIGHT_WGPU_BASELINE", "1").args([
            "--skip",
            "gpu_kernels::",
            "--skip",
            "attention::",
        ]);
        command.args(tests);
        assert_holds(&Invocation(command).stdout(), &[" 4 passed"]);
    });
}

#[test]
fn a_software_adapter_runs_only_when_asked_for() {
    on_wgpu(|| {
        let model = repository("models/example.onnx");
        for command in ["verify", "run", "time -n 2", "perf -n 2", "compile"] {
            hipwright(command).arg("--wgpu").arg(&model).stdout();
        }
        assert_holds(&hipwright("devices").stdout(), &[&format!("wgpu 0: {}", adapter())]);
        assert!(!adapter().contains("software") || Target::best() != Target::Wgpu);
    });
}

//! Each option's effect on results that can be worked out by hand, and all against the reference.

use hipwright::Tensor;
use hipwright::autotune::Solver;
use hipwright::gemm::{DataType, Fill, Operands, Problem, TensorName};
use hipwright::target::{CompileOptions, Target};

use super::{problem, try_problems};
use crate::command::assert_holds;
use crate::emulator::on_each;

const HOSTS: [Target; 2] = [Target::Ref, Target::Cpu];
const PLAIN: &str = "--init-alpha 1 --init-beta 0";

/// Operands whose buffers start with these numbers, and go on with zeros.
fn operands(problem: &Problem, numbers: &[&[f64]]) -> Operands {
    let mut operands = problem.operands([Fill::Constant(0.0); 3]).unwrap();
    for (name, numbers) in TensorName::ALL.into_iter().zip(numbers) {
        let data_type = problem.tensor(name).data_type;
        let bytes: Vec<_> =
            numbers.iter().flat_map(|&it| data_type.encode(it).bytes().to_vec()).collect();
        operands.get_mut(name.buffer()).unwrap().bytes_mut()[..bytes.len()].copy_from_slice(&bytes);
    }
    operands
}

fn numbers(buffer: &Tensor, data_type: DataType) -> Vec<f64> {
    buffer.scalars().map(|it| data_type.decode(it)).collect()
}

/// Runs a problem, and checks all of its result against the reference.
#[track_caller]
fn solve(problem: &Problem, target: Target, operands: &Operands) -> Vec<f64> {
    let solver = Solver::new(problem, target, &CompileOptions::default());
    let result = solver.and_then(|mut it| it.run(&mut operands.clone()));
    let result = result.unwrap_or_else(|error| panic!("{target}: {problem:?}: {error}"));
    let validation = problem.validate(operands, &result, usize::MAX).unwrap();
    assert!(validation.passed(), "{target}: {problem:?}: {validation}");
    numbers(&result, problem.d.data_type)
}

#[track_caller]
fn gives(words: &str, inputs: &[&[f64]], expected: &[f64]) {
    let problem =
        problem(&format!("{words} {}", if words.contains("--init") { "" } else { PLAIN }));
    for target in HOSTS {
        assert_eq!(
            solve(&problem, target, &operands(&problem, inputs)),
            expected,
            "{target}: {words}"
        );
    }
}

const A: &[f64] = &[1.0, 2.0, 3.0, 4.0];
const B: &[f64] = &[5.0, 6.0, 7.0, 8.0];

#[test]
fn indices_and_identifiers_pose_the_contraction() {
    let named = |name: &str| format!("-p 2,2,1,2 --problem-identifier Contraction_l_{name}_Dijk");
    gives("-p 2,2,1,2", &[A, B], &[23.0, 34.0, 31.0, 46.0]);
    gives(&named("Alik_Bljk_Cijk"), &[A, B], &[17.0, 39.0, 23.0, 53.0]);
    gives(&named("Ailk_Bjlk_Cijk"), &[A, B], &[26.0, 38.0, 30.0, 44.0]);
    gives(&named("AiLk_Bljk_Cijk"), &[A, B], &[21.0, 32.0, 29.0, 44.0]);
    gives("-p 2,2,2 --free 1,1,0,0 --free 0,1,1,1 --bound 0,0", &[A, B], &[17.0, 39.0, 23.0, 53.0]);
    gives("-p 2,2 --batch 1,1,0,0 --bound 0,0", &[A, B], &[17.0, 53.0]);
    let transposed_c = named("Ailk_Bljk_Cjik") + " --init-alpha 1 --init-beta 1";
    gives(&transposed_c, &[&[], &[], A], &[1.0, 3.0, 2.0, 4.0]);
    assert_eq!(
        problem(&named("AiLk_BljkC_Cijk")).identifier(),
        "Contraction_l_AiLk_BljkC_Cijk_Dijk"
    );
}

#[test]
fn each_size_is_a_problem_with_its_own_strides() {
    let problems =
        try_problems("-p 2,3,1,4 -p 5,6,2,7 --a-strides 1,8 --a-strides -1,9,100 --b-strides 2")
            .unwrap();
    let strides: Vec<_> =
        problems.iter().map(|it| [&it.a.strides[..], &it.b.strides].concat()).collect();
    assert_eq!(strides, [[1, 8, 32, 2, 8, 24], [1, 9, 100, 2, 14, 84]]);
}

#[test]
fn strides_and_offsets_place_the_elements() {
    let spaced = &[9.0, 1.0, 2.0, 9.0, 3.0, 4.0];
    gives("-p 2,2,1,2 --a-strides 1,3 --offset-a 1", &[spaced, B], &[23.0, 34.0, 31.0, 46.0]);
    gives(
        "-p 2,2,1,2 --d-strides 1,3 --offset-d 1",
        &[A, B],
        &[0.0, 23.0, 34.0, 0.0, 31.0, 46.0, 0.0],
    );
    gives("-p 2,2,1,2 --d-strides 2,1", &[A, B], &[23.0, 31.0, 34.0, 46.0]);
    gives("-p 1,1,2,2 --a-strides 1,1,0", &[&A[..2], B], &[17.0, 23.0]);
    gives("-p 3,1,1,2 --a-strides 1,1", &[A, &B[..2]], &[17.0, 28.0, 39.0]);
    gives("-p 2,2,1,2 --d-strides 2,3", &[A, B], &[23.0, 0.0, 34.0, 31.0, 0.0, 46.0]);
}

#[test]
fn zero_pads_read_as_zero_and_take_no_memory() {
    let window = "-p 4,1,1,3 --a-strides 1,1 --a-zero-pads 0,3,1,1";
    assert_eq!(problem(window).buffer_length(TensorName::A), 4);
    gives(window, &[A, &[1.0, 10.0, 100.0]], &[210.0, 321.0, 432.0, 43.0]);
    gives(
        "-p 1,4,1,3 --b-strides 1,1 --b-zero-pads 1,3,2,0",
        &[&[1.0, 10.0, 100.0], A],
        &[100.0, 210.0, 321.0, 432.0],
    );
}

#[test]
fn convolutions_follow_their_geometry_and_layouts() {
    let row = "-p 1,1,1 --convolution-problem 4,1,1,3,1,1";
    let filter = &[1.0, 10.0, 100.0];
    gives(&format!("{row},1,1,1,1,1,1,1,0,0,1,0,0"), &[A, filter], &[210.0, 321.0, 432.0, 43.0]);
    gives(&format!("{row},2,1,1,1,1,1,1,0,0,1,0,0"), &[A, filter], &[210.0, 432.0]);
    gives(&format!("{row},1,1,1,2,1,1,1,0,0,1,0,0"), &[A, filter], &[420.0, 31.0]);
    let pixels = "-p 1,2,1 --convolution-problem 2,1,1,1,1,1,1,1,1,1,1,1,0,0,0,0,0,0 --convolution-identifier";
    gives(
        &format!("{pixels} ConvolutionForward_NCHW_KCYX_NCHW"),
        &[A, &[1.0, 10.0]],
        &[31.0, 42.0],
    );
    gives(
        &format!("{pixels} ConvolutionForward_NHWC_KCYX_NHWC"),
        &[A, &[1.0, 10.0]],
        &[21.0, 43.0],
    );
}

#[test]
fn alpha_and_beta_take_their_own_types() {
    gives("-p 1,1,1,1 --init-alpha Two --init-beta NegOne", &[&[3.0], &[5.0], &[7.0]], &[23.0]);
    gives(
        "-p 1,1,1,1 --init-alpha 2049 --init-beta 257 --alpha-type Half --beta-type BFloat16",
        &[&[1.0], &[1.0], &[1.0]],
        &[2304.0],
    );
    // With a coefficient of zero, a NaN in its tensors does not spread.
    for (words, fills) in
        [("0 --init-beta 1", [f64::NAN, f64::NAN, 3.0]), ("1 --init-beta 0", [1.0, 3.0, f64::NAN])]
    {
        let problem = problem(&format!("-p 1,1,1,1 --init-alpha {words}"));
        assert_eq!(
            solve(&problem, Target::Cpu, &problem.operands(fills.map(Fill::Constant)).unwrap()),
            [3.0]
        );
    }
}

#[test]
fn types_round_and_saturate() {
    let typed = |types: &str, a: f64, b: f64, expected: f64| {
        gives(&format!("-p 1,1,1,1 {types}"), &[&[a], &[b]], &[expected])
    };
    let fine = 1.0 + 2_f64.powi(-12);
    typed("--type Double", fine, fine, fine * fine);
    typed("--type Float", fine, fine, 1.0 + 2_f64.powi(-11));
    typed("--type XFloat32", fine, fine, 1.0);
    typed("--f32-xdl-math-op XFloat32", fine, 3.0, 3.0);
    typed("--type Half", 1025.0, 3.0, 3076.0);
    typed("--type Half --d-type Float", 1025.0, 3.0, 3075.0);
    typed("--type BFloat16", 129.0, 3.0, 388.0);
    typed("--a-type Half --b-type BFloat16 --d-type Float", 1025.0, 3.0, 3075.0);
    typed("--type Float8", 9.0, 3.0, 28.0);
    typed("--type Float8", 448.0, 2.0, 448.0);
    typed("--type Float8_fnuz", 240.0, 2.0, 240.0);
    typed("--a-type Float8 --b-type BFloat8 --d-type BFloat8", 9.0, 1024.0, 8192.0);
    typed("--type Int8", -128.0, 127.0, -16256.0);
    typed("--type Int8 --d-type Int8", -128.0, 127.0, -128.0);
    typed("--type Int32", 65536.0, 32769.0, -2147418112.0);
    gives("-p 1,1,1,1 --type Int8x4", &[A, B], &[70.0]);
}

#[test]
fn complex_tensors_conjugate() {
    let (words, inputs): (_, &[&[f64]]) =
        ("-p 1,1,1,1 --init-alpha 1 --init-beta 1", &[&[1.0, 2.0], &[3.0, 4.0], &[100.0, 200.0]]);
    for (option, expected) in [
        ("--type ComplexDouble", [95.0, 210.0]),
        ("--type ComplexFloat --a-ops ComplexConjugate", [111.0, 198.0]),
        ("--type ComplexFloat --b-ops ComplexConjugate", [111.0, 202.0]),
        ("--type ComplexFloat --c-ops ComplexConjugate", [95.0, -190.0]),
        ("--type ComplexFloat --d-ops ComplexConjugate", [95.0, -210.0]),
        (
            "--type ComplexFloat --problem-identifier Contraction_l_AilkC_BljkC_Cijk_Dijk",
            [95.0, 190.0],
        ),
    ] {
        gives(&format!("{words} {option}"), inputs, &expected);
    }
}

#[test]
fn high_precision_accumulation_scales_before_it_rounds() {
    let (words, inputs): (_, &[&[f64]]) =
        ("-p 1,1,1,2 --type Half --init-alpha 0.25 --init-beta 0", &[&[256.0; 2], &[256.0; 2]]);
    gives(words, inputs, &[f64::INFINITY]);
    gives(&format!("{words} --high-precision-accumulate true"), inputs, &[32768.0]);
}

#[test]
fn the_alternate_fp16_truncates_or_rounds() {
    let (words, inputs): (_, &[&[f64]]) = ("-p 1,1,1,1 --type Half", &[&[1031.0], &[1.0]]);
    gives(words, inputs, &[1031.0]);
    gives(&format!("{words} --fp16-alt-impl"), inputs, &[1024.0]);
    gives(&format!("{words} --fp16-alt-impl --fp16-alt-impl-round"), inputs, &[1032.0]);
}

#[test]
fn stochastic_rounding_keeps_the_mean() {
    let mean = |option: &str| {
        let problem = problem(&format!("-p 64,64,1,1 --d-type Float8 {PLAIN} {option}"));
        let operands = problem.operands([16.5, 1.0, 0.0].map(Fill::Constant)).unwrap();
        let results = solve(&problem, Target::Cpu, &operands);
        assert!(results.iter().all(|it| [16.0, 18.0].contains(it)));
        results.iter().sum::<f64>() / results.len() as f64
    };
    assert_eq!(mean(""), 16.0);
    assert!((mean("--stochastic-rounding true") - 16.5).abs() < 0.06);
}

#[test]
fn pointers_place_the_batches() {
    let problem = problem(&format!("-p 1,1,3,1 --a-strides 1,1,2 --strided-batched false {PLAIN}"));
    let mut operands = operands(&problem, &[A, &B[..3]]);
    operands.insert("a_pointers", Tensor::from_slice(&[3], &[3_i64, 0, 3]).unwrap());
    operands.insert("b_pointers", Tensor::from_slice(&[3], &[0_i64, 2, 1]).unwrap());
    HOSTS
        .into_iter()
        .for_each(|target| assert_eq!(solve(&problem, target, &operands), [20.0, 7.0, 24.0]));

    operands.insert("a_pointers", Tensor::from_slice(&[3], &[0_i64, 6, 0]).unwrap());
    let mut solver = Solver::new(&problem, Target::Cpu, &CompileOptions::default()).unwrap();
    assert_holds(solver.run(&mut operands).unwrap_err().message(), &["out of range"]);
}

#[test]
fn c_equal_to_d_accumulates_and_keeps_its_gaps() {
    let twice = |option: &str| {
        let problem = problem(&format!(
            "-p 1,2,1,1 --c-strides 1,2 --d-strides 1,2 --init-alpha 1 --init-beta 1 {option}"
        ));
        let mut operands = operands(&problem, &[&[10.0], &[1.0, 2.0], A]);
        let mut solver = Solver::new(&problem, Target::Cpu, &CompileOptions::default()).unwrap();
        solver.run(&mut operands).unwrap();
        numbers(&solver.run(&mut operands).unwrap(), DataType::Float)
    };
    assert_eq!(twice(""), [11.0, 0.0, 23.0, 0.0]);
    assert_eq!(twice("--c-equal-d true"), [21.0, 2.0, 43.0, 4.0]);
}

#[test]
fn the_reference_notices_one_wrong_element() {
    for words in ["--type Double", "", "--type Half", "--type Int8", "--type ComplexFloat"] {
        let problem = problem(&format!("-p 9,7,2,300 {words}"));
        let mut operands = problem.operands([Fill::Random; 3]).unwrap();
        let mut solver = Solver::new(&problem, Target::Cpu, &CompileOptions::default()).unwrap();
        let mut result = solver.run(&mut operands).unwrap();
        let (data_type, last) = (problem.d.data_type, result.len() - 1);
        let moved = data_type.encode(data_type.decode(result.get(last)) * 1.01);
        result.bytes_mut()[last * moved.bytes().len()..].copy_from_slice(moved.bytes());
        for count in [2, usize::MAX] {
            let validation = problem.validate(&operands, &result, count).unwrap();
            assert_holds(&validation.to_string(), &["FAILED: 1 of", "D[8, 6, 1]"]);
        }
    }
}

#[test]
fn the_reference_expects_nan_and_infinity_where_they_belong() {
    for fill in [f64::NAN, f64::INFINITY] {
        let problem = problem("-p 2,2,1,2");
        let operands = problem.operands([fill, 1.0, 1.0].map(Fill::Constant)).unwrap();
        assert!(!solve(&problem, Target::Cpu, &operands)[0].is_finite());
        assert!(!problem.validate(&operands, &operands["c"], 4).unwrap().passed());
    }
}

#[test]
fn impossible_problems_say_why() {
    for (words, reason) in [
        ("-p 2,2,2", "M,N,batch,K"),
        ("-p 2,2,1,2 --d-strides 1,1", "overlap"),
        ("-p 2,2,1,2 -p 3,3,1,3 -p 4,4,1,4 --a-strides 1 --a-strides 1", "once for each of the 3"),
        ("-p 2,2,1,2 --a-type ComplexFloat --b-type Float", "all complex or all real"),
        ("-p 2,2,1,2 --type Int8 --init-alpha 0.5", "Int32 cannot hold"),
        ("-p 2,2,1,2 --c-equal-d --c-type Half --d-type Float", "cannot be one buffer"),
        ("-p 2,2,1,2 --a-zero-pads 1,3,1,1", "no index 1"),
        ("-p 2,2,1,2 --problem-identifier Contraction_l_Ailk_Bmjk_Cijk_Dijk", "summed index `l`"),
        ("-p 2,2 --free 1,0,0,0 --bound 0,0", "positions [0, 0] of A"),
        ("-p 9999999999,9999999999,1,9999999999", "2^44"),
        ("-p 1,1,1 --convolution-problem 2,2,1,3,3,1,1,1,1,1,1,1,0,0,0,0,0,0", "wider than"),
    ] {
        assert_holds(try_problems(words).unwrap_err().message(), &[reason]);
    }
}

/// A contraction with random indices, layouts, types and options.
fn random_problem(rng: &mut fastrand::Rng) -> Problem {
    let mut letters = 'i'..;
    let [rows, columns, batch, summed] =
        [(); 4].map(|()| Vec::from_iter(letters.by_ref().take(rng.usize(..3))));
    let mut tensor = |groups: [&Vec<char>; 3]| {
        let mut all = groups.map(Vec::clone).concat();
        rng.shuffle(&mut all);
        let mirror = |it: char| {
            if summed.contains(&it) && rng.u8(..5) == 0 { it.to_ascii_uppercase() } else { it }
        };
        String::from_iter(all.into_iter().map(mirror))
    };
    let [a, b, c, d] = [
        [&rows, &batch, &summed],
        [&columns, &batch, &summed],
        [&rows, &columns, &batch],
        [&rows, &columns, &batch],
    ]
    .map(&mut tensor);
    let identifier = format!("Contraction_{}_A{a}_B{b}_C{c}_D{d}", String::from_iter(&summed));
    let sizes: Vec<_> = (0..d.len() + summed.len())
        .map(|_| if rng.u8(..40) == 0 { 0 } else { rng.usize(1..5) })
        .collect();
    let types = [
        "Float",
        "Double",
        "Half",
        "BFloat16",
        "Int8",
        "Int8x4",
        "Int32",
        "XFloat32",
        "Float8",
        "BFloat8_fnuz",
        "ComplexFloat",
        "ComplexDouble",
    ];
    let mut problem =
        Problem::from_identifier(&identifier, &sizes, rng.choice(types).unwrap().parse().unwrap())
            .unwrap();
    for name in TensorName::ALL {
        let (sizes, mut span) = (problem.sizes_of(name), 1);
        let tensor = problem.tensor_mut(name);
        (tensor.offset, tensor.conjugate) = (rng.usize(..3), rng.bool());
        for (stride, size) in tensor.strides.iter_mut().zip(sizes) {
            let overlaps = name != TensorName::D && rng.u8(..8) == 0;
            *stride = if overlaps { rng.usize(..3) } else { span + rng.usize(..5) / 3 };
            span += size.saturating_sub(1) * *stride;
        }
    }
    [problem.alpha.value, problem.beta.value] = [(); 2].map(|()| f64::from(rng.i8(-1..4)).into());
    if problem.a.data_type.is_complex() {
        problem.alpha.value.im = 0.5;
    }
    if c == d && rng.bool() {
        (problem.c, problem.c_equals_d) = (problem.d.clone(), true);
    }
    (problem.strided_batched, problem.high_precision_accumulate) = (rng.u8(..4) > 0, rng.bool());
    problem.stochastic_rounding = rng.bool().then_some(7);
    problem
}

#[test]
fn random_problems_agree_with_the_reference() {
    for seed in 0..250 {
        let problem = random_problem(&mut fastrand::Rng::with_seed(seed));
        let operands = problem.operands([Fill::Random; 3]).unwrap();
        HOSTS.into_iter().for_each(|target| drop(solve(&problem, target, &operands)));
    }
}

const CONVOLUTION: &str =
    "-p 2,8,16 --type Half --convolution-problem 9,7,1,3,2,1,2,1,1,1,2,1,1,0,0,2,1,0";

#[test]
fn plain_problems_need_no_step_but_the_product() {
    for words in [
        "-p 40,24,3,56 --type Half --a-strides 1,48,4096 --offset-b 8 --c-strides 1,64",
        "-p 40,24,1,56 --type Int8 --problem-identifier Contraction_l_Alik_Bljk_Cijk_Dijk",
        &format!("{CONVOLUTION} --convolution-identifier ConvolutionForward_NHWC_KCYX_NHWC"),
    ] {
        let mut solver =
            Solver::new(&problem(words), Target::Cpu, &CompileOptions::default()).unwrap();
        let steps = solver.context().executable().steps();
        assert_eq!(steps.len(), 1, "{words}: {steps:?}");
    }
}

#[test]
fn gpus_agree_with_the_reference() {
    on_each(&["sm_90a"], || {
        for words in [
            "-p 70,50,2,72 --type Half --a-strides 1,80 --d-strides 1,72 --c-equal-d",
            "-p 20,12,2,9 --type Float8 --strided-batched false --stochastic-rounding",
            CONVOLUTION,
        ] {
            let problem = problem(words);
            solve(&problem, Target::Gpu, &problem.operands([Fill::Random; 3]).unwrap());
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn this_gpu_agrees_with_the_reference() {
    for seed in 0..40 {
        let problem = random_problem(&mut fastrand::Rng::with_seed(seed));
        solve(&problem, Target::Gpu, &problem.operands([Fill::Random; 3]).unwrap());
    }
}

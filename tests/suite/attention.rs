//! The GPU's attention kernels against `ref`, on emulated devices.

use std::sync::Arc;

use hipwright::check::{Tolerance, require_close};
use hipwright::exec::{Executable, run_once};
use hipwright::ir::{Builder, Dim, Op, Program, Sizes, Symbol, Type, shape};
use hipwright::target::{Argument, CompileOptions, Target};
use hipwright::tensor::Scalar;
use hipwright::{DType, Result, Tensor};

use crate::emulator::on_each;
use crate::gpu_case::{SPECIALS, compile_by_rank, is_on_wgpu};

const HOPPER: &[&str] = &["sm_90a"];
const BOTH_KERNELS: &[&str] = &["sm_90a", "gfx942"];

/// The bias at `[batch, head, query, key]`, given the type's lowest finite number.
type BiasAt = fn([usize; 4], f64) -> f64;
/// Along which of the first three axes the bias varies, and its values.
type Bias = Option<([bool; 3], BiasAt)>;

#[derive(Clone, Copy, Debug)]
struct Case {
    dtype: DType,
    batches: usize,
    heads: usize,
    /// Queries and keys.
    lengths: [usize; 2],
    /// Of keys and of values.
    widths: [usize; 2],
    bias: Bias,
    /// Whether all heads read one head of keys and values.
    shares_keys: bool,
    has_constant_bias: bool,
    is_symbolic: bool,
    scale: f64,
    /// Of queries and keys.
    magnitude: f64,
    zero_empty_rows: bool,
    /// Whether the first key has a NaN and an infinity among its values.
    has_odd_values: bool,
    /// Part of the name of the kernel to take on Hopper, where there are several.
    kernel: &'static str,
}

const PLAIN: Case = Case {
    dtype: DType::F16,
    batches: 1,
    heads: 2,
    lengths: [70, 150],
    widths: [64, 64],
    bias: None,
    shares_keys: false,
    has_constant_bias: false,
    is_symbolic: false,
    scale: 0.125,
    magnitude: 2.0,
    zero_empty_rows: false,
    has_odd_values: false,
    kernel: "wgmma",
};

const PADDING: Bias = Some(([true, false, false], |[batch, _, _, key], lowest| match batch {
    0 => 0.0,
    1 if key < 140 => lowest,
    2 if key > 20 => lowest,
    _ => 0.0,
}));

const CAUSAL: Bias =
    Some((
        [false, false, true],
        |[.., query, key], _| {
            if key > query { f64::NEG_INFINITY } else { 0.0 }
        },
    ));

const PER_HEAD: Bias = Some(([false, true, true], |[_, head, query, key], _| {
    ((5 * head + 3 * query + 7 * key) % 11) as f64 / 4.0
}));

/// Tiles may be skipped only for the queries from 128 on.
const ODD_ROWS: Bias = Some(([false, false, true], |[.., query, key], lowest| match query {
    1 => f64::NEG_INFINITY,
    2 if key == 190 => f64::NAN,
    3 if key == 190 => f64::INFINITY,
    4 | 70 => lowest,
    _ if key > 9 => lowest,
    _ => 0.0,
}));

fn tensor(dtype: DType, shape: [usize; 4], mut at: impl FnMut([usize; 4]) -> f64) -> Tensor {
    let elements = ndarray::indices(shape).into_iter().map(|index| at(index.into()));
    let bytes = elements.flat_map(|value| Scalar::from_f64(dtype, value).bytes().to_vec());
    Tensor::from_bytes(dtype, &shape, &bytes.collect::<Vec<_>>()).unwrap()
}

impl Case {
    /// Heads lie within rows, as they do when they come from a projection.
    fn input_shapes<T: Clone + From<usize>>(&self, [queries, keys]: [T; 2]) -> Vec<[T; 4]> {
        let key_heads = if self.shares_keys { 1 } else { self.heads };
        let input = |rows: &T, heads: usize, width: usize| {
            [self.batches.into(), rows.clone(), heads.into(), width.into()]
        };
        let mut shapes = vec![
            input(&queries, self.heads, self.widths[0]),
            input(&keys, key_heads, self.widths[0]),
            input(&keys, key_heads, self.widths[1]),
        ];
        if let Some((varies, _)) = self.bias {
            let along = |axis: usize, size: T| if varies[axis] { size } else { 1.into() };
            let (batches, heads) = (self.batches.into(), self.heads.into());
            shapes.push([along(0, batches), along(1, heads), along(2, queries), keys]);
        }
        shapes
    }

    fn program(&self) -> Result<Program> {
        let lengths = match self.is_symbolic {
            true => ["queries", "keys"].map(Dim::symbol),
            false => self.lengths.map(Dim::from),
        };
        let b = Builder::new();
        let mut inputs = Vec::new();
        for (name, dims) in ["q", "k", "v", "bias"].iter().zip(self.input_shapes(lengths.clone())) {
            let mut input = match *name == "bias" && self.has_constant_bias {
                true => b.literal(self.inputs(self.lengths).remove(3))?,
                false => b.parameter(name, Type::new(self.dtype, dims))?,
            };
            let mut matrix = lengths.to_vec();
            if *name != "bias" {
                input = b.permute(input, &[0, 2, 1, 3])?;
                matrix = b.shape(input)[2..].to_vec();
            }
            inputs.push(b.broadcast(input, &[shape([self.batches, self.heads]), matrix].concat())?);
        }
        let scale = Scalar::from_f64(DType::F32, self.scale);
        let op = Op::Attention { scale, zero_empty_rows: self.zero_empty_rows };
        let output = b.permute(b.instruction(op, &inputs)?, &[0, 2, 1, 3])?;
        Ok(b.finish(vec![output]).into())
    }

    fn inputs(&self, lengths: [usize; 2]) -> Vec<Tensor> {
        let mut rng = fastrand::Rng::with_seed(1);
        let lowest = match self.dtype {
            DType::F16 => half::f16::MIN.to_f64(),
            DType::BF16 => half::bf16::MIN.to_f64(),
            _ => f32::MIN.into(),
        };
        let input = |(position, shape)| {
            tensor(self.dtype, shape, |index| match (position, self.bias) {
                (3, Some((_, bias_at))) => bias_at(index, lowest),
                (2, _) if self.has_odd_values && matches!(index, [_, 0, _, 2 | 5]) => {
                    if index[3] == 2 { f64::NAN } else { f64::INFINITY }
                }
                (2, _) => 2.0 * rng.f64() - 1.0,
                _ => self.magnitude * (2.0 * rng.f64() - 1.0),
            })
        };
        self.input_shapes(lengths).into_iter().enumerate().map(input).collect()
    }

    fn check(self) {
        self.check_at(&[self.lengths]);
    }

    /// Compiles once, for the case's own lengths.
    fn check_at(self, all_lengths: &[[usize; 2]]) {
        let program = self.program().unwrap();
        let lengths = self.lengths.map(|length| length as i64);
        let expected_sizes: Sizes =
            ["queries", "keys"].map(Symbol::new).into_iter().zip(lengths).collect();
        let filter = move |names: &mut Vec<String>| names.retain(|name| name.contains(self.kernel));
        let options = CompileOptions {
            offload_copy: true,
            expected_sizes,
            kernel_filter: Some(Arc::new(filter)),
            ..Default::default()
        };
        if is_on_wgpu() {
            let executables = compile_by_rank(&program, &options, 2);
            return executables.iter().for_each(|it| self.compare(&program, it, all_lengths));
        }
        let executable = Executable::compile(&program, Target::Gpu, &options).unwrap();
        assert!(executable.steps().iter().any(|step| step.name == "attention"), "{executable}");
        assert!(
            self.kernel == PLAIN.kernel || executable.to_string().contains(self.kernel),
            "{executable}"
        );
        self.compare(&program, &executable, all_lengths);
    }

    fn compare(self, program: &Program, executable: &Executable, all_lengths: &[[usize; 2]]) {
        // Values are at most 1, and weights and results are each rounded once.
        let atol = match self.dtype {
            DType::F16 => 1e-3,
            DType::BF16 => 8e-3,
            _ => 2e-6,
        };
        let mut context = executable.context().unwrap();
        for &lengths in all_lengths {
            let mut inputs = self.inputs(lengths);
            inputs.truncate(executable.parameters().len());
            let expected = run_once(program, Target::Ref, &inputs).unwrap();
            let names = executable.parameters().iter().map(|(name, _)| name.clone());
            let arguments = names.zip(inputs.into_iter().map(Argument::from)).collect();
            let found = context.run(&arguments).unwrap()[0].to_host().unwrap();
            require_close(&expected[0], &found, Tolerance { rtol: 0.0, atol })
                .unwrap_or_else(|why| panic!("{self:?} at {lengths:?}: {why}\n{executable}"));
        }
    }
}

#[test]
pub fn heads_of_many_widths_and_types() {
    on_each(BOTH_KERNELS, || {
        PLAIN.check();
        Case { dtype: DType::BF16, widths: [40, 136], ..PLAIN }.check();
        Case { dtype: DType::F32, ..PLAIN }.check();
        Case { dtype: DType::F32, widths: [20, 36], lengths: [5, 33], ..PLAIN }.check();
        Case { widths: [15, 7], lengths: [1, 19], ..PLAIN }.check();
    });
}

#[test]
fn every_lane_layout_under_a_bias() {
    on_each(&["gfx1100", "gfx1201", "sm_80"], || {
        Case { bias: PER_HEAD, widths: [40, 120], ..PLAIN }.check();
        // Without matrix cores for f32, this takes plain multiply-adds.
        Case { dtype: DType::F32, bias: CAUSAL, widths: [16, 16], ..PLAIN }.check();
    });
}

#[test]
fn blocks_take_several_items_under_a_padding_mask() {
    let many = Case { batches: 3, heads: 5, lengths: [100, 290], widths: [32, 32], ..PLAIN };
    on_each(HOPPER, || {
        Case { bias: PADDING, ..many }.check();
        Case { bias: PADDING, dtype: DType::F32, ..many }.check();
    });
}

#[test]
fn teams_of_warpgroups_deal_out_the_keys() {
    let few = Case { lengths: [60, 400], bias: CAUSAL, ..PLAIN };
    on_each(HOPPER, || {
        Case { kernel: "/3 stages 2", ..few }.check();
        Case { kernel: "cluster 4", dtype: DType::F32, lengths: [60, 120], ..few }.check();
        Case { kernel: "/2 stages 2 cluster 2", heads: 1, is_symbolic: true, ..few }.check_at(&[
            [3, 0],
            [1, 1],
            [70, 700],
        ]);
    });
}

#[test]
fn thin_blocks_for_few_queries() {
    let thin =
        Case { kernel: "thin", batches: 3, heads: 1, lengths: [21, 197], bias: PADDING, ..PLAIN };
    on_each(HOPPER, || {
        thin.check();
        Case { dtype: DType::F32, widths: [64, 32], bias: ODD_ROWS, ..thin }.check();
        Case {
            dtype: DType::BF16,
            batches: 1,
            widths: [32, 96],
            bias: ODD_ROWS,
            zero_empty_rows: true,
            has_odd_values: true,
            is_symbolic: true,
            ..thin
        }
        .check_at(&[[1, 1], [3, 0], [16, 128], [75, 300]]);
    });
}

#[test]
fn causal_masks() {
    let causal = Case { lengths: [300, 300], widths: [16, 16], bias: CAUSAL, ..PLAIN };
    on_each(BOTH_KERNELS, || {
        Case { heads: 1, ..causal }.check();
        Case { heads: 4, shares_keys: true, ..causal }.check();
    });
}

#[test]
fn small_windows_with_a_bias_for_each_head() {
    let windows = Case { batches: 9, heads: 3, lengths: [49, 49], widths: [32, 32], ..PLAIN };
    on_each(BOTH_KERNELS, || {
        Case { bias: PER_HEAD, ..windows }.check();
        Case { bias: PER_HEAD, has_constant_bias: true, ..windows }.check();
    });
}

#[test]
pub fn one_compile_serves_all_lengths() {
    let symbolic = Case { is_symbolic: true, widths: [16, 16], bias: CAUSAL, ..PLAIN };
    let lengths = [[1, 1], [3, 0], [64, 64], [65, 129], [130, 577]];
    on_each(BOTH_KERNELS, || {
        Case { lengths: [64, 300], ..symbolic }.check_at(&lengths);
        Case { lengths: [500, 500], dtype: DType::F32, ..symbolic }.check_at(&lengths);
    });
}

#[test]
pub fn rows_masked_throughout_or_not_a_number() {
    let case = Case { heads: 1, lengths: [140, 300], widths: [16, 16], bias: ODD_ROWS, ..PLAIN };
    on_each(BOTH_KERNELS, || {
        let guarded = Case { zero_empty_rows: true, has_odd_values: true, ..case };
        Case { dtype: DType::BF16, ..guarded }.check();
        let bias: Bias = Some(([false, true, false], |[_, head, ..], _| SPECIALS[head]));
        Case { heads: 3, shares_keys: true, lengths: [1, 300], bias, ..guarded }.check();
        Case { dtype: DType::F32, ..case }.check();
    });
}

#[test]
pub fn huge_scores_and_negative_scales() {
    on_each(BOTH_KERNELS, || {
        Case { magnitude: 60000.0, scale: 0.3, ..PLAIN }.check();
        Case { scale: -0.2, ..PLAIN }.check();
    });
}

//! Small programs that check one kind of GPU kernel at a time against the reference.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use hipwright::DType::{self, *};
use hipwright::check::{Tolerance, require_close};
use hipwright::exec::{Context, Executable};
use hipwright::ir::{Builder, Dim, Program, Sizes, Sliding, Symbol, Type, Value};
use hipwright::target::gpu::{compiler::Compiler, driver::Device};
use hipwright::target::{Argument, CompileOptions, Target};
use hipwright::tensor::Scalar;
use hipwright::{Result, Tensor};

use crate::emulator::on_each;
use crate::support::or_skip;

/// Waves of 64 with builtins, and dependent launch with assembly.
pub const BOTH: &[&str] = &["gfx942", "sm_90a"];
pub const AMD: &[&str] = &["gfx942"];
pub const NVIDIA: &[&str] = &["sm_90a"];
pub const SPECIALS: [f64; 8] =
    [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 3e9, -3e9, -0.0, 0.0, -1.0];

thread_local! {
    /// Where this thread's cases run. On `wgpu` they run once, with no emulator.
    pub static TARGET: Cell<Target> = const { Cell::new(Target::Gpu) };
}

pub fn is_on_wgpu() -> bool {
    TARGET.get() == Target::Wgpu
}

/// Compiles with kernels from all over the ranking: at most this many times, from best to worst.
pub fn compile_by_rank(
    program: &Program,
    options: &CompileOptions,
    ranks: usize,
) -> Vec<Executable> {
    let offered = Arc::new(AtomicUsize::new(1));
    let compile = |rank: usize| {
        let offered = offered.clone();
        let filter = move |names: &mut Vec<String>| {
            offered.fetch_max(names.len(), Ordering::Relaxed);
            let last = names.len() - 1;
            *names = vec![names.swap_remove((rank * last / last.min(ranks - 1).max(1)).min(last))];
        };
        let options = CompileOptions {
            offload_copy: true,
            kernel_filter: Some(Arc::new(filter)),
            ..options.clone()
        };
        Executable::compile(program, TARGET.get(), &options)
            .unwrap_or_else(|error| panic!("{error}"))
    };
    (0..ranks).take_while(|&rank| rank < offered.load(Ordering::Relaxed)).map(compile).collect()
}

/// Runs cases on emulated GPUs. Outside the emulator, the vendors' own compilers then build them.
pub fn everywhere(architectures: &[&str], cases: impl Fn()) {
    on_each(architectures, &cases);
    if !is_emulated() && !is_on_wgpu() {
        cases();
    }
}

pub fn is_emulated() -> bool {
    std::env::var_os("HIPWRIGHT_EMULATOR_ARCH").is_some()
}

/// Builds a program's first kind of kernels with each vendor's compiler.
pub fn compile_for_real(program: &Program, kind: &str) {
    for arch in ["sm_90a", "gfx1100"] {
        if or_skip(Compiler::new(arch.parse().unwrap()).describe()).is_some() {
            compile_with(
                program,
                Target::Gpu,
                kind,
                CompileOptions { arch: Some(arch.into()), ..Default::default() },
            );
        }
    }
}

pub fn tensor(dtype: DType, shape: &[usize], mut element: impl FnMut(usize) -> Scalar) -> Tensor {
    let bytes: Vec<_> =
        (0..shape.iter().product()).flat_map(|at| element(at).bytes().to_vec()).collect();
    Tensor::from_bytes(dtype, shape, &bytes).unwrap()
}

/// Floats are eighths, whose sums are exact in any order. Integers lie in `-limit..limit`.
pub fn sample(dtype: DType, shape: &[usize], limit: i128, random: &mut fastrand::Rng) -> Tensor {
    tensor(dtype, shape, |_| match dtype.is_float() {
        true => Scalar::from_f64(dtype, f64::from(random.i8(-12..13)) / 8.0),
        false => Scalar::from_i128(
            dtype,
            random.i128(-limit..limit) % if dtype == Bool { 2 } else { i128::MAX },
        ),
    })
}

/// A program under construction, and how to check it.
pub struct Case {
    pub b: Builder,
    /// The values of the symbol `n` to run, from one compile.
    pub lengths: &'static [i64],
    pub integer_limit: i128,
    /// Each run of this many elements starts with NaN, the infinities and such.
    pub specials_every: Option<usize>,
    /// The value of `n` for which kernels are chosen. Without one, each bucket gets its own.
    pub expected: Option<i64>,
    /// Multiplies the tolerance, for results that are sums of values rounded on the way.
    pub roundings: f64,
    /// The names of the steps, where they matter.
    pub steps: Option<&'static [&'static str]>,
    /// On `wgpu`, how many kernels of each step to try by rank, in place of the kinds that are named.
    pub ranks: usize,
}

impl Case {
    pub fn new() -> Self {
        Self {
            b: Builder::new(),
            lengths: &[0],
            integer_limit: 100,
            specials_every: None,
            expected: Some(70),
            roundings: 1.0,
            steps: None,
            ranks: 3,
        }
    }

    pub fn input<T: Into<Dim>>(&self, dtype: DType, shape: impl IntoIterator<Item = T>) -> Value {
        let name = format!("x{}", self.b.module().len());
        self.b.parameter(&name, Type::new(dtype, shape)).unwrap()
    }

    pub fn weight(&self, dtype: DType, shape: &[usize]) -> Value {
        let seed = self.b.module().len() as u64;
        self.b.literal(sample(dtype, shape, 100, &mut fastrand::Rng::with_seed(seed))).unwrap()
    }

    /// An image whose channels are contiguous.
    pub fn image(&self, dtype: DType, [batch, channels, height, width]: [usize; 4]) -> Value {
        self.b.permute(self.input(dtype, [batch, height, width, channels]), &[0, 3, 1, 2]).unwrap()
    }

    /// Compares with the reference once for each kind of kernel, which must then be among those chosen.
    #[track_caller]
    pub fn check(self, kinds: &[&str], outputs: Vec<Result<Value>>) {
        let program =
            Program::from(self.b.finish(outputs.into_iter().map(Result::unwrap).collect()));
        if !is_emulated() && !is_on_wgpu() {
            compile_for_real(&program, kinds[0]);
            // A machine with a GPU runs the case too.
            if Device::all().is_err() {
                return;
            }
        }
        let mut oracle = compile(&program, Target::Ref, "").context().unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        let runs = self.lengths.iter().map(|&length| {
            let sizes = Sizes::from([(Symbol::new("n"), length)]);
            let inputs = program.main.parameters().enumerate().map(|(number, (_, name, ty))| {
                let mut input = sample(
                    ty.dtype,
                    &ty.evaluate(&sizes).unwrap(),
                    self.integer_limit,
                    &mut random,
                );
                // Each input has them at another spacing, so that they meet in many pairs.
                let slots = input.bytes_mut().chunks_mut(ty.dtype.size()).enumerate();
                let slots = slots.filter_map(|(at, slot)| Some((at % self.specials_every?, slot)));
                for (at, slot) in slots.filter(|(at, _)| *at < 64) {
                    let special = SPECIALS[if number % 2 == 0 { at % 8 } else { at / 8 }];
                    slot.copy_from_slice(Scalar::from_f64(ty.dtype, special).bytes());
                }
                (name, input)
            });
            let inputs: Vec<_> = inputs.collect();
            (run(&mut oracle, &inputs).unwrap(), inputs)
        });
        let runs: Vec<_> = runs.collect();
        let expected_sizes =
            self.expected.iter().map(|&length| (Symbol::new("n"), length)).collect();
        let options = CompileOptions { expected_sizes, ..Default::default() };
        let of_kind = |kind: &&str| {
            let executable = compile_with(&program, TARGET.get(), kind, options.clone());
            assert!(executable.to_string().contains(kind), "no `{kind}` in\n{executable}");
            executable
        };
        let executables = match is_on_wgpu() && self.ranks > 0 {
            true => compile_by_rank(&program, &options, self.ranks),
            false => kinds.iter().map(of_kind).collect(),
        };
        for executable in executables {
            if let Some(names) = self.steps {
                let steps = executable.steps();
                let kernels =
                    steps.iter().map(|step| &step.name).filter(|name| !name.starts_with("hip::"));
                assert!(kernels.eq(names), "{executable}");
            }
            let mut context = executable.context().unwrap();
            for (expected, inputs) in &runs {
                for (number, (expected, found)) in
                    expected.iter().zip(run(&mut context, inputs).unwrap()).enumerate()
                {
                    if let Err(difference) =
                        require_close(expected, &found, tolerance(found.dtype(), self.roundings))
                    {
                        let producer = &program.main[program.main.outputs()[number].node].op;
                        panic!(
                            "output {number} ({producer:?}) of {inputs:?}: {difference}\n{executable}"
                        );
                    }
                }
            }
        }
    }
}

/// A few units in the last place.
pub fn tolerance(dtype: DType, roundings: f64) -> Tolerance {
    let unit = match dtype {
        F16 => 2e-3,
        BF16 => 1.6e-2,
        F32 => 2e-6,
        F64 => 1e-14,
        _ => 0.0,
    };
    Tolerance { rtol: unit, atol: unit * roundings }
}

pub fn compile(program: &Program, target: Target, kind: &str) -> Executable {
    compile_with(program, target, kind, CompileOptions::default())
}

pub fn compile_with(
    program: &Program,
    target: Target,
    kind: &str,
    options: CompileOptions,
) -> Executable {
    let kind = kind.to_owned();
    let options = CompileOptions {
        offload_copy: true,
        kernel_filter: Some(Arc::new(move |names| names.retain(|name| name.contains(&kind)))),
        ..options
    };
    Executable::compile(program, target, &options).unwrap_or_else(|error| panic!("{error}"))
}

pub fn run(context: &mut Context, inputs: &[(&str, Tensor)]) -> Result<Vec<Tensor>> {
    let arguments =
        inputs.iter().map(|(name, input)| (name.to_string(), input.clone().into())).collect();
    context.run(&arguments)?.iter().map(Argument::to_host).collect()
}

pub fn sliding(stride: usize, dilation: usize, padding: usize) -> Vec<Sliding> {
    vec![Sliding { stride, dilation, before: padding.into(), after: padding.into() }; 2]
}

pub fn layer_norm(b: &Builder, x: Value, axes: &[usize]) -> Result<Value> {
    let wide = b.widen(x)?;
    let centred = b.sub(wide, b.mean(wide, axes)?)?;
    let deviation = b.sqrt(b.add(b.mean(b.mul(centred, centred), axes)?, 1e-12)?)?;
    b.cast(b.div(centred, deviation), b.dtype(x))
}

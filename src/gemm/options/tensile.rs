//! The factory: the problems that the options of Tensile's client describe.

use clap::builder::BoolishValueParser;
use clap::{Arg, ArgAction};

use super::lists;
use crate::gemm::{
    ArithmeticUnit, BatchIndex, BoundIndex, Coefficient, Complex64, Convolution, DataType, Fill,
    FreeIndex, Indices, KernelLanguage, PerformanceMetric, Problem, Requirements, Rounding,
    TensorName, ZeroPad, ensure, identifier,
};
use crate::{Error, Result};

type Numbers = Vec<usize>;
/// A stride of -1, or one that is left out, packs its index behind the one before.
type Strides = Vec<i64>;
type ZeroPads = Vec<ZeroPad>;

/// Tensile's booleans take a value. Ours may also stand alone.
fn as_tensile_has_it(arg: Arg) -> Arg {
    match arg.get_value_names().is_some_and(|names| names[0] == "BOOL") {
        true => arg
            .num_args(0..=1)
            .default_missing_value("true")
            .value_parser(BoolishValueParser::new()),
        false if arg.get_action().takes_values() => arg.ignore_case(true),
        false => arg,
    }
}

/// Each list of strides, zero pads or convolutions has one entry for all problems, or one for each.
#[derive(Clone, Debug, Default, PartialEq, clap::Args)]
#[command(next_help_heading = "Problems, as Tensile's client takes them", mut_args = as_tensile_has_it)]
pub struct ProblemOptions {
    /// The contraction [default: Contraction_l_Ailk_Bljk_Cijk_Dijk, a plain GEMM]
    #[arg(long, value_name = "NAME")]
    pub problem_identifier: Option<String>,
    /// An index of A or B that D keeps
    #[arg(long, value_name = "isA,i,c,d", value_parser = lists::free)]
    pub free: Vec<FreeIndex>,
    /// An index of all four tensors
    #[arg(long, value_name = "a,b,c,d", value_parser = lists::batch)]
    pub batch: Vec<BatchIndex>,
    /// An index of A and B that is summed
    #[arg(long, value_name = "a,b", value_parser = lists::bound)]
    pub bound: Vec<BoundIndex>,
    /// One problem: D's sizes, then the summed ones. For a GEMM, M,N,batch,K
    #[arg(short, long, value_name = "SIZES", num_args = 1.., value_parser = lists::numbers::<usize>)]
    pub problem_size: Vec<Numbers>,
    /// A's strides, in elements. --b-strides, --c-strides and --d-strides are alike
    #[arg(long, value_name = "STRIDES", allow_hyphen_values = true, value_parser = lists::numbers::<i64>)]
    pub a_strides: Vec<Strides>,
    #[arg(long, hide = true, allow_hyphen_values = true, value_parser = lists::numbers::<i64>)]
    pub b_strides: Vec<Strides>,
    #[arg(long, hide = true, allow_hyphen_values = true, value_parser = lists::numbers::<i64>)]
    pub c_strides: Vec<Strides>,
    #[arg(long, hide = true, allow_hyphen_values = true, value_parser = lists::numbers::<i64>)]
    pub d_strides: Vec<Strides>,
    /// A's padding, as groups of anchor,summed,leading,trailing between `;`. Also --b-zero-pads
    #[arg(long, value_name = "PADS", value_parser = lists::zero_pads)]
    pub a_zero_pads: Vec<ZeroPads>,
    #[arg(long, hide = true, value_parser = lists::zero_pads)]
    pub b_zero_pads: Vec<ZeroPads>,
    /// ComplexConjugate, to conjugate A. Also --b-ops, --c-ops and --d-ops
    #[arg(long = "a-ops", value_name = "OPS", value_parser = lists::conjugates)]
    pub conjugate_a: Option<bool>,
    #[arg(long = "b-ops", hide = true, value_parser = lists::conjugates)]
    pub conjugate_b: Option<bool>,
    #[arg(long = "c-ops", hide = true, value_parser = lists::conjugates)]
    pub conjugate_c: Option<bool>,
    #[arg(long = "d-ops", hide = true, value_parser = lists::conjugates)]
    pub conjugate_d: Option<bool>,
    /// Where A starts in its buffer, in elements. Also --offset-b, --offset-c and --offset-d
    #[arg(long, value_name = "N")]
    pub offset_a: Option<usize>,
    #[arg(long, hide = true)]
    pub offset_b: Option<usize>,
    #[arg(long, hide = true)]
    pub offset_c: Option<usize>,
    #[arg(long, hide = true)]
    pub offset_d: Option<usize>,
    /// The type of all tensors [default: Float]
    #[arg(long = "type", value_name = "TYPE")]
    pub data_type: Option<DataType>,
    /// A's type. Also --b-type, --c-type, --d-type, --alpha-type and --beta-type
    #[arg(long, value_name = "TYPE")]
    pub a_type: Option<DataType>,
    #[arg(long, hide = true)]
    pub b_type: Option<DataType>,
    #[arg(long, hide = true)]
    pub c_type: Option<DataType>,
    #[arg(long, hide = true)]
    pub d_type: Option<DataType>,
    #[arg(long, hide = true)]
    pub alpha_type: Option<DataType>,
    #[arg(long, hide = true)]
    pub beta_type: Option<DataType>,
    /// Alpha: a number, Zero, One, Two, NegOne or Random [default: Two]
    #[arg(long, value_name = "MODE", allow_negative_numbers = true)]
    pub init_alpha: Option<Fill>,
    /// Beta, likewise [default: Two]
    #[arg(long, value_name = "MODE", allow_negative_numbers = true)]
    pub init_beta: Option<Fill>,
    /// False places the batches by arrays of pointers [default: true]
    #[arg(long, value_name = "BOOL")]
    pub strided_batched: Option<bool>,
    /// Scale a sum of 16-bit floats before it is rounded
    #[arg(long, value_name = "BOOL")]
    pub high_precision_accumulate: Option<bool>,
    /// Exclude kernels that split a sum between blocks
    #[arg(long, value_name = "BOOL")]
    pub deterministic_mode: Option<bool>,
    /// Make C and D one buffer
    #[arg(long, value_name = "BOOL")]
    pub c_equal_d: Option<bool>,
    /// XFloat32 multiplies f32 with ten bits of mantissa
    #[arg(long, value_name = "TYPE")]
    pub f32_xdl_math_op: Option<DataType>,
    #[arg(long, value_name = "UNIT")]
    pub arithmetic_unit: Option<ArithmeticUnit>,
    #[arg(long, value_name = "LANGUAGE")]
    pub kernel_language: Option<KernelLanguage>,
    #[arg(long, value_name = "METRIC")]
    pub performance_metric: Option<PerformanceMetric>,
    /// Round an 8-bit float D at random
    #[arg(long, value_name = "BOOL")]
    pub stochastic_rounding: Option<bool>,
    /// Multiply f16 as bf16, by truncating it
    #[arg(long, value_name = "BOOL")]
    pub fp16_alt_impl: Option<bool>,
    /// Multiply f16 as bf16, by rounding it
    #[arg(long, value_name = "BOOL")]
    pub fp16_alt_impl_round: Option<bool>,
    /// A convolution's layouts [default: ConvolutionForward_NCHW_KCYX_NCHW]
    #[arg(long, value_name = "NAME")]
    pub convolution_identifier: Option<String>,
    /// Six triples: size, filter, stride, dilation, leading and trailing pad. With no other indices,
    /// the problem size is images,input channels,output channels
    #[arg(long, value_name = "NUMBERS", action = ArgAction::Append, value_parser = lists::numbers::<usize>)]
    pub convolution_problem: Vec<Numbers>,
    /// Check that the contraction is that convolution
    #[arg(long, value_name = "BOOL")]
    pub convolution_vs_contraction: Option<bool>,
}

impl ProblemOptions {
    /// One problem for each problem size.
    pub fn problems(&self) -> Result<Vec<Problem>> {
        ensure!(
            !self.problem_size.is_empty(),
            "there is no problem size: give one, such as -p 128,128,1,128"
        );
        let problem = |(at, sizes)| {
            self.problem(at).map_err(|error| error.at(format!("the problem {sizes:?}")))
        };
        self.problem_size.iter().enumerate().map(problem).collect()
    }

    /// The convolution that the problem at a position must equal, posed on the same buffers.
    pub fn convolution_to_match(&self, at: usize, problem: &Problem) -> Result<Option<Problem>> {
        if self.convolution_vs_contraction != Some(true) {
            return Ok(None);
        }
        let geometry = self.entry(&self.convolution_problem, at, "convolution-problem")?;
        let geometry = geometry.ok_or_else(|| {
            Error::invalid_input("convolution-vs-contraction needs a convolution-problem")
        })?;
        let convolution = match &problem.convolution {
            Some(own) => own.clone(),
            None => Convolution::claimed_for(problem, self.layouts(), geometry)?,
        };
        self.with_arithmetic(convolution.problem(DataType::Float)?).map(Some)
    }

    fn layouts(&self) -> &str {
        self.convolution_identifier.as_deref().unwrap_or("ConvolutionForward_NCHW_KCYX_NCHW")
    }

    fn entry<'a, T>(&self, list: &'a [T], at: usize, option: &str) -> Result<Option<&'a T>> {
        let (given, problems) = (list.len(), self.problem_size.len());
        ensure!(
            given <= 1 || given == problems,
            "{option} is given {given} times: give it once, or once for each of the {problems} sizes"
        );
        Ok(list.get(at).or(list.first()))
    }

    /// The problem's indices and sizes, on packed tensors.
    fn outline(&self, at: usize) -> Result<Problem> {
        let (sizes, float) = (&self.problem_size[at], DataType::Float);
        let indices = Indices {
            free: self.free.clone(),
            batch: self.batch.clone(),
            bound: self.bound.clone(),
        };
        let geometry = self.entry(&self.convolution_problem, at, "convolution-problem")?;
        match (&self.problem_identifier, geometry) {
            (Some(identifier), _) => Problem::from_identifier(identifier, sizes, float),
            _ if indices != Indices::default() => Problem::new(indices, sizes, float),
            (None, Some(geometry)) => {
                let counts = sizes[..].try_into().map_err(|_| {
                    Error::invalid_input(
                        "a convolution's problem size is images,input channels,output channels",
                    )
                })?;
                Convolution::new(self.layouts(), geometry, counts)?.problem(float)
            }
            (None, None) => {
                ensure!(
                    self.convolution_identifier.is_none(),
                    "a convolution needs a convolution-problem"
                );
                Problem::from_identifier(&identifier::of_gemm([false; 2]), sizes, float)
            }
        }
    }

    fn problem(&self, at: usize) -> Result<Problem> {
        let mut problem = self.outline(at)?;
        // One buffer has one layout, whichever of its names the options use.
        let shared = |own: &'_ Vec<Strides>| own.is_empty() && self.c_equal_d == Some(true);
        let c_strides = if shared(&self.c_strides) { &self.d_strides } else { &self.c_strides };
        let d_strides = if shared(&self.d_strides) { &self.c_strides } else { &self.d_strides };
        for (name, lists) in TensorName::ALL.into_iter().zip([
            &self.a_strides,
            &self.b_strides,
            c_strides,
            d_strides,
        ]) {
            if let Some(given) = self.entry(lists, at, &format!("{}-strides", name.buffer()))? {
                let strides =
                    completed(given, &problem.sizes_of(name)).map_err(|error| error.at(name))?;
                problem.tensor_mut(name).strides = strides;
            }
        }
        for (name, lists) in
            [(TensorName::A, &self.a_zero_pads), (TensorName::B, &self.b_zero_pads)]
        {
            if let Some(pads) = self.entry(lists, at, &format!("{}-zero-pads", name.buffer()))? {
                problem.tensor_mut(name).zero_pads = pads.clone();
            }
        }
        self.with_arithmetic(problem)
    }

    /// Adds all that does not depend on the problem's indices.
    fn with_arithmetic(&self, mut problem: Problem) -> Result<Problem> {
        let is_set = |option: Option<bool>| option == Some(true);
        let a = self.a_type.or(self.data_type).unwrap_or(DataType::Float);
        let all = self.data_type.unwrap_or(a);
        let d = self.d_type.or(self.c_type).unwrap_or(if all.is_integer() {
            DataType::Int32
        } else {
            all
        });
        let types = [a, self.b_type.unwrap_or(all), self.c_type.unwrap_or(d), d];
        let shared = self.offset_c.or(self.offset_d).filter(|_| is_set(self.c_equal_d));
        let offsets =
            [self.offset_a, self.offset_b, self.offset_c.or(shared), self.offset_d.or(shared)];
        let conjugates = [self.conjugate_a, self.conjugate_b, self.conjugate_c, self.conjugate_d];
        for (at, name) in TensorName::ALL.into_iter().enumerate() {
            let tensor = problem.tensor_mut(name);
            (tensor.data_type, tensor.offset) = (types[at], offsets[at].unwrap_or(0));
            tensor.conjugate |= is_set(conjugates[at]);
        }
        let coefficient = |data_type: Option<DataType>, fill: Option<Fill>, seed| {
            let data_type = data_type.unwrap_or(d.accumulator());
            let (fill, mut rng) =
                (fill.unwrap_or(Fill::Constant(2.0)), fastrand::Rng::with_seed(seed));
            let mut part = || fill.number(data_type, 1, &mut rng);
            let has_two_parts = data_type.is_complex() && !matches!(fill, Fill::Constant(_));
            Coefficient {
                data_type,
                value: Complex64::new(part(), if has_two_parts { part() } else { 0.0 }),
            }
        };
        let problem = Problem {
            alpha: coefficient(self.alpha_type, self.init_alpha, 1),
            beta: coefficient(self.beta_type.or(self.alpha_type), self.init_beta, 2),
            strided_batched: self.strided_batched != Some(false),
            high_precision_accumulate: is_set(self.high_precision_accumulate),
            c_equals_d: is_set(self.c_equal_d),
            reduces_f32: self.f32_xdl_math_op == Some(DataType::XFloat32),
            fp16_alternate: match is_set(self.fp16_alt_impl_round) {
                true => Some(Rounding::Nearest),
                false => is_set(self.fp16_alt_impl).then_some(Rounding::Truncate),
            },
            stochastic_rounding: is_set(self.stochastic_rounding).then_some(0),
            requirements: self.requirements(),
            ..problem
        };
        problem.check().map(|()| problem)
    }

    /// Adds the options that restrict solutions to a problem from elsewhere. No other may be set.
    pub fn restrict(&self, problem: &mut Problem) -> Result<()> {
        let Self {
            deterministic_mode, arithmetic_unit, kernel_language, performance_metric, ..
        } = *self;
        ensure!(
            *self
                == Self {
                    deterministic_mode,
                    arithmetic_unit,
                    kernel_language,
                    performance_metric,
                    ..Self::default()
                },
            "Tensile's options for types and layouts go with problem sizes, and not with a bench line"
        );
        let own = problem.requirements;
        problem.requirements = Requirements {
            deterministic: deterministic_mode.unwrap_or(own.deterministic),
            performance_metric: performance_metric.unwrap_or(own.performance_metric),
            ..self.requirements()
        };
        Ok(())
    }

    fn requirements(&self) -> Requirements {
        Requirements {
            deterministic: self.deterministic_mode == Some(true),
            arithmetic_unit: self.arithmetic_unit.unwrap_or_default(),
            kernel_language: self.kernel_language.unwrap_or_default(),
            performance_metric: self.performance_metric.unwrap_or_default(),
        }
    }
}

fn completed(given: &[i64], sizes: &[usize]) -> Result<Vec<usize>> {
    ensure!(
        given.len() <= sizes.len() && given.iter().all(|&stride| stride >= -1),
        "the strides {given:?} do not suit its {} indices: each is a distance, or -1 to pack",
        sizes.len()
    );
    let mut packed = 1_usize;
    let stride = |(axis, &size): (usize, &usize)| {
        let stride = given.get(axis).and_then(|&it| usize::try_from(it).ok()).unwrap_or(packed);
        packed = stride.saturating_mul(size);
        stride
    };
    Ok(sizes.iter().enumerate().map(stride).collect())
}

//! The problem of a `rocblas-bench` or `hipblaslt-bench` line.

use clap::ArgAction;

use crate::Result;
use crate::gemm::{
    Activation, Coefficient, Complex64, DataType, Epilogue, PerformanceMetric, Problem, Rounding,
    TensorName, ensure,
};

const DEFAULT_SIZE: usize = 128;

/// The bits of rocBLAS's `--flags`.
const CU_EFFICIENCY: u32 = 2;
const FP16_ALTERNATE: u32 = 4;
const FP16_ALTERNATE_ROUNDING: u32 = 16;
const STOCHASTIC_ROUNDING: u32 = 32;

#[derive(Clone, Debug, Default, PartialEq, clap::Args)]
#[command(
    next_help_heading = "One problem, as rocblas-bench and hipblaslt-bench take it",
    rename_all = "snake_case"
)]
pub struct BenchLine {
    /// The client's name, as it starts a line in a log. The line may also be one quoted argument
    #[arg(value_name = "CLIENT")]
    pub client: Option<String>,
    /// gemm, gemm_batched or gemm_strided_batched, each also with _ex; or matmul
    #[arg(short, long, value_name = "NAME")]
    pub function: Option<String>,
    /// N, T or C. Also --transposeB, and hipBLASLt's --transA and --transB
    #[arg(long = "transposeA", value_name = "N|T|C")]
    pub transpose_a: Option<char>,
    #[arg(long = "transposeB", hide = true)]
    pub transpose_b: Option<char>,
    #[arg(long = "transA", hide = true)]
    pub trans_a: Option<char>,
    #[arg(long = "transB", hide = true)]
    pub trans_b: Option<char>,
    /// D's rows [default: 128]
    #[arg(short, long = "sizem")]
    pub m: Option<usize>,
    /// D's columns [default: 128]
    #[arg(short, long = "sizen")]
    pub n: Option<usize>,
    /// The terms of each sum [default: 128]
    #[arg(short, long = "sizek")]
    pub k: Option<usize>,
    #[arg(long, value_name = "N")]
    pub batch_count: Option<usize>,
    /// A's leading dimension. Also --ldb, --ldc and --ldd
    #[arg(long, value_name = "N")]
    pub lda: Option<usize>,
    #[arg(long, hide = true)]
    pub ldb: Option<usize>,
    #[arg(long, hide = true)]
    pub ldc: Option<usize>,
    #[arg(long, hide = true)]
    pub ldd: Option<usize>,
    /// The distance between A's batches. Also --stride_b, --stride_c and --stride_d
    #[arg(long, value_name = "N")]
    pub stride_a: Option<usize>,
    #[arg(long, hide = true)]
    pub stride_b: Option<usize>,
    #[arg(long, hide = true)]
    pub stride_c: Option<usize>,
    #[arg(long, hide = true)]
    pub stride_d: Option<usize>,
    /// With --alphai for its imaginary part [default: 1]
    #[arg(long, value_name = "X", allow_hyphen_values = true)]
    pub alpha: Option<f64>,
    #[arg(long, hide = true, allow_hyphen_values = true)]
    pub alphai: Option<f64>,
    /// With --betai for its imaginary part [default: 0]
    #[arg(long, value_name = "X", allow_hyphen_values = true)]
    pub beta: Option<f64>,
    #[arg(long, hide = true, allow_hyphen_values = true)]
    pub betai: Option<f64>,
    /// The type of all tensors [default: f32_r, or f16_r for hipBLASLt]
    #[arg(short = 'r', long, value_name = "TYPE")]
    pub precision: Option<DataType>,
    /// A's type. Also --b_type, --c_type, --d_type and --bias_type
    #[arg(long = "a_type", value_name = "TYPE")]
    pub type_of_a: Option<DataType>,
    #[arg(long = "b_type", hide = true)]
    pub type_of_b: Option<DataType>,
    #[arg(long = "c_type", hide = true)]
    pub type_of_c: Option<DataType>,
    #[arg(long = "d_type", hide = true)]
    pub type_of_d: Option<DataType>,
    #[arg(long, hide = true)]
    pub bias_type: Option<String>,
    #[arg(long, alias = "composite_compute_type", value_name = "TYPE", value_parser = DataType::from_compute_name)]
    pub compute_type: Option<DataType>,
    /// 1 multiplies f32 as xf32
    #[arg(long, value_name = "MODE")]
    pub math_mode: Option<u32>,
    /// Bits: 2 CU efficiency, 4 f16 as bf16, 16 with rounding, 32 stochastic rounding
    #[arg(long, value_name = "BITS")]
    pub flags: Option<u32>,
    /// Exclude kernels that split a sum between blocks
    #[arg(long)]
    pub atomics_not_allowed: bool,
    #[arg(long, value_name = "NAME")]
    pub activation_type: Option<Activation>,
    /// Add a vector to each column
    #[arg(long)]
    pub bias_vector: bool,
    /// Scale A by a number in memory. Also --scaleB, --scaleC, --scaleD and --scaleAlpha_vector
    #[arg(long = "scaleA", value_name = "0|1", num_args = 0..=1, default_missing_value = "1")]
    pub scale_a: Option<String>,
    #[arg(long = "scaleB", hide = true, num_args = 0..=1, default_missing_value = "1")]
    pub scale_b: Option<String>,
    #[arg(long = "scaleC", hide = true, num_args = 0..=1, default_missing_value = "1")]
    pub scale_c: Option<String>,
    #[arg(long = "scaleD", hide = true, num_args = 0..=1, default_missing_value = "1")]
    pub scale_d: Option<String>,
    #[arg(long = "scaleAlpha_vector", hide = true)]
    pub alpha_vector: bool,
    /// Make C and D one buffer
    #[arg(long = "c_equal_d")]
    pub is_in_place: bool,
    #[arg(long, hide = true)]
    pub api_method: Option<String>,
    /// What hipwright does not compute.
    #[arg(long = "use_e", aliases = ["gradient", "grouped_gemm", "amaxD", "swizzleA", "swizzleB"], hide = true, action = ArgAction::Count)]
    pub unsupported: u8,
    /// Settings that leave the problem as it is.
    #[arg(long = "algo", hide = true, allow_hyphen_values = true, aliases = [
        "scale_type", "bias_source", "lde", "stride_e", "splitk", "wgm", "rotating", "workspace",
        "aux_type", "activation_arg1", "activation_arg2", "flush_batch_count", "flush_memory_size",
        "skip_slow_solution_ratio", "timing",
    ])]
    pub settings: Vec<String>,
    #[arg(long = "atomics_allowed", hide = true, action = ArgAction::Count, aliases = [
        "any_stride", "use_gpu_timer", "print_kernel_info", "flush", "log_function_name",
        "log_datatype", "outofplace",
    ])]
    pub switches: u8,
}

impl BenchLine {
    /// Whether it is hipBLASLt's, by the client's name or by flags that rocBLAS lacks.
    pub fn is_hipblaslt(&self) -> bool {
        match (&self.client, &self.function) {
            (Some(client), _) => client.contains("hipblaslt"),
            (None, Some(function)) => function == "matmul",
            (None, None) => {
                self.trans_a.or(self.trans_b).is_some()
                    || self.api_method.is_some()
                    || self.bias_vector
            }
        }
    }

    /// The letters for A and B.
    pub fn transposes(&self) -> [char; 2] {
        [self.transpose_a.or(self.trans_a), self.transpose_b.or(self.trans_b)]
            .map(|letter| letter.unwrap_or('N').to_ascii_uppercase())
    }

    pub fn problem(&self) -> Result<Problem> {
        let client = self.client.as_deref().unwrap_or("-bench");
        ensure!(
            client.contains("-bench"),
            "`{}` is not rocblas-bench or hipblaslt-bench",
            client.escape_debug()
        );
        ensure!(
            self.unsupported == 0,
            "auxiliary outputs, gradients, swizzled operands and grouped GEMMs are not offered"
        );
        let (is_batched, strided_batched) = self.batching()?;
        let letters = self.transposes();
        ensure!(
            letters.iter().all(|it| "NTC".contains(*it)),
            "a transpose is N, T or C, not {letters:?}"
        );
        let [m, n, k] = [self.m, self.n, self.k].map(|size| size.unwrap_or(DEFAULT_SIZE));
        let batches = self.batch_count.filter(|_| is_batched).unwrap_or(1);
        let mut problem =
            Problem::gemm(letters.map(|it| it != 'N'), [m, n, batches, k], DataType::Float);
        problem.strided_batched = strided_batched;
        [problem.a.conjugate, problem.b.conjugate] = letters.map(|it| it == 'C');
        self.lay_out(&mut problem)?;
        self.set_arithmetic(&mut problem)?;
        problem.check().map(|()| problem)
    }

    /// Whether the function has batches, and whether strides place them.
    fn batching(&self) -> Result<(bool, bool)> {
        let function = self.function.as_deref().unwrap_or("matmul");
        let plain =
            function.trim_end_matches("_64").trim_end_matches("_ex3").trim_end_matches("_ex");
        ensure!(
            ["gemm", "gemm_batched", "gemm_strided_batched", "matmul"].contains(&plain),
            "the function `{}` is no GEMM: give gemm, gemm_batched or gemm_strided_batched, each \
             also with _ex, or matmul",
            function.escape_debug()
        );
        Ok((plain != "gemm", plain != "gemm_batched"))
    }

    fn lay_out(&self, problem: &mut Problem) -> Result<()> {
        let leading = [self.lda, self.ldb, self.ldc, self.ldd.or(self.ldc)];
        let strides =
            [self.stride_a, self.stride_b, self.stride_c, self.stride_d.or(self.stride_c)];
        for (at, name) in TensorName::ALL.into_iter().enumerate() {
            let sizes = problem.sizes_of(name);
            let default = if self.is_hipblaslt() { sizes[0] } else { sizes[0].max(DEFAULT_SIZE) };
            let leading = leading[at].unwrap_or(default);
            ensure!(
                leading >= sizes[0],
                "ld{} is {leading}, but {name} has {} rows as it is stored",
                name.buffer(),
                sizes[0]
            );
            // A stride of 0 repeats an input. For a result, logs give it only where it is unused.
            let is_written = name == TensorName::D || (name == TensorName::C && self.is_in_place);
            let stride =
                strides[at].filter(|&it| problem.strided_batched && (it > 0 || !is_written));
            problem.tensor_mut(name).strides =
                vec![1, leading, stride.unwrap_or(leading.saturating_mul(sizes[1]))];
        }
        problem.c_equals_d = self.is_in_place;
        Ok(())
    }

    fn set_arithmetic(&self, problem: &mut Problem) -> Result<()> {
        let all = self.precision.unwrap_or(if self.is_hipblaslt() {
            DataType::Half
        } else {
            DataType::Float
        });
        let a = self.type_of_a.unwrap_or(all);
        let result = self.type_of_c.or(self.type_of_d).unwrap_or(if all.is_integer() {
            DataType::Int32
        } else {
            all
        });
        let types = [a, self.type_of_b.unwrap_or(all), result, self.type_of_d.unwrap_or(result)];
        for (name, data_type) in TensorName::ALL.into_iter().zip(types) {
            problem.tensor_mut(name).data_type = data_type;
        }
        let is_hgemm = all == DataType::Half && !self.is_hipblaslt();
        let compute = self.compute_type.unwrap_or(if is_hgemm { all } else { a.accumulator() });
        let data_type = if compute == DataType::XFloat32 { DataType::Float } else { compute };
        let coefficient = |re, im: Option<f64>| Coefficient {
            data_type,
            value: Complex64::new(re, im.unwrap_or(0.0)),
        };
        problem.alpha = coefficient(self.alpha.unwrap_or(1.0), self.alphai);
        problem.beta = coefficient(self.beta.unwrap_or(0.0), self.betai);
        problem.high_precision_accumulate = compute.size() > a.size();
        problem.reduces_f32 = compute == DataType::XFloat32 || self.math_mode == Some(1);

        let has = |bit: u32| self.flags.is_some_and(|flags| flags & bit != 0);
        problem.fp16_alternate = match has(FP16_ALTERNATE_ROUNDING) {
            true => Some(Rounding::Nearest),
            false => has(FP16_ALTERNATE).then_some(Rounding::Truncate),
        };
        problem.stochastic_rounding = has(STOCHASTIC_ROUNDING).then_some(0);
        problem.requirements.deterministic = self.atomics_not_allowed;
        if has(CU_EFFICIENCY) {
            problem.requirements.performance_metric = PerformanceMetric::CuEfficiency;
        }
        problem.epilogue = self.epilogue(types[3])?;
        Ok(())
    }

    fn epilogue(&self, result: DataType) -> Result<Epilogue> {
        let mut scaled = [false; 4];
        for (is_scaled, mode) in
            scaled.iter_mut().zip([&self.scale_a, &self.scale_b, &self.scale_c, &self.scale_d])
        {
            let mode = mode.as_deref().unwrap_or("0");
            ensure!(
                ["0", "1", "s"].contains(&mode),
                "a scale is 0 for none or 1 for a number, not `{mode}`"
            );
            *is_scaled = mode != "0";
        }
        // Logs name a bias type even where there is no bias, and then any word may stand there.
        let bias_type = self.bias_type.as_deref().filter(|&name| name != "default");
        let bias =
            self.bias_vector.then(|| bias_type.map_or(Ok(result), str::parse)).transpose()?;
        let activation = self.activation_type.unwrap_or_default();
        Ok(Epilogue { bias, activation, scaled, alpha_vector: self.alpha_vector })
    }
}

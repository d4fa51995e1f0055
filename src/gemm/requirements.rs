//! What a problem asks of the kernel that solves it.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum ArithmeticUnit {
    #[default]
    #[value(name = "Any")]
    Any,
    /// The matrix units, of any vendor.
    #[value(name = "MFMA")]
    Matrix,
    /// The vector units.
    #[value(name = "VALU")]
    Vector,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "verbatim")]
pub enum KernelLanguage {
    #[default]
    Any,
    /// Kernels that multiply with inline assembly.
    Assembly,
    /// All others.
    Source,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum PerformanceMetric {
    /// The least time.
    #[default]
    #[value(name = "DeviceEfficiency", aliases = ["Auto", "ExperimentalGrid", "ExperimentalDTree"])]
    DeviceEfficiency,
    /// The least time multiplied by the compute units that the kernel occupies.
    #[value(name = "CUEfficiency")]
    CuEfficiency,
}

/// Which solutions are legal for a contraction, and what makes one the best.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Requirements {
    /// Excludes kernels that split a sum between blocks.
    pub deterministic: bool,
    pub arithmetic_unit: ArithmeticUnit,
    pub kernel_language: KernelLanguage,
    pub performance_metric: PerformanceMetric,
}

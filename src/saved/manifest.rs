//! The options of a saved program, as JSON. These types are the format, so that the library's own
//! can change.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::ir::{SizeRange, Symbol};
use crate::onnx::{Extent, ImportOptions};
use crate::target::{CompileOptions, EightBit, Precision, Quantization, Target};
use crate::{Error, Result};

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    release: String,
    target: Option<String>,
    precision: String,
    #[serde(default)]
    eight_bit: Option<String>,
    #[serde(default)]
    int4_weights: bool,
    #[serde(default)]
    ranges: BTreeMap<String, Vec<f32>>,
    offload_copy: bool,
    expected_sizes: BTreeMap<String, i64>,
    input_dims: BTreeMap<String, Vec<Size>>,
    dim_params: BTreeMap<String, Size>,
    default_dim: Option<Size>,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Size {
    Fixed(usize),
    Range { min: usize, max: usize, optimals: Vec<usize> },
}

impl Manifest {
    pub fn new(import: &ImportOptions, target: Option<Target>, options: &CompileOptions) -> Self {
        let sizes = options.expected_sizes.iter();
        Self {
            release: env!("CARGO_PKG_VERSION").into(),
            target: target.map(|target| target.to_string()),
            precision: options.precision.to_string(),
            eight_bit: options.quantization.layers.map(|format| format.to_string()),
            int4_weights: options.quantization.int4_weights,
            ranges: (*options.quantization.ranges).clone(),
            offload_copy: options.offload_copy,
            expected_sizes: sizes.map(|(symbol, &size)| (symbol.name().into(), size)).collect(),
            input_dims: map_values(&import.input_dims, |dims| dims.iter().map(size).collect()),
            dim_params: map_values(&import.dim_params, size),
            default_dim: import.default_dim.as_ref().map(size),
        }
    }

    pub fn import_options(&self) -> Result<ImportOptions> {
        let mut options = ImportOptions {
            default_dim: self.default_dim.as_ref().map(extent).transpose()?,
            ..ImportOptions::default()
        };
        for (name, dims) in &self.input_dims {
            options
                .input_dims
                .insert(name.clone(), dims.iter().map(extent).collect::<Result<_>>()?);
        }
        for (name, size) in &self.dim_params {
            options.dim_params.insert(name.clone(), extent(size)?);
        }
        Ok(options)
    }

    pub fn target(&self) -> Result<Option<Target>> {
        self.target.as_ref().map(|name| self.named(name, Target::ALL)).transpose()
    }

    pub fn compile_options(&self) -> Result<CompileOptions> {
        let sizes = self.expected_sizes.iter();
        Ok(CompileOptions {
            precision: self.named(&self.precision, Precision::ALL)?,
            quantization: Quantization {
                layers: self
                    .eight_bit
                    .as_ref()
                    .map(|it| self.named(it, EightBit::ALL))
                    .transpose()?,
                int4_weights: self.int4_weights,
                ranges: self.ranges.clone().into(),
            },
            offload_copy: self.offload_copy,
            expected_sizes: sizes.map(|(name, &size)| (Symbol::new(name), size)).collect(),
            ..CompileOptions::default()
        })
    }

    fn named<T: ToString>(&self, name: &str, known: impl IntoIterator<Item = T>) -> Result<T> {
        known.into_iter().find(|it| it.to_string() == name).ok_or_else(|| {
            Error::unsupported(format!("the program needs {name:?}, which this release lacks"))
                .help(format!("use hipwright {} or later", self.release.escape_debug()))
        })
    }
}

fn map_values<A, B>(map: &BTreeMap<String, A>, convert: impl Fn(&A) -> B) -> BTreeMap<String, B> {
    map.iter().map(|(name, value)| (name.clone(), convert(value))).collect()
}

fn size(extent: &Extent) -> Size {
    match extent.clone() {
        Extent::Fixed(size) => Size::Fixed(size),
        Extent::Range(SizeRange { min, max, optimals }) => Size::Range { min, max, optimals },
    }
}

fn extent(size: &Size) -> Result<Extent> {
    match *size {
        Size::Fixed(size) => Ok(Extent::Fixed(size)),
        Size::Range { min, max, ref optimals } => Extent::between(min, max, optimals.clone()),
    }
}

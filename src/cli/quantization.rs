//! The flags that quantise a model, and the files that calibrate it.

use std::path::{Path, PathBuf};

use super::inputs::{FOLDER_LAYOUT, read_folder};
use crate::exec::{ParameterMap, calibrate};
use crate::ir::Program;
use crate::target::{CompileOptions, EightBit, Quantization, Ranges, Target};
use crate::{Error, Result, file};

#[derive(clap::Args)]
pub struct QuantizationFlags {
    /// Do matrix products and convolutions with constant weights in 8-bit integers
    #[arg(long, group = "eight_bit", conflicts_with = "reference")]
    int8: bool,
    /// Do them in 8-bit floats
    #[arg(long, group = "eight_bit", conflicts_with = "reference")]
    fp8: bool,
    /// Keep the weights of matrix products in 4 bits
    #[arg(long, conflicts_with = "reference")]
    int4_weights: bool,
    /// Typical inputs for --int8 or --fp8: a folder of NAME.npy or input_N.pb files, or of such
    /// folders [default: each run measures its own values]
    #[arg(long, value_name = "DIR", requires = "eight_bit")]
    calibration: Vec<PathBuf>,
}

impl QuantizationFlags {
    /// What was asked for, without ranges.
    pub fn uncalibrated(&self) -> Quantization {
        let layers = self.int8.then_some(EightBit::Int8).or(self.fp8.then_some(EightBit::Fp8));
        Quantization { layers, int4_weights: self.int4_weights, ..Quantization::default() }
    }

    pub fn calibrates(&self) -> bool {
        !self.calibration.is_empty()
    }

    pub fn calibrate(
        &self,
        program: &Program,
        target: Target,
        options: &CompileOptions,
    ) -> Result<Ranges> {
        let mut folders = Vec::new();
        for folder in &self.calibration {
            let inner: Vec<_> =
                file::entries(folder)?.into_iter().filter(|it| it.is_dir()).collect();
            folders.extend(if inner.is_empty() { vec![folder.clone()] } else { inner });
        }
        // With `--arch` there is no device to run on.
        let target = if target.open(options).is_ok() { target } else { Target::Cpu };
        calibrate(program, target, options, folders.iter().map(|it| read_batch(it, program)))
    }
}

fn read_batch(folder: &Path, program: &Program) -> Result<ParameterMap> {
    let batch = read_folder(folder, program)?;
    if let Some((_, name, _)) = program.main.parameters().find(|it| !batch.contains_key(it.1)) {
        let message = format!("there is no data for the input {name:?}");
        return Err(Error::io(folder, message).help(FOLDER_LAYOUT));
    }
    Ok(batch.into_iter().map(|(name, tensor)| (name, tensor.into())).collect())
}

//! The flags that say which model to load, and at which sizes.

use std::path::PathBuf;

use anyhow::Result;
use hipwright::ir::{Builder, Program, Type};
use hipwright::onnx::{self, Extent, ImportOptions};
use hipwright::{DType, check};

use super::lists;
use super::usage::Misuse;

#[derive(clap::Args)]
pub struct ModelFlags {
    /// The ONNX file. Put it before any flag that takes a list
    #[arg(required_unless_present = "test")]
    model: Option<PathBuf>,
    /// Use a built-in matrix product instead of a file
    #[arg(long, conflicts_with = "model")]
    test: bool,
    /// Accepted for MIGraphX's scripts: files are told apart by their contents
    #[arg(long, aliases = ["migraphx"], hide = true)]
    onnx: bool,
    /// Drop the last N instructions
    #[arg(short = 't', long, value_name = "N")]
    trim: Option<usize>,
    /// Keep only the M instructions before the cut, with their inputs as parameters
    #[arg(short = 's', long, value_name = "M", value_parser = clap::value_parser!(u32).range(1..))]
    trim_size: Option<u32>,
    #[command(flatten)]
    pub sizes: SizeFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sizes (those left unknown stay symbolic)")]
pub struct SizeFlags {
    /// Fix every unknown size at N; for a size that has a range, run at N
    #[arg(long, value_name = "N")]
    pub batch: Option<usize>,
    /// Fix the shapes of inputs: @x 1 3 64 64 @y 1 8
    #[arg(long, num_args = 1.., value_name = "@INPUT SIZE")]
    input_dim: Vec<String>,
    /// Bind sizes that the model names, to a number or a range: @sequence 128
    #[arg(long, num_args = 1.., value_name = "@NAME SIZE")]
    dim_param: Vec<String>,
    /// Give inputs ranges: @x "[{min:1,max:8,optimals:[2]},3,64,64]"
    #[arg(long, num_args = 1.., value_name = "@INPUT LIST", conflicts_with = "input_dim")]
    dyn_input_dim: Vec<String>,
    /// Give every unknown size this range: "{min:1,max:8}"
    #[arg(long, value_name = "RANGE", value_parser = lists::extent)]
    default_dyn_dim: Option<Extent>,
}

impl SizeFlags {
    fn import_options(&self) -> Result<ImportOptions, Misuse> {
        let mut input_dims = lists::named("--input-dim", &self.input_dim, lists::sizes)?;
        let ranges = |words: &[String]| lists::extents(&words.join(" "));
        input_dims.extend(lists::named("--dyn-input-dim", &self.dyn_input_dim, ranges)?);
        let extent = |words: &[String]| lists::extent(&words.join(" "));
        Ok(ImportOptions {
            input_dims,
            dim_params: lists::named("--dim-param", &self.dim_param, extent)?,
            default_dim: self.default_dyn_dim.clone().or(self.batch.map(Extent::Fixed)),
        })
    }
}

impl ModelFlags {
    pub fn load(&self) -> Result<Program> {
        let options = self.sizes.import_options()?;
        let program = match &self.model {
            Some(path) => onnx::load(path, &options)?,
            None => matrix_product()?,
        };
        if (self.trim, self.trim_size) == (None, None) {
            return Ok(program);
        }
        let (length, trim) = (program.main.len(), self.trim.unwrap_or(0));
        if trim >= length {
            return Err(
                Misuse(format!("--trim {trim} leaves none of {length} instructions")).into()
            );
        }
        let end = length - trim;
        let start = self.trim_size.map_or(0, |size| end.saturating_sub(size as usize));
        Ok(check::excerpt(&program, start..end)?)
    }
}

fn matrix_product() -> Result<Program> {
    let b = Builder::new();
    let left = b.parameter("a", Type::new(DType::F32, [4, 5]))?;
    let right = b.parameter("b", Type::new(DType::F32, [5, 3]))?;
    let product = b.matmul(left, right)?;
    Ok(b.finish(vec![product]).into())
}

//! The flags that fix or bound a model's unknown sizes.

use super::lists;
use super::usage::Misuse;
use crate::inputs::{Generator, unknown_sizes};
use crate::ir::{Dim, Program, Sizes, Symbol};
use crate::onnx::{Extent, ImportOptions};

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
    pub fn import_options(&self) -> Result<ImportOptions, Misuse> {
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

    /// For a saved program, whose import has not seen these flags.
    pub fn warn_of_unused(&self, program: &Program) -> Result<(), Misuse> {
        let open = unknown_sizes(&Generator::for_program(program), &Sizes::new());
        if self.batch.is_some() && open.is_empty() {
            tracing::warn!("--batch has no effect: the program was saved with fixed sizes");
        }
        for name in self.import_options()?.dim_params.keys() {
            if !open.contains(&Symbol::new(name)) {
                tracing::warn!("--dim-param has no effect: no size named {name:?} was left open");
            }
        }
        Ok(())
    }

    /// Values for the sizes that import left symbolic: those with a range, and a saved program's.
    pub fn run_sizes(&self, program: &Program) -> Result<Sizes, Misuse> {
        let options = self.import_options()?;
        let symbols = unknown_sizes(&Generator::for_program(program), &Sizes::new());
        let mut given = Vec::new();
        given.extend(
            self.batch.iter().flat_map(|&size| symbols.iter().map(move |it| (it.clone(), size))),
        );
        for (name, extent) in &options.dim_params {
            if let Extent::Fixed(size) = *extent {
                given.push((Symbol::new(name), size));
            }
        }
        for (name, extents) in &options.input_dims {
            let parameter = program.main.parameters().find(|(_, known, _)| known == name);
            let shape = parameter.map(|(_, _, ty)| &ty.shape[..]).unwrap_or_default();
            let fits = |(dim, extent): (&Dim, &Extent)| match (dim.as_symbol(), extent) {
                (Some(symbol), &Extent::Fixed(size)) => {
                    given.push((symbol.clone(), size));
                    true
                }
                (None, &Extent::Fixed(size)) => *dim == Dim::from(size),
                (symbol, Extent::Range(_)) => symbol.is_some(),
            };
            if shape.len() != extents.len() || !shape.iter().zip(extents).all(fits) {
                return Err(Misuse(format!(
                    "the program has no input {name:?} of that shape: `params` lists its inputs, \
                     and compiling the ONNX file again changes their fixed sizes"
                )));
            }
        }
        let in_use = given.into_iter().filter(|(symbol, _)| symbols.contains(symbol));
        Ok(in_use.map(|(symbol, size)| (symbol, size.try_into().unwrap_or(i64::MAX))).collect())
    }
}

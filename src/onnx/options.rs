//! What the caller says about the sizes of a model's inputs.

use std::collections::BTreeMap;

use crate::ir::SizeRange;
use crate::{Error, Result};

/// Sizes that no option mentions stay symbolic, and one compiled program serves all of their values.
#[derive(Clone, Debug, Default)]
pub struct ImportOptions {
    /// Whole shapes, by input name: `--input-dim` and `--dyn-input-dim`.
    pub input_dims: BTreeMap<String, Vec<Extent>>,
    /// The model's named sizes: `--dim-param`.
    pub dim_params: BTreeMap<String, Extent>,
    /// Every other unknown size: `--batch` and `--default-dyn-dim`.
    pub default_dim: Option<Extent>,
}

/// The length of one axis of an input.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Extent {
    Fixed(usize),
    Range(SizeRange),
}

impl Extent {
    /// A range that has been checked, or the one size in it.
    pub fn between(min: usize, max: usize, optimals: Vec<usize>) -> Result<Self> {
        let message = match optimals.iter().find(|size| !(min..=max).contains(size)) {
            _ if min == max => return Ok(Self::Fixed(min)),
            _ if min > max => format!("min {min} exceeds max {max}"),
            Some(size) => format!("the optimal size {size} is not in {min} to {max}"),
            None => return Ok(Self::Range(SizeRange { min, max, optimals })),
        };
        Err(Error::invalid_input(message))
    }
}

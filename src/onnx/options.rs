//! What the caller says about the sizes of a model's inputs.

use std::collections::BTreeMap;

use crate::ir::SizeRange;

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

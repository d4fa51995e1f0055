//! The types of values.

use std::fmt;

use super::{Dim, Sizes};
use crate::{DType, Result, Tensor};

pub type Shape = Vec<Dim>;

/// Builds a shape from numbers or dimensions.
pub fn shape<T: Into<Dim>>(dims: impl IntoIterator<Item = T>) -> Shape {
    dims.into_iter().map(Into::into).collect()
}

/// The element strides of a dense row-major tensor.
pub fn row_major_strides(shape: &[Dim]) -> Vec<Dim> {
    (0..shape.len()).map(|axis| Dim::product(&shape[axis + 1..])).collect()
}

/// An element type and a shape. Layout is not part of a type: planning chooses it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Type {
    pub dtype: DType,
    pub shape: Shape,
}

impl Type {
    pub fn new<T: Into<Dim>>(dtype: DType, dims: impl IntoIterator<Item = T>) -> Self {
        Self { dtype, shape: shape(dims) }
    }

    pub fn of(tensor: &Tensor) -> Self {
        Self::new(tensor.dtype(), tensor.shape().iter().copied())
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    pub fn elements(&self) -> Dim {
        Dim::product(&self.shape)
    }

    /// The shape in a run with these sizes.
    pub fn evaluate(&self, sizes: &Sizes) -> Result<Vec<usize>> {
        self.shape.iter().map(|dim| dim.evaluate_extent(sizes)).collect()
    }

    /// The shape, if it holds no symbol.
    pub fn static_shape(&self) -> Option<Vec<usize>> {
        self.shape.iter().map(|dim| usize::try_from(dim.constant()?).ok()).collect()
    }
}

/// MIGraphX's form: `type, {lengths}, {strides}`.
impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |dims: &[Dim]| dims.iter().map(Dim::to_string).collect::<Vec<_>>().join(", ");
        write!(
            f,
            "{}, {{{}}}, {{{}}}",
            self.dtype,
            list(&self.shape),
            list(&row_major_strides(&self.shape))
        )
    }
}

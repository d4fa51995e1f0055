//! The primitives. A target needs only these, so every operator works on every target.

use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

use super::{Dim, Module, Shape, Symbol, Type};
use crate::tensor::Scalar;
use crate::{DType, Tensor};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    Parameter {
        name: String,
        ty: Type,
    },
    Literal(Tensor),
    /// A symbolic size as an i64 scalar.
    Size(Dim),
    /// `0, 1, ..` as an i64 vector of this length.
    Iota(Dim),

    /// The same elements in row-major order under another shape.
    Reshape(Shape),
    /// Result axis `i` is input axis `axes[i]`.
    Permute(Vec<usize>),
    /// Stretches axes of length 1. The rank stays.
    Broadcast(Shape),
    /// One range per axis, each within the input.
    Slice(Vec<Range>),

    /// Adds elements before and after each axis. Amounts are not negative.
    Pad {
        amounts: Vec<(Dim, Dim)>,
        fill: Scalar,
    },
    Concat {
        axis: usize,
    },
    /// All inputs have one shape.
    Pointwise(ScalarOp),
    /// Reduced axes, which are sorted, stay with length 1. 16-bit floats accumulate in f32.
    Reduce {
        kind: ReduceKind,
        axes: Vec<usize>,
    },
    /// An inclusive running reduction from the start of an axis.
    Scan {
        kind: ReduceKind,
        axis: usize,
    },
    /// Reduces sliding windows over the last `window.len()` axes. Padding holds the identity.
    Window {
        kind: ReduceKind,
        window: Vec<usize>,
        sliding: Vec<Sliding>,
    },
    /// `[batch.., m, k]` times `[batch.., k, n]`, both of one type.
    ///
    /// 16-bit floats accumulate in f32, 8-bit floats accumulate in and give f32, and 8-bit integers
    /// accumulate in and give i32.
    Dot,
    /// A composite: `x [.., k]` times weights `[k, n]` of 4 bits, each `(code - zero) * scale`.
    ///
    /// Inputs: `x`; u8 codes `[n, blocks, k / blocks / 2]`, two to a byte and the lower first; scales
    /// `[n, blocks]` of `x`'s type; and optionally u8 zero points of that shape, which are otherwise 8.
    PackedDot,
    /// Cross-correlates `[n, c, spatial..]` with `[out, c / groups, window..]`. Types are as for `Dot`.
    ///
    /// A third input, a bool for each weight, marks *gaps*: zeros that only fill the weights up. Their
    /// terms are left out, so that no NaN or infinity comes through them.
    Convolution {
        sliding: Vec<Sliding>,
        groups: usize,
    },
    /// `data[.., i0, i1, .., ..]` as in NumPy: the inputs after the data are i64 or i32 tensors of
    /// one shape, which index consecutive axes from `axis`. Negative indices count from the end.
    Gather {
        axis: usize,
    },
    /// The inverse of `Gather`, on a copy of the data. Inputs: data, updates, then the indices.
    /// Updates apply in row-major order; without `combine`, the last one for a place wins.
    Scatter {
        axis: usize,
        combine: Option<ReduceKind>,
    },
    /// A scatter in which each line of the last axis has its own updates. Inputs: data `[.., n]`, then
    /// updates and indices `[.., m]`.
    ScatterAlong {
        combine: Option<ReduceKind>,
    },
    /// The first `count` of a stable sort in which NaN is greatest: the values and their i64 positions.
    Sort {
        axis: usize,
        descending: bool,
        count: Dim,
    },
    /// The i64 coordinates `[rank, count]` of the true elements, of which there must be `count`.
    NonZero {
        count: Dim,
    },
    /// Non-maximum suppression. Inputs, all f32: boxes `[images, n, 4]` as their lower and then their
    /// upper corners, ranks `[images, classes, n]`, and a scalar limit.
    ///
    /// Each class takes the boxes by rising rank, but none whose rank is NaN. It picks those whose
    /// intersection over union with each earlier pick is within the limit. The i64 result
    /// `[images, classes, count]` has the first picks' positions, and then -1.
    Suppress {
        count: Dim,
    },
    /// Binds one symbol to each element of its i64 input, and passes the input on.
    BindSizes(Vec<Symbol>),

    /// A composite: `softmax(scale * q k^T + bias) v` over inputs `q [batch.., m, d]`,
    /// `k [batch.., n, d]`, `v [batch.., n, e]` and, optionally, `bias [batch.., m, n]`, all of one
    /// float type. With `zero_empty_rows`, a row whose softmax is NaN has weights of zero.
    Attention {
        scale: Scalar,
        zero_empty_rows: bool,
    },

    /// Inputs: a boolean scalar, then the arguments of either branch.
    /// Symbols in `results` that have no value yet are bound from the results' shapes.
    If {
        then: Submodule,
        otherwise: Submodule,
        results: Vec<Type>,
    },
    /// Inputs: an i64 trip limit, a boolean, `carried` initial values, then captured values.
    ///
    /// The body takes the i64 iteration, the boolean, the carried and the captured values. It gives
    /// the next boolean, the next carried values, and values to stack along a new first axis.
    /// Results: the last carried values, then the stacks. Symbols are bound as for `If`.
    Loop {
        body: Submodule,
        carried: usize,
        results: Vec<Type>,
    },

    CopyToDevice,
    CopyToHost,
}

impl Op {
    /// Whether the result only rearranges its input, and so needs no memory of its own.
    pub fn is_view(&self) -> bool {
        matches!(self, Self::Reshape(_) | Self::Permute(_) | Self::Broadcast(_) | Self::Slice(_))
    }

    /// The operation with each of its sub-modules replaced.
    pub fn map_submodules(
        &self,
        mut map: impl FnMut(&Submodule) -> crate::Result<Module>,
    ) -> crate::Result<Self> {
        let mut op = self.clone();
        match &mut op {
            Self::If { then, otherwise, .. } => {
                (*then, *otherwise) = (map(then)?.into(), map(otherwise)?.into());
            }
            Self::Loop { body, .. } => *body = map(body)?.into(),
            _ => {}
        }
        Ok(op)
    }

    /// Whether running this may give symbols their values. Later instructions then depend on it
    /// through their types, so it keeps its place in the module even when no result is read.
    pub fn binds_sizes(&self) -> bool {
        matches!(self, Self::BindSizes(_) | Self::If { .. } | Self::Loop { .. })
    }
}

/// The elements `start, start + step, ..` of one axis, `length` in all. The step may be negative.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Range {
    pub start: Dim,
    pub step: i64,
    pub length: Dim,
}

impl Range {
    pub fn new(start: impl Into<Dim>, length: impl Into<Dim>) -> Self {
        Self { start: start.into(), step: 1, length: length.into() }
    }
}

/// How a window moves along one axis: output `o` and tap `t` read `o * stride + t * dilation - before`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Sliding {
    pub stride: usize,
    pub dilation: usize,
    pub before: Dim,
    pub after: Dim,
}

impl Sliding {
    /// How many places a window has on an axis.
    pub fn positions(&self, input: &Dim, window: &Dim) -> Dim {
        let span = (window - 1) * self.dilation + 1;
        (input + &self.before + &self.after - span).floor_div(self.stride) + 1
    }
}

/// On booleans `Max` is "any" and `Min` is "all". `Max` and `Min` give NaN if they meet one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ReduceKind {
    Sum,
    Product,
    Max,
    Min,
}

impl ReduceKind {
    pub fn identity(self, dtype: DType) -> Scalar {
        match self {
            Self::Sum => Scalar::from_i128(dtype, 0),
            Self::Product => Scalar::from_i128(dtype, 1),
            Self::Max => Scalar::lowest(dtype),
            Self::Min => Scalar::highest(dtype),
        }
    }

    pub fn combiner(self) -> ScalarOp {
        match self {
            Self::Sum => ScalarOp::Add,
            Self::Product => ScalarOp::Mul,
            Self::Max => ScalarOp::Max,
            Self::Min => ScalarOp::Min,
        }
    }
}

/// An operation on single elements. Operands share one type, apart from `Select`'s condition.
/// Integer arithmetic wraps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ScalarOp {
    Neg,
    Abs,
    /// Logical on booleans and bitwise on integers, as are `And`, `Or` and `Xor`.
    Not,

    Floor,
    Ceil,
    /// Halves go to the even neighbour.
    Round,
    Sqrt,
    Exp,
    Expm1,
    Log,
    Log1p,
    Sin,
    Cos,
    Tan,
    Asin,
    Acos,
    Atan,
    Sinh,
    Cosh,
    Tanh,
    Asinh,
    Acosh,
    Atanh,
    Erf,
    Sigmoid,
    /// `x / 2 * (1 + erf(x / sqrt(2)))`
    Gelu,

    Add,
    Sub,
    Mul,
    /// Integers truncate toward zero, and division by zero gives zero.
    Div,
    /// Takes the sign of the dividend. An integer remainder by zero is zero.
    Rem,
    /// For integers, a negative exponent gives the truncated result.
    Pow,
    /// Gives NaN if either operand is NaN, as does `Max`.
    Min,
    Max,
    And,
    Or,
    Xor,
    /// A count past the width, or negative, shifts every bit out; `ShiftRight` keeps the sign.
    ShiftLeft,
    ShiftRight,

    Equal,
    Less,
    LessEqual,

    /// `condition ? a : b`
    Select,
    /// Converts as [`crate::tensor::Element`] does.
    Cast(DType),
    /// Reads the bits as another type of the same size.
    Bitcast(DType),
}

impl ScalarOp {
    pub fn arity(self) -> usize {
        use ScalarOp::*;
        match self {
            Select => 3,
            Add | Sub | Mul | Div | Rem | Pow | Min | Max | And | Or | Xor | ShiftLeft
            | ShiftRight => 2,
            Equal | Less | LessEqual => 2,
            _ => 1,
        }
    }

    /// Whether the operation is defined on operands of this type.
    pub fn accepts(self, dtype: DType) -> bool {
        use ScalarOp::*;
        match self {
            Min | Max | Equal | Less | LessEqual | Select | Cast(_) => true,
            Bitcast(to) => to.size() == dtype.size(),
            Not | And | Or | Xor => !dtype.is_float(),
            ShiftLeft | ShiftRight => dtype.is_integer(),
            Neg | Abs | Add | Sub | Mul | Div | Rem | Pow => dtype != DType::Bool,
            _ => dtype.is_float(),
        }
    }

    /// The result's type, given that of the last operand.
    pub fn result(self, operand: DType) -> DType {
        match self {
            Self::Equal | Self::Less | Self::LessEqual => DType::Bool,
            Self::Cast(to) | Self::Bitcast(to) => to,
            _ => operand,
        }
    }

    /// Whether it takes about one machine instruction, so that computing it twice is cheap.
    pub fn is_cheap(self) -> bool {
        use ScalarOp::*;
        match self {
            Div | Rem | Pow => false,
            Neg | Abs | Not | Floor | Ceil | Round | Cast(_) | Bitcast(_) => true,
            _ => self.arity() > 1,
        }
    }

    /// A lower-case name, without the target type of a conversion.
    pub fn name(self) -> String {
        match self {
            Self::Cast(_) => "convert".into(),
            Self::Bitcast(_) => "bitcast".into(),
            Self::ShiftLeft => "shift_left".into(),
            Self::ShiftRight => "shift_right".into(),
            Self::LessEqual => "less_equal".into(),
            other => format!("{other:?}").to_lowercase(),
        }
    }
}

/// A module inside an instruction. It sees its parameters and the enclosing symbols, and nothing
/// else. Two are equal only if they are the same module.
#[derive(Clone, Debug)]
pub struct Submodule(Arc<Module>);

impl From<Module> for Submodule {
    fn from(module: Module) -> Self {
        Self(Arc::new(module))
    }
}

impl Deref for Submodule {
    type Target = Module;
    fn deref(&self) -> &Module {
        &self.0
    }
}

impl PartialEq for Submodule {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Submodule {}

impl Hash for Submodule {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

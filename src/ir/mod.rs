//! The program graph: a few primitives, with element types and symbolic shapes.

mod axes;
mod builder;
mod codes;
mod contraction;
mod dim;
mod formulas;
mod infer;
mod minifloat;
mod module;
mod op;
mod print;
mod program;
mod types;

pub use builder::Builder;
pub use codes::Codes;
pub use contraction::{BatchIndex, BoundIndex, FreeIndex, Indices};
pub use dim::{Atom, Dim, SYMBOL_LIMIT, Sizes, Symbol, Term};
pub use formulas::{IntoValue, Operand, broadcast_shapes};
pub use infer::infer;
pub use module::{Assumption, Instruction, Module, NodeId, Origins, Value};
pub use op::{Op, Range, ReduceKind, ScalarOp, Sliding, Submodule};
pub use program::{Findings, Metadata, Pending, Port, Ports, Program, SizeRange, Source};
pub use types::{Shape, Type, row_major_strides, shape};

//! What an ONNX name stands for during import.

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

use crate::ir::Value;
use crate::tensor::Narrow;
use crate::{Error, Result};

/// Sequences and optionals exist only here: programs see the tensors inside them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Item {
    Tensor(Value, Option<Narrow>),
    Sequence(Vec<Item>),
    /// An optional without an element, or an omitted input. One with an element is that element.
    Absent,
}

/// The items that a graph can see.
/// It is freed in the order in which it was filled, which leaves the heap in order for the passes.
pub type Names = IndexMap<String, Item, FxBuildHasher>;

impl From<Value> for Item {
    fn from(value: Value) -> Self {
        Self::Tensor(value, None)
    }
}

impl Item {
    pub fn tensor(&self) -> Result<(Value, Option<Narrow>)> {
        match self {
            &Self::Tensor(value, narrow) => Ok((value, narrow)),
            Self::Sequence(_) => Err(Error::invalid_model("expected a tensor, found a sequence")),
            Self::Absent => Err(Error::invalid_model("expected a tensor, found nothing")),
        }
    }

    pub fn value(&self) -> Result<Value> {
        Ok(self.tensor()?.0)
    }

    /// The tensors inside, in order.
    pub fn values(&self) -> Vec<Value> {
        match self {
            &Self::Tensor(value, _) => vec![value],
            Self::Sequence(items) => items.iter().flat_map(Self::values).collect(),
            Self::Absent => Vec::new(),
        }
    }

    /// The same structure around other tensors.
    pub fn map(&self, replace: &mut dyn FnMut(Value) -> Result<Value>) -> Result<Self> {
        Ok(match self {
            &Self::Tensor(value, narrow) => Self::Tensor(replace(value)?, narrow),
            Self::Sequence(items) => {
                Self::Sequence(items.iter().map(|item| item.map(replace)).collect::<Result<_>>()?)
            }
            Self::Absent => Self::Absent,
        })
    }

    /// The same structure around `values`, which are as many as its own.
    pub fn with_values(&self, values: Vec<Value>) -> Result<Self> {
        let mut values = values.into_iter();
        self.map(&mut |_| {
            values.next().ok_or_else(|| Error::internal("too few values for a structure"))
        })
    }

    /// The elements of a sequence, or else the item alone.
    pub fn into_list(self) -> Vec<Self> {
        match self {
            Self::Sequence(items) => items,
            other => vec![other],
        }
    }

    /// Whether both are the same structure around tensors of the same formats.
    pub fn is_like(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Tensor(_, a), Self::Tensor(_, b)) => a == b,
            (Self::Sequence(a), Self::Sequence(b)) => {
                a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a.is_like(b))
            }
            (Self::Absent, Self::Absent) => true,
            _ => false,
        }
    }
}

//! One ONNX node, as its lowering sees it.

use super::element::ElementType;
use super::frame::Frame;
use super::item::{Item, Names};
use super::proto::{AttributeProto, GraphProto, NodeProto};
use super::scope::Scope;
use crate::error::require;
use crate::ir::{Dim, Value};
use crate::tensor::Scalar;
use crate::{DType, Error, Result};

pub struct Node<'a, 'm> {
    pub proto: &'a NodeProto,
    pub scope: &'a Scope<'a, 'm>,
    pub frame: &'a Frame<'a>,
    /// What subgraphs may capture.
    pub names: &'a Names,
    pub inputs: Vec<Item>,
    /// The version of the operator's domain.
    pub opset: i64,
}

impl Node<'_, '_> {
    pub fn item(&self, position: usize) -> &Item {
        self.inputs.get(position).unwrap_or(&Item::Absent)
    }

    pub fn input(&self, position: usize) -> Result<Value> {
        self.item(position).value().map_err(|error| error.at(format!("input {position}")))
    }

    pub fn optional(&self, position: usize) -> Option<Value> {
        self.item(position).value().ok()
    }

    /// The first `N` inputs.
    pub fn first<const N: usize>(&self) -> Result<[Value; N]> {
        let mut values = [self.input(0)?; N];
        for (position, value) in values.iter_mut().enumerate() {
            *value = self.input(position)?;
        }
        Ok(values)
    }

    /// Every input; there must be at least one.
    pub fn all(&self) -> Result<Vec<Value>> {
        (0..self.inputs.len().max(1)).map(|position| self.input(position)).collect()
    }

    pub fn element_type(&self, position: usize) -> Result<ElementType> {
        let (value, narrow) = self.item(position).tensor()?;
        Ok(ElementType::new(self.scope.builder.dtype(value), narrow))
    }

    /// The shape of a value that must have `N` axes.
    pub fn dims<const N: usize>(&self, value: Value) -> Result<[Dim; N]> {
        self.scope.builder.shape(value).try_into().map_err(|shape| {
            Error::invalid_model(format!(
                "expected a tensor of rank {N}, found the shape {shape:?}"
            ))
        })
    }

    /// The one element of an input, which is demanded.
    pub fn scalar(&self, position: usize) -> Result<Option<Scalar>> {
        let Some(value) = self.optional(position) else { return Ok(None) };
        let tensor = self.scope.demand(value)?;
        require!(
            tensor.len() == 1,
            "input {position} has the shape {:?}, not one element",
            tensor.shape()
        );
        Ok(Some(tensor.get(0)))
    }

    /// A list that is an attribute in early opsets and a demanded input in later ones.
    pub fn list(&self, name: &str, position: usize) -> Result<Option<Vec<i64>>> {
        match self.optional(position) {
            Some(value) => self.scope.demand_integers(value).map(Some),
            None => Ok(self.ints(name).map(<[i64]>::to_vec)),
        }
    }

    /// The same as a tensor, for lists that need not be known.
    pub fn list_value(&self, name: &str, position: usize) -> Result<Value> {
        match self.ints(name) {
            Some(list) => self.scope.vector(&crate::ir::shape(list.iter().copied())),
            None => self.input(position),
        }
    }

    pub fn wants_output(&self, position: usize) -> bool {
        self.proto.output.get(position).is_some_and(|name| !name.is_empty())
    }

    pub fn attribute(&self, name: &str) -> Option<&AttributeProto> {
        self.proto.attribute.iter().find(|attribute| attribute.name == name)
    }

    pub fn required(&self, name: &str) -> Result<&AttributeProto> {
        self.attribute(name)
            .ok_or_else(|| Error::invalid_model(format!("the attribute `{name}` is missing")))
    }

    pub fn int(&self, name: &str, default: i64) -> i64 {
        let value = |found: &AttributeProto| found.i.or(found.f.map(|f| f as i64)).unwrap_or(0);
        self.attribute(name).map_or(default, value)
    }

    pub fn flag(&self, name: &str) -> bool {
        self.int(name, 0) != 0
    }

    /// An attribute that counts something. Without a default it is required.
    pub fn count(&self, name: &str, default: Option<usize>) -> Result<usize> {
        if let (None, Some(default)) = (self.attribute(name), default) {
            return Ok(default);
        }
        positive(name, self.required(name)?.i.unwrap_or(0))
    }

    pub fn float(&self, name: &str, default: f64) -> f64 {
        let value = |found: &AttributeProto| found.f.or(found.i.map(|i| i as f32)).unwrap_or(0.0);
        self.attribute(name).map_or(default, |found| value(found).into())
    }

    pub fn ints(&self, name: &str) -> Option<&[i64]> {
        self.attribute(name).map(|found| &found.ints[..])
    }

    /// A list of `length` counts, which are all 1 by default.
    pub fn counts(&self, name: &str, length: usize) -> Result<Vec<usize>> {
        let Some(list) = self.ints(name).filter(|list| !list.is_empty()) else {
            return Ok(vec![1; length]);
        };
        require!(list.len() == length, "`{name}` is {list:?}, but {length} values are needed");
        list.iter().map(|&count| positive(name, count)).collect()
    }

    pub fn text<'s>(&'s self, name: &str, default: &'s str) -> &'s str {
        self.attribute(name).map_or(default, |found| str::from_utf8(&found.s).unwrap_or("\u{fffd}"))
    }

    /// The error for a text attribute with a value that its operator does not define.
    pub fn unknown(&self, name: &str) -> Error {
        Error::invalid_model(format!("`{name}` cannot be {:?}", self.text(name, "")))
    }

    /// An attribute that holds an element type which can be computed in. 0 stands for the default.
    pub fn dtype(&self, name: &str, default: DType) -> Result<DType> {
        match self.int(name, 0) {
            0 => Ok(default),
            code => match ElementType::from_code(code)? {
                ElementType::Plain(dtype) => Ok(dtype),
                ElementType::Narrow(narrow) => {
                    Err(Error::invalid_model(format!("`{name}` cannot be {narrow:?}")))
                }
            },
        }
    }

    pub fn graph(&self, name: &str) -> Result<&GraphProto> {
        let graph = self.required(name)?.g.as_deref();
        graph.ok_or_else(|| Error::invalid_model(format!("the attribute `{name}` is not a graph")))
    }

    /// The attribute `axis`, as an axis of `value`.
    pub fn axis(&self, default: i64, value: Value) -> Result<usize> {
        axis(self.int("axis", default), self.scope.builder.rank(value))
    }
}

/// Attributes stay below 2^31, so that the product of two cannot overflow.
fn positive(name: &str, count: i64) -> Result<usize> {
    require!(
        (1..1 << 31).contains(&count),
        "`{name}` must be positive and below 2^31, not {count}"
    );
    Ok(count as usize)
}

/// An axis that may count from the end.
pub fn axis(axis: i64, rank: usize) -> Result<usize> {
    let rank = rank as i64;
    require!((-rank..rank).contains(&axis), "the axis {axis} is out of range for rank {rank}");
    Ok(axis.rem_euclid(rank) as usize)
}

pub fn axes(axes: &[i64], rank: usize) -> Result<Vec<usize>> {
    axes.iter().map(|&each| axis(each, rank)).collect()
}

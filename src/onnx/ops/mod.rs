//! The operators, by family. Each family's table is its part of the registry.

mod activation;
mod attention;
mod constant;
mod contrib_attention;
mod control;
mod conv_transpose;
mod convert;
mod convolution;
mod detection;
mod einsum;
mod elementwise;
mod features;
mod gguf;
mod indexing;
mod legacy;
mod loss;
mod matrix;
mod normalization;
mod packing;
mod pad;
mod pooling;
mod quantize;
mod quantized_products;
mod quantized_wrappers;
mod random;
mod recurrent;
mod reduction;
mod reshape;
mod resize;
mod sampling;
mod sequence;
mod signal;
mod slice;
mod sorting;
mod state_space;
mod window;

use std::sync::LazyLock;

use rustc_hash::FxHashMap;

use super::item::Item;
use super::node::Node;
use super::proto::{NodeProto, domain};
use crate::ir::{Builder, Value};
use crate::{Error, Result};
use Lowering::{Items, Many, One};

/// How an operator becomes primitives.
#[derive(Clone, Copy)]
pub enum Lowering {
    One(fn(&Builder, &Node) -> Result<Value>),
    Many(fn(&Builder, &Node) -> Result<Vec<Value>>),
    /// For operators that handle sequences or narrow formats themselves.
    Items(fn(&Builder, &Node) -> Result<Vec<Item>>),
}

/// Operators by name; those outside the standard domain have their domain in front.
type Table = &'static [(&'static str, Lowering)];

const FAMILIES: &[Table] = &[
    activation::OPERATORS,
    attention::OPERATORS,
    constant::OPERATORS,
    contrib_attention::OPERATORS,
    control::OPERATORS,
    conv_transpose::OPERATORS,
    convert::OPERATORS,
    convolution::OPERATORS,
    detection::OPERATORS,
    einsum::OPERATORS,
    elementwise::OPERATORS,
    features::OPERATORS,
    gguf::OPERATORS,
    indexing::OPERATORS,
    legacy::OPERATORS,
    loss::OPERATORS,
    matrix::OPERATORS,
    normalization::OPERATORS,
    packing::OPERATORS,
    pad::OPERATORS,
    pooling::OPERATORS,
    quantize::OPERATORS,
    quantized_products::OPERATORS,
    quantized_wrappers::OPERATORS,
    random::OPERATORS,
    recurrent::OPERATORS,
    reduction::OPERATORS,
    reshape::OPERATORS,
    resize::OPERATORS,
    sampling::OPERATORS,
    sequence::OPERATORS,
    signal::OPERATORS,
    slice::OPERATORS,
    sorting::OPERATORS,
    state_space::OPERATORS,
];

static REGISTRY: LazyLock<FxHashMap<&str, Lowering>> =
    LazyLock::new(|| FAMILIES.iter().copied().flatten().copied().collect());

/// The names of the supported operators, sorted. Those outside the standard have their domain in front.
pub fn operators() -> Vec<&'static str> {
    let mut names: Vec<_> = REGISTRY.keys().copied().collect();
    names.sort_unstable();
    names
}

pub fn qualified_name(node: &NodeProto) -> String {
    match domain(&node.domain) {
        "" => node.op_type.clone(),
        domain => format!("{domain}.{}", node.op_type),
    }
}

pub fn find(node: &NodeProto) -> Option<Lowering> {
    REGISTRY.get(qualified_name(node).as_str()).copied()
}

pub fn lower(node: &Node) -> Result<Vec<Item>> {
    let b = &node.scope.builder;
    let values = match find(node.proto).ok_or_else(|| Error::unsupported("unsupported operator"))? {
        One(lower) => vec![lower(b, node)?],
        Many(lower) => lower(b, node)?,
        Items(lower) => return lower(b, node),
    };
    // All other operators that accept a narrow format only move its elements.
    let narrow = node.inputs.iter().find_map(|input| input.tensor().ok()?.1);
    let item =
        |value| Item::Tensor(value, narrow.filter(|narrow| narrow.storage() == b.dtype(value)));
    Ok(values.into_iter().map(item).collect())
}

//! The program graph.

use std::sync::Arc;

use petgraph::Direction;
use petgraph::graph::{DiGraph, NodeIndex};

use super::{Dim, Op, Sizes, Type, infer};
use crate::{Error, Result, Tensor};

/// Names an instruction of one module. Ids ascend in an order in which the module can run.
pub type NodeId = NodeIndex<u32>;

/// One result of an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value {
    pub node: NodeId,
    pub result: usize,
}

impl From<NodeId> for Value {
    fn from(node: NodeId) -> Self {
        Self { node, result: 0 }
    }
}

/// The names of the ONNX nodes that an instruction came from, for errors and reports.
pub type Origins = Arc<[Arc<str>]>;

#[derive(Clone, Debug)]
pub struct Instruction {
    pub op: Op,
    pub inputs: Vec<Value>,
    /// One for each result. Neighbours share equal ones, so that a large module stays in the cache.
    pub types: Arc<[Type]>,
    pub origins: Origins,
}

/// Two sizes that a module takes to be equal without proof. Each run checks them.
#[derive(Clone, Debug)]
pub struct Assumption {
    pub left: Dim,
    pub right: Dim,
    pub origins: Origins,
}

impl Assumption {
    /// Whether the assumption holds, or `None` while one of its symbols has no value.
    pub fn holds(&self, sizes: &Sizes) -> Option<bool> {
        Some(self.left.evaluate(sizes).ok()? == self.right.evaluate(sizes).ok()?)
    }
}

/// A function from parameters to outputs. It is immutable: a pass builds a new one.
#[derive(Clone, Debug, Default)]
pub struct Module {
    /// An edge runs from each input of an instruction to it, once for each time that it is listed.
    pub(super) graph: DiGraph<Instruction, ()>,
    pub(super) parameters: Vec<NodeId>,
    pub(super) outputs: Vec<Value>,
    pub(super) assumptions: Vec<Assumption>,
}

impl Module {
    /// The number of instructions.
    pub fn len(&self) -> usize {
        self.graph.node_count()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The instructions, each after those that it depends on.
    pub fn instructions(&self) -> impl DoubleEndedIterator<Item = (NodeId, &Instruction)> {
        self.graph.node_indices().map(|node| (node, &self.graph[node]))
    }

    /// Each parameter's value, name and type, in order.
    pub fn parameters(&self) -> impl ExactSizeIterator<Item = (Value, &str, &Type)> {
        self.parameters.iter().map(|&node| match &self.graph[node].op {
            Op::Parameter { name, ty } => (node.into(), name.as_str(), ty),
            _ => unreachable!("only parameters are listed"),
        })
    }

    pub fn outputs(&self) -> &[Value] {
        &self.outputs
    }

    pub fn assumptions(&self) -> &[Assumption] {
        &self.assumptions
    }

    pub fn ty(&self, value: Value) -> &Type {
        &self.graph[value.node].types[value.result]
    }

    /// The instructions that read a result of `node`, once for each reading. Outputs do not count.
    pub fn users(&self, node: NodeId) -> impl Iterator<Item = NodeId> {
        self.graph.neighbors_directed(node, Direction::Outgoing)
    }

    pub fn literal(&self, value: Value) -> Option<&Tensor> {
        match &self.graph[value.node].op {
            Op::Literal(tensor) => Some(tensor),
            _ => None,
        }
    }

    /// Checks the order and the types of all instructions, those of sub-modules included.
    pub fn validate(&self) -> Result<()> {
        let defined = |value: &Value, before: usize| {
            value.node.index() < before && value.result < self.graph[value.node].types.len()
        };
        for (node, instruction) in self.instructions() {
            let place = format!("@{}", node.index());
            if !instruction.inputs.iter().all(|input| defined(input, node.index())) {
                return Err(
                    Error::invalid_model("an input is not defined before its use").at(place)
                );
            }
            let inputs: Vec<_> = instruction.inputs.iter().map(|&input| self.ty(input)).collect();
            if infer(&instruction.op, &inputs).map_err(|error| error.at(&place))?
                != *instruction.types
            {
                return Err(Error::invalid_model(
                    "the recorded types are not those of the operation",
                )
                .at(place));
            }
            for module in instruction.op.submodules() {
                module.validate().map_err(|error| error.at(&place))?;
            }
        }
        match self.outputs.iter().all(|output| defined(output, self.len())) {
            true => Ok(()),
            false => Err(Error::invalid_model("an output is not defined")),
        }
    }
}

impl std::ops::Index<NodeId> for Module {
    type Output = Instruction;
    fn index(&self, node: NodeId) -> &Instruction {
        &self.graph[node]
    }
}

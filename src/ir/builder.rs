//! Builds a module one checked instruction at a time.

use std::cell::{Ref, RefCell};

use rustc_hash::FxHashMap;

use super::{Assumption, Dim, Instruction, Module, NodeId, Op, Origins, Shape, Type, Value, infer};
use crate::{DType, Error, Result, Tensor};

/// Builds a [`Module`]. Asking twice for one computation gives the same value twice.
///
/// ```
/// use hipwright::{DType, ir::{Builder, Type}};
///
/// let b = Builder::new();
/// let x = b.parameter("x", Type::new(DType::F32, [8, 32]))?;
/// let softplus = b.add(b.max(x, 0.0), b.log1p(b.exp(b.neg(b.abs(x)))))?;
/// assert_eq!(b.finish(vec![softplus]).outputs().len(), 1);
/// # Ok::<(), hipwright::Error>(())
/// ```
#[derive(Default)]
pub struct Builder {
    module: RefCell<Module>,
    known: RefCell<FxHashMap<(Op, Vec<Value>), NodeId>>,
    origins: RefCell<Origins>,
}

impl Builder {
    pub fn new() -> Self {
        Self::default()
    }

    /// A builder with a module's assumptions and its first `count` instructions. What is added next
    /// takes the origins of the instruction after those.
    pub(crate) fn continuing(module: &Module, count: usize) -> Self {
        let mut copy = Module { assumptions: module.assumptions.clone(), ..Module::default() };
        let mut known = FxHashMap::default();
        for (node, instruction) in module.instructions().take(count) {
            copy.graph.add_node(instruction.clone());
            for input in &instruction.inputs {
                copy.graph.add_edge(input.node, node, ());
            }
            match instruction.op {
                Op::Parameter { .. } => copy.parameters.push(node),
                _ => drop(known.insert((instruction.op.clone(), instruction.inputs.clone()), node)),
            }
        }
        let origins = module.instructions().nth(count).map(|(_, next)| next.origins.clone());
        Self {
            module: copy.into(),
            known: known.into(),
            origins: origins.unwrap_or_default().into(),
        }
    }

    /// The module so far. Drop the reference before adding to it.
    pub fn module(&self) -> Ref<'_, Module> {
        self.module.borrow()
    }

    pub fn finish(self, outputs: Vec<Value>) -> Module {
        Module { outputs, ..self.module.into_inner() }
    }

    /// Marks the instructions that follow as coming from these ONNX nodes.
    pub fn set_origins(&self, origins: Origins) {
        self.origins.replace(origins);
    }

    /// Adds an instruction exactly as given, and returns its first result.
    pub fn instruction(&self, op: Op, inputs: &[Value]) -> Result<Value> {
        let key = (op, inputs.to_vec());
        if let Some(&node) = self.known.borrow().get(&key) {
            return Ok(node.into());
        }
        let (op, inputs) = key.clone();
        let mut module = self.module.borrow_mut();
        let defined = |value: &Value| {
            module
                .graph
                .node_weight(value.node)
                .is_some_and(|found| value.result < found.types.len())
        };
        if !inputs.iter().all(defined) {
            return Err(Error::invalid_model("an input belongs to another module"));
        }
        let types = infer(&op, &inputs.iter().map(|&input| module.ty(input)).collect::<Vec<_>>())?;
        let is_parameter = matches!(op, Op::Parameter { .. });
        let node = module.graph.add_node(Instruction {
            op,
            inputs,
            types,
            origins: self.origins.borrow().clone(),
        });
        for input in &key.1 {
            module.graph.add_edge(input.node, node, ());
        }
        match is_parameter {
            true => module.parameters.push(node),
            false => drop(self.known.borrow_mut().insert(key, node)),
        }
        Ok(node.into())
    }

    /// Adds an instruction exactly as given, and returns all of its results.
    pub fn instruction_results(&self, op: Op, inputs: &[Value]) -> Result<Vec<Value>> {
        let node = self.instruction(op, inputs)?.node;
        Ok((0..self.module()[node].types.len()).map(|result| Value { node, result }).collect())
    }

    pub fn parameter(&self, name: &str, ty: Type) -> Result<Value> {
        self.instruction(Op::Parameter { name: name.into(), ty }, &[])
    }

    pub fn literal(&self, tensor: Tensor) -> Result<Value> {
        self.instruction(Op::Literal(tensor), &[])
    }

    /// Takes two sizes to be equal from here on. It is an error if they cannot be.
    pub fn assume_equal(&self, left: &Dim, right: &Dim) -> Result<()> {
        if left.differs_from(right) {
            return Err(Error::invalid_model(format!(
                "the sizes {left} and {right} must be equal"
            )));
        }
        let assumptions = &mut self.module.borrow_mut().assumptions;
        let recorded = |known: &Assumption| {
            [(left, right), (right, left)].contains(&(&known.left, &known.right))
        };
        if left != right && !assumptions.iter().any(recorded) {
            assumptions.push(Assumption {
                left: left.clone(),
                right: right.clone(),
                origins: self.origins.borrow().clone(),
            });
        }
        Ok(())
    }

    pub fn ty(&self, value: Value) -> Type {
        self.module().ty(value).clone()
    }

    pub fn dtype(&self, value: Value) -> DType {
        self.module().ty(value).dtype
    }

    pub fn shape(&self, value: Value) -> Shape {
        self.module().ty(value).shape.clone()
    }

    pub fn rank(&self, value: Value) -> usize {
        self.module().ty(value).rank()
    }

    /// The instruction that gives a value.
    pub fn producer(&self, value: Value) -> Instruction {
        self.module()[value.node].clone()
    }
}

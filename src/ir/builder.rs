//! Builds a module one checked instruction at a time.

use std::cell::{Ref, RefCell};
use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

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
    known: RefCell<Known>,
    /// The two sides of each of the module's assumptions.
    assumed: RefCell<FxHashSet<[Dim; 2]>>,
    origins: RefCell<Origins>,
}

/// Instructions by the hashes of their operations and inputs. It holds no copies of those, since
/// freeing them in a table's order scatters the heap, and slows all later passes of a large module.
#[derive(Default)]
struct Known(FxHashMap<u64, NodeId>);

impl Known {
    /// The equal instruction, or else a key that is free for this one.
    fn find(&self, module: &Module, op: &Op, inputs: &[Value]) -> Result<NodeId, u64> {
        let mut key = FxBuildHasher.hash_one((op, inputs));
        loop {
            let node = *self.0.get(&key).ok_or(key)?;
            if module[node].op == *op && module[node].inputs == inputs {
                return Ok(node);
            }
            key = key.wrapping_add(1);
        }
    }
}

/// The same whichever way round an equation is written.
fn sides(left: &Dim, right: &Dim) -> [Dim; 2] {
    [Ord::min(left, right).clone(), Ord::max(left, right).clone()]
}

impl Builder {
    pub fn new() -> Self {
        Self::default()
    }

    /// A builder with a module's assumptions and its first `count` instructions. What is added next
    /// takes the origins of the instruction after those.
    pub(crate) fn continuing(module: &Module, count: usize) -> Self {
        let mut copy = Module { assumptions: module.assumptions.clone(), ..Module::default() };
        let mut known = Known::default();
        for (node, instruction) in module.instructions().take(count) {
            copy.graph.add_node(instruction.clone());
            for input in &instruction.inputs {
                copy.graph.add_edge(input.node, node, ());
            }
            if let Op::Parameter { .. } = instruction.op {
                copy.parameters.push(node);
            } else if let Err(key) = known.find(module, &instruction.op, &instruction.inputs) {
                known.0.insert(key, node);
            }
        }
        let origins = module.instructions().nth(count).map(|(_, next)| next.origins.clone());
        let assumed = module.assumptions.iter().map(|it| sides(&it.left, &it.right));
        Self {
            module: copy.into(),
            known: known.into(),
            assumed: RefCell::new(assumed.collect()),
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
        let key = match self.known.borrow().find(&self.module(), &op, inputs) {
            Ok(node) => return Ok(node.into()),
            Err(key) => key,
        };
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
        let mut earlier = inputs.iter().map(|input| &module[input.node].types);
        let types = earlier.find(|it| ***it == types).cloned().unwrap_or_else(|| types.into());
        let is_parameter = matches!(op, Op::Parameter { .. });
        let node = module.graph.add_node(Instruction {
            op,
            inputs: inputs.to_vec(),
            types,
            origins: self.origins.borrow().clone(),
        });
        for input in inputs {
            module.graph.add_edge(input.node, node, ());
        }
        match is_parameter {
            true => module.parameters.push(node),
            false => drop(self.known.borrow_mut().0.insert(key, node)),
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
        if left != right && self.assumed.borrow_mut().insert(sides(left, right)) {
            self.module.borrow_mut().assumptions.push(Assumption {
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

//! The one driver of all passes: a sweep that copies a module, letting a rule replace instructions.

use crate::Result;
use crate::ir::{Builder, Module, NodeId, Value};

/// A sweep in progress. The builder merges equal instructions, so each sweep also removes common
/// subexpressions.
pub(super) struct Rewrite<'a> {
    pub old: &'a Module,
    pub b: Builder,
    /// The new name of each old instruction's first result, unless it was dropped.
    renamed: Vec<Option<Value>>,
}

impl<'a> Rewrite<'a> {
    pub fn new(old: &'a Module) -> Result<Self> {
        let b = Builder::new();
        for assumption in old.assumptions() {
            b.set_origins(assumption.origins.clone());
            b.assume_equal(&assumption.left, &assumption.right)?;
        }
        Ok(Self { old, b, renamed: vec![None; old.len()] })
    }

    /// Copies each instruction for which `rule` builds no replacement.
    pub fn run(
        old: &'a Module,
        rule: &mut dyn FnMut(&Self, NodeId) -> Result<Option<Value>>,
    ) -> Result<Module> {
        let mut rewrite = Self::new(old)?;
        for (node, instruction) in old.instructions() {
            rewrite.b.set_origins(instruction.origins.clone());
            match rule(&rewrite, node).map_err(|error| error.at_nodes(&instruction.origins))? {
                Some(value) => rewrite.rename(node, value),
                None => rewrite.copy(node)?,
            }
        }
        Ok(rewrite.finish())
    }

    /// The new name of an old value.
    pub fn value(&self, old: Value) -> Value {
        let first = self.renamed[old.node.index()].expect("instructions are visited in order");
        Value { result: first.result + old.result, ..first }
    }

    pub fn inputs(&self, node: NodeId) -> Vec<Value> {
        self.old[node].inputs.iter().map(|&input| self.value(input)).collect()
    }

    pub fn rename(&mut self, node: NodeId, value: Value) {
        self.renamed[node.index()] = Some(value);
    }

    pub fn copy(&mut self, node: NodeId) -> Result<()> {
        self.b.set_origins(self.old[node].origins.clone());
        let value = self.b.instruction(self.old[node].op.clone(), &self.inputs(node))?;
        self.rename(node, value);
        Ok(())
    }

    pub fn outputs(&self) -> Vec<Value> {
        self.old.outputs().iter().map(|&output| self.value(output)).collect()
    }

    pub fn finish(self) -> Module {
        let outputs = self.outputs();
        self.b.finish(outputs)
    }
}

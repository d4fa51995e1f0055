//! The one driver of all passes: a sweep that copies a module, letting a rule replace instructions.

use std::cell::OnceCell;
use std::ops::Deref;

use crate::ir::{Builder, Module, NodeId, Value};
use crate::{Error, Result};

/// Why a rule made no replacement.
#[derive(Debug)]
pub(super) enum Skip {
    /// The instruction is nothing like what the rule is for.
    Unrelated,
    Guard(&'static str),
    /// Building the replacement failed, which ends the compile.
    Failed(Error),
}

impl From<Error> for Skip {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

pub(super) type Outcome<T> = Result<T, Skip>;

pub(super) fn require(holds: bool, otherwise: &'static str) -> Outcome<()> {
    if holds { Ok(()) } else { Err(Skip::Guard(otherwise)) }
}

/// What a rule made, if anything. `subject` describes its instruction for the trace.
pub(super) fn settle<T>(outcome: Outcome<T>, subject: impl Fn() -> String) -> Result<Option<T>> {
    match outcome {
        Ok(made) => return Ok(Some(made)),
        Err(Skip::Failed(error)) => return Err(error),
        Err(Skip::Guard(reason)) => tracing::trace!("kept {}: {reason}", subject()),
        Err(Skip::Unrelated) => {}
    }
    Ok(None)
}

/// New values for old instructions: the rule's own, or later ones.
pub(super) type Patch = Vec<(NodeId, Value)>;

/// A builder that comes into being when it is first used, with the instructions that a sweep has
/// passed. Most passes find nothing to do in most modules, and so copy nothing.
pub(super) struct LazyBuilder<'a> {
    old: &'a Module,
    /// How many instructions the sweep had passed while there was no builder.
    passed: usize,
    builder: OnceCell<Builder>,
}

impl Deref for LazyBuilder<'_> {
    type Target = Builder;
    fn deref(&self) -> &Builder {
        self.builder.get_or_init(|| Builder::continuing(self.old, self.passed))
    }
}

/// A sweep in progress. Rules match in `old` and build with `b`, which merges equal instructions.
///
/// What a patch makes redundant is still copied, and left for the removal of dead code. So a rule
/// that overlooks another reader wastes work, but is never wrong.
pub(super) struct Rewrite<'a> {
    pub old: &'a Module,
    pub b: LazyBuilder<'a>,
    /// The new name of each old instruction's first result.
    renamed: Vec<Option<Value>>,
    is_output: Vec<bool>,
}

impl<'a> Rewrite<'a> {
    pub fn new(old: &'a Module) -> Self {
        let b = LazyBuilder { old, passed: 0, builder: OnceCell::new() };
        let mut is_output = vec![false; old.len()];
        old.outputs().iter().for_each(|output| is_output[output.node.index()] = true);
        Self { old, b, renamed: vec![None; old.len()], is_output }
    }

    /// Offers each instruction to `rule`, and copies those that no patch replaces.
    pub fn sweep(
        mut self,
        rule: &dyn Fn(&Self, NodeId) -> Outcome<Patch>,
    ) -> Result<Option<Module>> {
        let old = self.old;
        for (node, instruction) in old.instructions() {
            if self.renamed[node.index()].is_none() {
                if let Some(b) = self.b.builder.get() {
                    b.set_origins(instruction.origins.clone());
                }
                let patch = settle(rule(&self, node), || old.line(node))
                    .map_err(|error| error.at_nodes(&instruction.origins))?;
                for (node, value) in patch.into_iter().flatten() {
                    self.rename(node, value);
                }
            }
            match self.renamed[node.index()] {
                Some(_) => {}
                None if self.b.builder.get().is_some() => self.copy(node)?,
                None => {
                    self.renamed[node.index()] = Some(node.into());
                    self.b.passed = node.index() + 1;
                }
            }
        }
        Ok(self.b.builder.get().is_some().then(|| self.finish()))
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
        // From here on, old and new instructions differ in number.
        let _: &Builder = &self.b;
        self.renamed[node.index()] = Some(value);
    }

    pub fn copy(&mut self, node: NodeId) -> Result<()> {
        self.b.set_origins(self.old[node].origins.clone());
        let value = self.b.instruction(self.old[node].op.clone(), &self.inputs(node))?;
        self.rename(node, value);
        Ok(())
    }

    /// Marks what is built next as doing the work of these old instructions.
    pub fn credit(&self, nodes: &[NodeId]) {
        let mut nodes = nodes.to_vec();
        nodes.sort_unstable();
        let mut origins = Vec::new();
        for origin in nodes.iter().flat_map(|&node| self.old[node].origins.iter()) {
            if !origins.contains(origin) {
                origins.push(origin.clone());
            }
        }
        self.b.set_origins(origins.into());
    }

    pub fn is_output(&self, node: NodeId) -> bool {
        self.is_output[node.index()]
    }

    /// The one instruction that reads `node`, if the module's outputs do not.
    pub fn sole_reader(&self, node: NodeId) -> Option<NodeId> {
        let first = self.old.users(node).next()?;
        (!self.is_output(node) && self.old.users(node).all(|user| user == first)).then_some(first)
    }

    /// Whether nothing outside `group` reads any of it but `root`.
    pub fn is_closed(&self, group: &[NodeId], root: NodeId) -> bool {
        let is_inside = |node| node == root || group.contains(&node);
        let mut inner = group.iter().filter(|&&node| node != root);
        inner.all(|&node| !self.is_output(node) && self.old.users(node).all(is_inside))
    }

    pub fn outputs(&self) -> Vec<Value> {
        self.old.outputs().iter().map(|&output| self.value(output)).collect()
    }

    pub fn finish(self) -> Module {
        let outputs = self.outputs();
        self.finish_with(outputs)
    }

    pub fn finish_with(self, outputs: Vec<Value>) -> Module {
        let LazyBuilder { old, passed, builder } = self.b;
        builder.into_inner().unwrap_or_else(|| Builder::continuing(old, passed)).finish(outputs)
    }
}

//! A model as a whole: its main module, its interface, and the way to variants of it.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use super::{Module, Symbol, Type};
use crate::tensor::Narrow;
use crate::{Result, Tensor};

/// A main module with what a model file says about it.
#[derive(Clone, Debug, Default)]
pub struct Program {
    pub main: Module,
    /// One for each output of the main module; while something is pending, one for each port.
    pub output_names: Vec<String>,
    pub metadata: Metadata,
    /// The values that the user allows some of the parameters' symbols.
    pub ranges: BTreeMap<Symbol, SizeRange>,
    pub ports: Ports,
    /// What a run must find out before the outputs can be computed, if anything.
    pub pending: Option<Pending>,
    /// Gives other programs for the same model, for what this one cannot serve.
    pub source: Option<Arc<dyn Source>>,
}

/// The model's own inputs and outputs, in order.
#[derive(Clone, Debug, Default)]
pub struct Ports {
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    /// Inputs with a default value. Each is a constant, except in a run that gives it.
    pub defaults: Vec<(Port, Type)>,
}

/// One input or output of a model.
///
/// Programs take and give only tensors. A sequence `x` is the tensors `x[0]`, `x[1]` and so on, and
/// an optional without an element is no tensor at all.
#[derive(Clone, Debug, Default)]
pub struct Port {
    pub name: String,
    pub is_sequence: bool,
    pub is_optional: bool,
    /// The format of its bytes, if it is not their element type's.
    pub narrow: Option<Narrow>,
    /// How many of this program's parameters or outputs belong to it.
    pub tensors: usize,
}

impl Port {
    pub fn tensor_name(&self, position: usize) -> String {
        if self.is_sequence { format!("{}[{position}]", self.name) } else { self.name.clone() }
    }

    fn of_tensor(name: &str) -> Self {
        Self { name: name.into(), tensors: 1, ..Self::default() }
    }
}

/// Why a program's main module does not compute the model's outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pending {
    /// The structure of the inputs is open: a rank, a sequence's length or an optional's presence.
    Inputs,
    /// The model's structure depends on a value, which is the module's only output.
    Answer,
}

/// What a run has found out.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Findings {
    /// The shape of each argument.
    pub shapes: Option<BTreeMap<String, Vec<usize>>>,
    /// Whether sizes that depend on data are questions too. The program then assumes nothing.
    pub is_exact: bool,
    /// The output of each [`Pending::Answer`] program so far, in order.
    pub answers: Vec<Tensor>,
}

/// A model that can be imported again.
pub trait Source: fmt::Debug + Send + Sync {
    fn import(&self, findings: &Findings) -> Result<Program>;
}

/// The values that a symbolic size may take, and those that matter most.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SizeRange {
    pub min: usize,
    pub max: usize,
    pub optimals: Vec<usize>,
}

impl SizeRange {
    /// The size at which to run when nothing gives one: the first optimal one, or the nearest to 1.
    pub fn default_size(&self) -> usize {
        self.optimals.first().copied().unwrap_or(self.min.max(1).min(self.max))
    }
}

impl From<Module> for Program {
    fn from(main: Module) -> Self {
        let output_names: Vec<_> =
            (0..main.outputs.len()).map(|position| format!("output_{position}")).collect();
        let ports = Ports {
            defaults: Vec::new(),
            inputs: main.parameters().map(|(_, name, _)| Port::of_tensor(name)).collect(),
            outputs: output_names.iter().map(|name| Port::of_tensor(name)).collect(),
        };
        Self { main, output_names, ports, ..Self::default() }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Metadata {
    pub producer: String,
    pub graph_name: String,
    pub domain: String,
    pub description: String,
    pub version: i64,
    pub properties: BTreeMap<String, String>,
}

impl fmt::Display for Pending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Inputs => "# The model is compiled when a run shows the structure of its inputs.",
            Self::Answer => "# The rest of the model is compiled when a run has given this value.",
        })
    }
}

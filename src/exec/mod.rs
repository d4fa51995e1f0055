//! Compiles a program for a target, and runs it.
//!
//! Targets compile only straight-line code. The executor cuts each module into such *segments*, and
//! itself drives what lies between them: control flow, sizes that depend on data, and offload copies.

mod binding;
mod caches;
mod calibrate;
mod call;
mod context;
mod control;
mod counted;
mod listing;
mod params;
mod partition;
mod pool;
mod requirement;
mod schedule;
#[cfg(test)]
mod tests;
mod variants;

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::Arc;

pub use calibrate::calibrate;
pub(crate) use call::Call;
pub use call::Placer;
pub use context::StepProfile;
use listing::Listing;
pub(crate) use params::fill_param_map_at;
pub use params::{create_param_map, fill_param_map};
use schedule::Schedule;
pub use variants::Context;
use variants::Variants;

use crate::inputs::Generator;
use crate::ir::{Pending, Ports, Program, SizeRange, Symbol, Type};
use crate::target::{Argument, Backend, CompileOptions, StepInfo, Target};
use crate::{Error, Result, Tensor, logging, passes};

/// The arguments of a run, by parameter name.
pub type ParameterMap = HashMap<String, Argument>;

/// A compiled program. It never changes, so clones and threads share it; each caller runs it
/// through a [`Context`] of its own.
///
/// ```
/// use hipwright::exec::{Executable, ParameterMap};
/// use hipwright::ir::{Builder, Dim, Type};
/// use hipwright::target::{CompileOptions, Target};
/// use hipwright::{DType, Tensor};
///
/// let b = Builder::new();
/// let x = b.parameter("x", Type::new(DType::F32, [Dim::symbol("n")]))?;
/// let doubled = b.add(x, x)?;
/// let program = b.finish(vec![doubled]).into();
///
/// let executable = Executable::compile(&program, Target::Ref, &CompileOptions::default())?;
/// let x = Tensor::from_slice(&[2], &[1.0_f32, 2.5])?;
/// let results = executable.context()?.run(&ParameterMap::from([("x".into(), x.into())]))?;
/// assert_eq!(results[0].to_host()?.as_slice::<f32>()?, [2.0, 5.0]);
/// # Ok::<(), hipwright::Error>(())
/// ```
#[derive(Clone)]
pub struct Executable(Arc<Shared>);

struct Shared {
    target: Target,
    backend: Arc<dyn Backend>,
    offload_copy: bool,
    output_names: Vec<String>,
    output_types: Vec<Type>,
    generators: Vec<Generator>,
    schedule: Schedule,
    listing: Listing,
    ports: Ports,
    ranges: BTreeMap<Symbol, SizeRange>,
    pending: Option<Pending>,
    variants: Option<Variants>,
}

impl Executable {
    pub fn compile(program: &Program, target: Target, options: &CompileOptions) -> Result<Self> {
        Self::compile_owned(program.clone(), target, options)
    }

    /// As [`Self::compile`], but each weight is freed once the target has its own copy.
    pub fn compile_owned(
        program: Program,
        target: Target,
        options: &CompileOptions,
    ) -> Result<Self> {
        let backend = logging::timed("opening the target", || target.open(options))?;
        Self::compile_with(program, target, backend, options.offload_copy)
    }

    fn compile_with(
        program: Program,
        target: Target,
        backend: Arc<dyn Backend>,
        offload_copy: bool,
    ) -> Result<Self> {
        crate::fork::revive_thread_pool();
        let generators = Generator::for_program(&program);
        let mut main = passes::optimize(&program.main, &*backend, &mut |_, _| {})?;
        drop(program.main);
        if offload_copy && backend.has_device_memory() {
            main = passes::insert_offload_copies(&main)?;
        }
        let output_types = main.outputs().iter().map(|&output| main.ty(output).clone()).collect();
        let schedule = logging::timed("compiling", || partition::schedule(main, &*backend))?;
        Ok(Self(Arc::new(Shared {
            target,
            backend,
            offload_copy,
            output_names: program.output_names,
            output_types,
            generators,
            listing: Listing::new(&schedule),
            schedule,
            ports: program.ports,
            ranges: program.ranges,
            pending: program.pending,
            variants: program.source.map(Variants::new),
        })))
    }

    /// Compiles another program as this one was.
    fn compile_alike(&self, program: Program) -> Result<Self> {
        Self::compile_with(program, self.0.target, self.0.backend.clone(), self.0.offload_copy)
    }

    /// A new caller's memory and stream. Keep it for many runs.
    pub fn context(&self) -> Result<Context> {
        Context::new(self.clone())
    }

    pub fn target(&self) -> Target {
        self.0.target
    }

    pub fn backend(&self) -> &dyn Backend {
        &*self.0.backend
    }

    /// Whether it was compiled with [`CompileOptions::offload_copy`].
    pub fn is_offload_copy_set(&self) -> bool {
        self.0.offload_copy
    }

    /// Each parameter's name and type, in the model's order.
    pub fn parameters(&self) -> &[(String, Type)] {
        &self.0.schedule.main.parameters
    }

    /// The ranges that were declared for symbolic sizes.
    pub fn ranges(&self) -> &BTreeMap<Symbol, SizeRange> {
        &self.0.ranges
    }

    pub fn output_names(&self) -> &[String] {
        &self.0.output_names
    }

    /// The model's inputs and outputs. [`Context::executable`] has those of the last run.
    pub fn ports(&self) -> &Ports {
        &self.0.ports
    }

    pub fn output_types(&self) -> &[Type] {
        &self.0.output_types
    }

    /// Every step in program order, those of branches and loop bodies included.
    pub fn steps(&self) -> Vec<StepInfo> {
        self.0.listing.steps.clone()
    }
}

impl Shared {
    /// Whether parameters and results are device buffers.
    fn takes_device_buffers(&self) -> bool {
        self.backend.has_device_memory() && !self.offload_copy
    }
}

/// The alternate form, `{:#}`, adds each step's ONNX nodes.
impl fmt::Display for Executable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "module: \"main\"")?;
        for (name, ty) in self.parameters() {
            writeln!(f, "{0} = @param:{0} -> {ty}", name.escape_debug())?;
        }
        for StepInfo { text, origins, .. } in &self.0.listing.steps {
            match f.alternate() && !origins.is_empty() {
                true => writeln!(f, "{text} # {}", origins.join(", ").escape_debug())?,
                false => writeln!(f, "{text}")?,
            }
        }
        match self.0.pending {
            Some(pending) => writeln!(f, "{pending}"),
            None => writeln!(f, "@return({})", self.output_names().join(",").escape_debug()),
        }
    }
}

/// Compiles a program and runs it once, on host tensors in the order of its parameters.
pub fn run_once(program: &Program, target: Target, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let (expected, found) = (program.main.parameters().len(), inputs.len());
    if expected != found {
        return Err(Error::invalid_input(format!("expected {expected} inputs, found {found}")));
    }
    let options = CompileOptions { offload_copy: true, ..CompileOptions::default() };
    let executable = Executable::compile(program, target, &options)?;
    let names = executable.parameters().iter().map(|(name, _)| name.clone());
    let arguments = names.zip(inputs.iter().cloned().map(Argument::from)).collect();
    executable.context()?.run(&arguments)?.iter().map(Argument::to_host).collect()
}

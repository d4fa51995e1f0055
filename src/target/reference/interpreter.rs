//! The reference as a target: one instruction at a time.

use std::sync::Arc;
use std::time::Instant;

use super::evaluate;
use crate::ir::{Dim, Instruction, Module, NodeId, Op, Sizes, Value};
use crate::target::{Argument, Backend, Compiled, Runner, StepInfo, StepTime};
use crate::{Result, Tensor};

pub struct Reference;

impl Backend for Reference {
    fn description(&self) -> String {
        "plain loops on the host".into()
    }

    fn compile(&self, module: Module) -> Result<Arc<dyn Compiled>> {
        let mut last_use: Vec<_> = module.instructions().map(|(node, _)| node).collect();
        for (node, instruction) in module.instructions() {
            instruction.inputs.iter().for_each(|input| last_use[input.node.index()] = node);
        }
        module.outputs().iter().for_each(|output| last_use[output.node.index()] = NodeId::end());
        Ok(Arc::new(Interpreter { module, last_use }))
    }

    fn is_oracle(&self) -> bool {
        true
    }
}

struct Interpreter {
    module: Module,
    /// For each instruction, the one after which its results can be freed.
    last_use: Vec<NodeId>,
}

impl Interpreter {
    fn instructions(&self) -> impl Iterator<Item = (NodeId, &Instruction)> {
        self.module.instructions().filter(|(_, each)| !matches!(each.op, Op::Parameter { .. }))
    }

    fn step(&self, node: NodeId, instruction: &Instruction) -> StepInfo {
        let inputs: Vec<_> =
            instruction.inputs.iter().map(|&input| self.module.ty(input)).collect();
        let depth = match instruction.op {
            Op::Dot | Op::PackedDot => Dim::product(inputs[0].shape.last()),
            Op::Convolution { .. } => Dim::product(&inputs[1].shape[1..]),
            _ => Dim::ZERO,
        };
        let tensors = inputs.into_iter().chain(instruction.types.iter());
        StepInfo {
            name: instruction.op.name(),
            text: self.module.line(node),
            origins: instruction.origins.clone(),
            flops: instruction.types[0].elements() * depth * 2,
            bytes: tensors.fold(Dim::ZERO, |bytes, ty| bytes + ty.elements() * ty.dtype.size()),
        }
    }
}

impl Compiled for Interpreter {
    fn steps(&self) -> Vec<StepInfo> {
        self.instructions().map(|(node, instruction)| self.step(node, instruction)).collect()
    }

    fn runner(self: Arc<Self>) -> Result<Box<dyn Runner>> {
        Ok(Box::new(self))
    }
}

impl Runner for Arc<Interpreter> {
    fn enqueue(
        &mut self,
        sizes: &Sizes,
        inputs: &[Argument],
        outputs: &mut [Argument],
    ) -> Result<()> {
        self.time_steps(sizes, inputs, outputs).map(drop)
    }

    fn time_steps(
        &mut self,
        sizes: &Sizes,
        inputs: &[Argument],
        outputs: &mut [Argument],
    ) -> Result<Vec<StepTime>> {
        let mut results = vec![Vec::<Tensor>::new(); self.module.len()];
        for ((parameter, ..), input) in self.module.parameters().zip(inputs) {
            results[parameter.node.index()].push(input.as_host()?.clone());
        }
        let read = |results: &[Vec<Tensor>], value: &Value| {
            results[value.node.index()][value.result].clone()
        };
        let (clock, mut times) = (Instant::now(), Vec::new());
        for (node, instruction) in self.instructions() {
            crate::interrupt::check()?;
            let start = clock.elapsed();
            let operands: Vec<_> = instruction.inputs.iter().map(|at| read(&results, at)).collect();
            results[node.index()] = evaluate(&instruction.op, &operands, sizes)
                .map_err(|error| error.at_nodes(&instruction.origins))?;
            for held in instruction.inputs.iter().map(|input| input.node).chain([node]) {
                if self.last_use[held.index()] == node {
                    results[held.index()].clear();
                }
            }
            times.push(StepTime { start, duration: clock.elapsed() - start });
        }
        for (output, value) in outputs.iter_mut().zip(self.module.outputs()) {
            *output = read(&results, value).into();
        }
        Ok(times)
    }
}

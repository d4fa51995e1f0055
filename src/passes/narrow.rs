//! `--fp16` and `--bf16`: does f32 products, convolutions and attention in a 16-bit type.
//!
//! All other arithmetic stays in f32, so norms and softmax cannot overflow. A value that feeds a
//! product is rounded for all of its readers, so that it is stored once, in 16 bits.

use super::query::Query;
use super::rewrite::{Outcome, Patch, Rewrite, Skip, require};
use crate::ir::{Builder, Module, NodeId, Op, ReduceKind, ScalarOp, Value};
use crate::target::Backend;
use crate::tensor::{bf16, f16};
use crate::{DType, Result};

pub(super) fn run(module: &Module, backend: &dyn Backend) -> Result<Option<Module>> {
    let narrow = backend.precision().in_place_of(DType::F32);
    if narrow == DType::F32 {
        return Ok(None);
    }
    let greatest = if narrow == DType::F16 { f16::MAX.to_f32() } else { bf16::MAX.to_f32() };
    let narrowing = Narrowing { module, narrow, greatest };
    let rewrite = Rewrite::new(module);
    let is_rounded = narrowing.values_to_round(&rewrite);
    rewrite.sweep(&|rewrite, node| match narrowing.admit(node) {
        Err(Skip::Unrelated) if is_rounded[node.index()] => narrowing.round(rewrite, node),
        admitted => admitted.and_then(|()| narrowing.product(rewrite, node)),
    })
}

struct Narrowing<'a> {
    module: &'a Module,
    narrow: DType,
    /// The greatest finite value of `narrow`.
    greatest: f32,
}

impl Narrowing<'_> {
    /// Whether an instruction is a product to narrow.
    fn admit(&self, node: NodeId) -> Outcome<()> {
        let instruction = &self.module[node];
        match instruction.op {
            _ if instruction.types.iter().any(|ty| ty.dtype != DType::F32) => Err(Skip::Unrelated),
            Op::Attention { .. } => Ok(()),
            Op::Dot | Op::PackedDot | Op::Convolution { .. }
                if self.is_single(instruction.inputs[0]) =>
            {
                let sources = instruction.inputs.iter().map(|&input| self.source(input));
                let weights = sources.filter_map(|it| self.module.literal(it)?.as_slice().ok());
                let fits = weights.flatten().all(|weight: &f32| weight.abs() <= self.greatest);
                require(fits, "a weight would overflow")
            }
            _ => Err(Skip::Unrelated),
        }
    }

    fn is_single(&self, value: Value) -> bool {
        self.module.ty(value).dtype == DType::F32
    }

    fn source(&self, value: Value) -> Value {
        self.module.through_views(value).last().unwrap_or(value)
    }

    /// For each instruction, whether it computes what a product reads. Outputs keep their precision.
    fn values_to_round(&self, rewrite: &Rewrite) -> Vec<bool> {
        let mut is_rounded = vec![false; self.module.len()];
        for (node, instruction) in self.module.instructions().rev() {
            let operands = match instruction.op {
                ref op if only_moves(op) && is_rounded[node.index()] => &instruction.inputs[..],
                _ if self.admit(node).is_ok() => operands_and_bias(&instruction.inputs).0,
                _ => &[],
            };
            for source in
                operands.iter().filter(|&&it| self.is_single(it)).map(|&it| self.source(it).node)
            {
                let producer = &self.module[source];
                is_rounded[source.index()] = !producer.inputs.is_empty()
                    && producer.types.len() == 1
                    && !rewrite.is_output(source);
            }
        }
        is_rounded
    }

    fn round(&self, rewrite: &Rewrite, node: NodeId) -> Outcome<Patch> {
        let (b, instruction) = (&rewrite.b, &self.module[node]);
        let mut op = instruction.op.clone();
        if let Op::Pad { fill, .. } = &mut op {
            *fill = fill.cast(self.narrow);
        }
        let rounded = if only_moves(&op) {
            let inputs =
                instruction.inputs.iter().map(|&x| self.at_source(rewrite, x, |x| self.cast(b, x)));
            b.instruction(op, &inputs.collect::<Result<Vec<_>>>()?)
        } else {
            b.cast(b.instruction(op, &rewrite.inputs(node)), self.narrow)
        };
        Ok(vec![(node, b.cast(rounded, DType::F32)?)])
    }

    fn product(&self, rewrite: &Rewrite, node: NodeId) -> Outcome<Patch> {
        let (b, instruction) = (&rewrite.b, &self.module[node]);
        let (operands, bias) = operands_and_bias(&instruction.inputs);
        let operands = operands.iter().map(|&x| self.at_source(rewrite, x, |x| self.cast(b, x)));
        let bias = bias.iter().map(|&x| self.at_source(rewrite, x, |x| self.saturate(b, x)));
        let inputs: Vec<_> = operands.chain(bias).collect::<Result<_>>()?;
        Ok(vec![(node, b.cast(b.instruction(instruction.op.clone(), &inputs), DType::F32)?)])
    }

    /// Converts what an old value is a view of, and takes the same views of that.
    fn at_source(
        &self,
        rewrite: &Rewrite,
        value: Value,
        convert: impl Fn(Value) -> Result<Value>,
    ) -> Result<Value> {
        // Codes stay as they are.
        if !self.is_single(value) {
            return Ok(rewrite.value(value));
        }
        let chain: Vec<_> = self.module.through_views(value).collect();
        let source = convert(rewrite.value(self.source(value)))?;
        let view = |x, old: &Value| rewrite.b.instruction(self.module[old.node].op.clone(), &[x]);
        chain.iter().rev().skip(1).try_fold(source, view)
    }

    fn cast(&self, b: &Builder, x: Value) -> Result<Value> {
        let widened = b.module().applied(ScalarOp::Cast(DType::F32), x);
        match widened {
            Some([narrow]) if b.dtype(narrow) == self.narrow => Ok(narrow),
            _ => b.cast(x, self.narrow),
        }
    }

    /// A finite mask must stay finite, or a row that is wholly masked would turn into NaN.
    fn saturate(&self, b: &Builder, x: Value) -> Result<Value> {
        let limit = f64::from(self.greatest);
        let clamped = b.min(b.max(x, -limit), limit);
        b.cast(b.select(b.equal(b.abs(x), f64::INFINITY), x, clamped), self.narrow)
    }
}

/// Whether each result is one of the operands' elements, so that rounding may come first.
fn only_moves(op: &Op) -> bool {
    matches!(op, Op::Concat { .. } | Op::Pad { .. } | Op::Window { kind: ReduceKind::Max, .. })
}

/// A fourth input is attention's bias, or zero points.
fn operands_and_bias(inputs: &[Value]) -> (&[Value], &[Value]) {
    inputs.split_at(inputs.len().min(3))
}

#[cfg(test)]
mod tests {
    use super::super::testing::*;
    use crate::check::{Tolerance, require_close};
    use crate::exec::{Executable, create_param_map};
    use crate::target::{CompileOptions, Precision, Target};

    /// Checks a graph at both precisions against the original, and gives its products' types in f16.
    fn product_types(build: impl FnOnce(&Graph) -> Result<Value>) -> Vec<DType> {
        let g = Graph::new();
        let result = build(&g).unwrap();
        let program = g.optimize(vec![result]).0.into();
        let options = |precision| CompileOptions { precision, ..CompileOptions::default() };
        let run = |target, precision| {
            let executable = Executable::compile(&program, target, &options(precision))?;
            executable.context()?.run(&create_param_map(&executable)?)?[0].to_host()
        };
        let expected = run(Target::Ref, Precision::Original).unwrap();
        for (precision, error) in [(Precision::F16, 4e-3), (Precision::BF16, 3e-2)] {
            let found = run(Target::Cpu, precision).unwrap();
            require_close(&expected, &found, Tolerance { rtol: error, atol: error }).unwrap();
        }
        let backend = Target::Cpu.open(&options(Precision::F16)).unwrap();
        let module = super::super::optimize(&program.main, &*backend, &mut |_, _| {}).unwrap();
        let products = module
            .instructions()
            .map(|(_, it)| it)
            .filter(|it| matches!(it.op, Op::Dot | Op::Convolution { .. } | Op::Attention { .. }));
        products.map(|it| it.types[0].dtype).collect()
    }

    #[test]
    fn products_narrow_and_the_arithmetic_between_them_does_not_overflow() {
        let types = product_types(|g| {
            let x = g.convolution(g.input(F32, &[1, 2, 4, 4]), &[3, 2, 1, 1])?;
            let large = g.mul(x, 1e4)?;
            let normed = g.div(large, g.sqrt(g.mean(g.mul(large, large), &[3])))?;
            g.add(g.matmul(normed, g.weights(F32, &[4, 4])), normed)
        });
        assert_eq!(types, [F16, F16]);
    }

    #[test]
    fn a_product_whose_weights_overflow_stays_wide() {
        let types = product_types(|g| {
            let weights = g.literal(Tensor::from_slice(&[2, 1], &[1e6_f32, 0.0])?);
            g.matmul(g.input(F32, &[3, 2]), weights)
        });
        assert_eq!(types, [F32]);
    }

    #[test]
    fn a_wholly_masked_row_stays_finite() {
        let types = product_types(|g| {
            let [q, k, v] = [0; 3].map(|_| g.input(F32, &[1, 2, 4, 16]).unwrap());
            // Equal scores, so that the row is uniform whether or not the mask swallows them.
            let q = g.mul(q, 1e-6)?;
            let mask = g.min(g.input(F32, &[1, 1, 1, 4]), f64::from(f32::MIN));
            let bias = g.broadcast(mask, &shape([1, 2, 4, 4]))?;
            let op = Op::Attention { scale: Scalar::new(0.25_f32), zero_empty_rows: false };
            g.instruction(op, &[q, k, v, bias])
        });
        assert!(!types.is_empty() && types.iter().all(|&dtype| dtype == F16));
    }
}

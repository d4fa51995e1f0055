//! Tells rounding from a wrong result.
//!
//! A random graph may amplify rounding without bound, as `floor` does at a whole number, so no fixed
//! tolerance serves. Instead the reference runs again with noise of the size of a rounding on every
//! float, and each element may be off by a few times what that moves it.

use fastrand::Rng;
use hipwright::ir::{Instruction, Module, Op, ScalarOp, Sizes, Value};
use hipwright::target::reference::evaluate;
use hipwright::tensor::Scalar;
use hipwright::{DType, Tensor};

const TRIALS: u64 = 256;
/// How many times its greatest movement an element may be off.
const MARGIN: f64 = 3.0;

/// A run of a module, and what the reference gave for it.
pub struct Oracle<'a> {
    pub module: &'a Module,
    pub inputs: &'a [Tensor],
    pub sizes: &'a Sizes,
    pub expected: &'a [Tensor],
}

impl Oracle<'_> {
    /// Succeeds if rounding explains every difference.
    pub fn explain(&self, found: &[Tensor]) -> Result<(), String> {
        let expected = self.expected;
        // Each difference as an output and an element of it, or no element if the types differ.
        let mut doubts = Vec::new();
        for (output, (expected, found)) in expected.iter().zip(found).enumerate() {
            if (expected.dtype(), expected.shape()) != (found.dtype(), found.shape()) {
                doubts.push((output, None));
            } else if expected != found {
                let differs = |&at: &usize| distance(expected.get(at), found.get(at)) > 0.0;
                doubts.extend((0..expected.len()).filter(differs).map(|at| (output, Some(at))));
            }
        }
        for seed in 0..TRIALS {
            if doubts.is_empty() {
                break;
            }
            let mut rng = Rng::with_seed(seed);
            // Every other trial leaves some steps exact, or it would never meet a tie.
            let mut visit = |step: &Instruction, operands: &[Tensor], made: &mut Tensor| {
                if seed % 2 == 0 || rng.bool() {
                    shake(step, operands, made, &mut rng);
                }
            };
            // If the run fails, rounding decides whether it does.
            let Some(trial) = self.rerun(&mut visit) else { return Ok(()) };
            doubts.retain(|&(output, at)| {
                let is_explained = |at| {
                    covers(expected[output].get(at), trial[output].get(at), found[output].get(at))
                };
                trial[output].shape() == expected[output].shape() && !at.is_some_and(is_explained)
            });
        }
        match doubts.first() {
            None => Ok(()),
            Some(_) if self.nears_overflow() => Ok(()),
            Some(&(output, None)) => {
                Err(format!("output {output} is {:?}, not {:?}", found[output], expected[output]))
            }
            Some(&(output, Some(at))) => {
                let (count, expected, found) =
                    (doubts.len(), expected[output].get(at), found[output].get(at));
                Err(format!(
                    "{count} elements are wrong, first {at} of output {output}: {found}, not {expected}"
                ))
            }
        }
    }

    /// Whether a float comes near overflow. Fused kernels hold an f16 in f32, where it goes on, and
    /// their partial sums in f32 overflow where the reference's in f64 do not.
    fn nears_overflow(&self) -> bool {
        let to_f64 = Op::Pointwise(ScalarOp::Cast(DType::F64));
        let widen = |x: &Tensor| match x.dtype().is_float() {
            true => evaluate(&to_f64, std::slice::from_ref(x), self.sizes),
            false => Ok(vec![x.clone()]),
        };
        let mut overflows = false;
        self.rerun(&mut |step, operands, made| {
            let large = match made.dtype() {
                DType::F16 if is_computed(&step.op) => 3e4,
                DType::F32 | DType::BF16 if is_computed(&step.op) => 1e37,
                _ => return,
            };
            let wide: Vec<_> = operands.iter().flat_map(widen).flatten().collect();
            let is_large = |x: Scalar| (large..f64::INFINITY).contains(&x.to_f64().abs());
            overflows |= evaluate(&step.op, &wide, self.sizes)
                .is_ok_and(|exact| exact[0].scalars().any(is_large));
        });
        overflows
    }

    /// Runs the reference, and lets `visit` see each instruction's operands and change its result.
    fn rerun(
        &self,
        visit: &mut dyn FnMut(&Instruction, &[Tensor], &mut Tensor),
    ) -> Option<Vec<Tensor>> {
        let (mut results, mut inputs, mut sizes) =
            (Vec::new(), self.inputs.iter(), self.sizes.clone());
        let read = |results: &[Vec<Tensor>], value: &Value| {
            results[value.node.index()][value.result].clone()
        };
        for (_, step) in self.module.instructions() {
            let operands: Vec<_> = step.inputs.iter().map(|input| read(&results, input)).collect();
            let mut made = match &step.op {
                Op::Parameter { .. } => vec![inputs.next()?.clone()],
                op => evaluate(op, &operands, &sizes).ok()?,
            };
            if let Op::BindSizes(symbols) = &step.op {
                sizes.insert(symbols[0].clone(), made[0].get(0).to_i128() as i64);
            }
            visit(step, &operands, &mut made[0]);
            results.push(made);
        }
        Some(self.module.outputs().iter().map(|output| read(&results, output)).collect())
    }
}

/// Whether noise that gives `shaken` accounts for `found`.
fn covers(expected: Scalar, shaken: Scalar, found: Scalar) -> bool {
    match expected.dtype().is_float() {
        true => distance(expected, found) <= MARGIN * distance(expected, shaken),
        // Integers wrap and jump, so one that noise moves at all may be anything.
        false => shaken != expected,
    }
}

fn distance(a: Scalar, b: Scalar) -> f64 {
    let (x, y) = (a.to_f64(), b.to_f64());
    match () {
        () if !a.dtype().is_float() => f64::from(a != b),
        () if x == y || (x.is_nan() && y.is_nan()) => 0.0,
        () if x.is_finite() && y.is_finite() => (x - y).abs(),
        () => f64::INFINITY,
    }
}

fn is_computed(op: &Op) -> bool {
    use Op::*;
    matches!(
        op,
        Pointwise(_)
            | Reduce { .. }
            | Window { .. }
            | Scan { .. }
            | Scatter { .. }
            | Dot
            | Convolution { .. }
    )
}

fn shake(step: &Instruction, operands: &[Tensor], made: &mut Tensor, rng: &mut Rng) {
    let dtype = made.dtype();
    // Functions such as `tanh` are accurate near zero only absolutely.
    let (rounding, absolute, per_term) = match dtype {
        _ if step.op.is_view() => return,
        DType::BF16 => (8e-3, 1e-5, 2e-8),
        DType::F16 => (1e-3, 1e-5, 2e-8),
        DType::F32 => (1e-6, 1e-7, 2e-8),
        DType::F64 => (1e-14, 1e-15, 4e-17),
        _ => return,
    };
    // The roundings of a long sum of equal terms all lean one way.
    let terms = match (&step.op, operands) {
        (Op::Dot, [a, _]) => a.shape()[a.shape().len() - 1],
        (Op::Convolution { .. }, [_, weights]) => weights.shape()[1..].iter().product(),
        (Op::Reduce { .. }, [x]) => x.len() / made.len().max(1),
        (&Op::Scan { axis, .. }, [x]) => x.shape()[axis],
        _ => 0,
    };
    let relative = rounding + terms as f64 * per_term;
    let absolute = if is_computed(&step.op) { absolute } else { 0.0 };
    for slot in made.bytes_mut().chunks_mut(dtype.size()) {
        let [a, b] = [(); 2].map(|()| rng.f64() * 2.0 - 1.0);
        let value = Scalar::from_bytes(dtype, slot).to_f64() * (1.0 + a * relative) + b * absolute;
        let value = if value.abs() < absolute / 2.0 { 0.0 } else { value };
        slot.copy_from_slice(Scalar::from_f64(dtype, value).bytes());
    }
}

#[test]
fn a_wrong_element_is_not_taken_for_rounding() {
    let (mut noticed, mut tried) = (0, 0);
    for case in (0..20).map(|seed| super::Recipe::random(seed).build()) {
        let Some((sizes, inputs)) = case.runs().pop() else { continue };
        let Ok(expected) =
            hipwright::exec::run_once(&case.program, hipwright::target::Target::Ref, &inputs)
        else {
            continue;
        };
        let mut found = expected.clone();
        let Some(output) = found.iter_mut().rfind(|output| !output.is_empty()) else { continue };
        let wrong = Scalar::from_f64(output.dtype(), f64::from(output.get(0).to_f64().abs() < 0.5));
        output.bytes_mut()[..wrong.bytes().len()].copy_from_slice(wrong.bytes());
        let oracle = Oracle {
            module: &case.program.main,
            inputs: &inputs,
            sizes: &sizes,
            expected: &expected,
        };
        tried += 1;
        noticed += usize::from(oracle.explain(&found).is_err());
    }
    assert!(
        tried >= 15 && noticed * 10 >= tried * 8,
        "{noticed} of {tried} wrong results were noticed"
    );
}

//! What must hold of a run's sizes. With these checked, kernels need no checks of their own.

use rustc_hash::FxHashSet;

use crate::ir::{Assumption, Dim, Instruction, Module, Op, Origins, Range, Sizes};
use crate::{Error, ErrorKind, Result};

#[derive(Clone, PartialEq, Eq, Hash)]
enum Requirement {
    Equal(Dim, Dim),
    /// A count of elements, which cannot be negative.
    Extent(Dim),
    /// A slice, and the length of its axis.
    Within(Range, Dim),
}

impl Requirement {
    fn check(&self, sizes: &Sizes) -> Result<()> {
        match self {
            Self::Equal(left, right) => {
                let (a, b) = (left.evaluate(sizes)?, right.evaluate(sizes)?);
                if a != b {
                    let message = format!(
                        "the sizes `{left}` and `{right}` must be equal, but come to {a} and {b}"
                    );
                    return Err(Error::new(ErrorKind::SizeMismatch, message)
                        .help("check that the inputs' shapes agree with each other"));
                }
            }
            Self::Extent(count) => drop(count.evaluate_extent(sizes)?),
            Self::Within(Range { start, step, length }, size) => {
                let last = (start + (length - 1) * *step).evaluate(sizes)?;
                let (first, size) = (start.evaluate(sizes)?, size.evaluate(sizes)?);
                let inside = |index| (0..size).contains(&index);
                if length.evaluate(sizes)? > 0 && !(inside(first) && inside(last)) {
                    return Err(Error::invalid_input(format!(
                        "the indices {first} to {last} are out of range for an axis of length {size}"
                    ))
                    .help("check that the inputs' sizes suit this model"));
                }
            }
        }
        Ok(())
    }
}

/// Distinct requirements in program order, each with the first nodes to make it.
#[derive(Default)]
pub(super) struct Requirements {
    list: Vec<(Requirement, Origins)>,
    seen: FxHashSet<Requirement>,
}

impl Requirements {
    fn add(&mut self, requirement: Requirement, origins: &Origins) {
        if self.seen.insert(requirement.clone()) {
            self.list.push((requirement, origins.clone()));
        }
    }

    pub fn assume(&mut self, Assumption { left, right, origins }: &Assumption) {
        self.add(Requirement::Equal(left.clone(), right.clone()), origins);
    }

    /// Adds what the typing rules could not prove about an instruction.
    pub fn admit(
        &mut self,
        module: &Module,
        Instruction { op, inputs, types, origins }: &Instruction,
    ) {
        let mut extents: Vec<_> = types.iter().flat_map(|ty| ty.shape.iter().cloned()).collect();
        match op {
            Op::Pad { amounts, .. } => {
                extents.extend(amounts.iter().flat_map(|(before, after)| [before, after]).cloned());
            }
            Op::Sort { axis, count, .. } => {
                extents.push(&module.ty(inputs[0]).shape[*axis] - count)
            }
            Op::Reshape(_) => {
                let (from, to) = (module.ty(inputs[0]).elements(), types[0].elements());
                if from != to {
                    self.add(Requirement::Equal(from, to), origins);
                }
            }
            Op::Slice(ranges) => {
                for (range, size) in ranges.iter().zip(&module.ty(inputs[0]).shape) {
                    let dims = [&range.start, &range.length, size];
                    let is_static = dims.iter().all(|dim| dim.constant().is_some());
                    if !is_static && *range != Range::new(0, size) {
                        self.add(Requirement::Within(range.clone(), size.clone()), origins);
                    }
                }
            }
            _ => {}
        }
        for extent in extents.into_iter().filter(|extent| extent.constant().is_none()) {
            self.add(Requirement::Extent(extent), origins);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    pub fn check(&self, sizes: &Sizes) -> Result<()> {
        self.list.iter().try_for_each(|(requirement, origins)| {
            requirement.check(sizes).map_err(|error| error.at_nodes(origins))
        })
    }
}

//! Joins a tile program's operations on 32-bit values into chains.

use super::activation::{self, Activation};
use super::chain::{Chain, Link, Links};
use super::rounding::Rounding;
use super::{Action, Instruction, Program, ValueId, Varies};
use crate::DType::{self, *};
use crate::ir::ScalarOp::{self, *};

/// The links that do an operation, if its operand on this `side` is the running value.
fn links_for(op: ScalarOp, dtype: DType, side: usize) -> Option<&'static [Link]> {
    Some(match (op, dtype, side) {
        (Neg, F32, _) => &[Link::Neg],
        (Abs, F32, _) => &[Link::Abs],
        (Floor, F32, _) => &[Link::Floor],
        (Ceil, F32, _) => &[Link::Ceil],
        (Round, F32, _) => &[Link::Round],
        (Sqrt, F32, _) => &[Link::Sqrt],
        (Exp, F32, _) => &[Link::Exp],
        (Log, F32, _) => &[Link::Log],
        (Expm1, F32, _) => &[Link::Expm1],
        (Log1p, F32, _) => &[Link::Log1p],
        (Atan, F32, _) => &[Link::Atan],
        (Tanh, F32, _) => &[Link::Tanh],
        (Erf, F32, _) => &[Link::Erf],
        (Sigmoid, F32, _) => &[Link::Sigmoid],
        (Gelu, F32, _) => &[Link::Gelu],
        (Add, F32, _) => &[Link::Add],
        (Sub, F32, 0) => &[Link::Sub],
        (Sub, F32, _) => &[Link::SubFrom],
        (Mul, F32, _) => &[Link::Mul],
        (Div, F32, 0) => &[Link::Div],
        (Div, F32, _) => &[Link::DivInto],
        (Min, F32, _) => &[Link::Min],
        (Max, F32, _) => &[Link::Max],
        (Add, I32, _) => &[Link::AddIntegers],
        (Sub, I32, 0) => &[Link::SubIntegers],
        (Mul, I32, _) => &[Link::MulIntegers],
        (Cast(F32), I32, _) => &[Link::ToFloat],
        (Cast(I32), F32, _) => &[Link::ToI32],
        (Cast(I8), F32, _) => &[Link::ToI8],
        (Cast(U8), F32, _) => &[Link::ToU8],
        (Cast(I8 | U8), I32, _) => &[],
        (Cast(I32), I8, _) => &[Link::FromI8],
        (Cast(I32), U8, _) => &[Link::FromU8],
        (Cast(F32), I8, _) => &[Link::FromI8, Link::ToFloat],
        (Cast(F32), U8, _) => &[Link::FromU8, Link::ToFloat],
        _ => return None,
    })
}

impl Chain {
    /// What must be added to the chain for it to do `links` next.
    fn extension(
        &self,
        links: &[Link],
        operands: Option<[ValueId; 3]>,
    ) -> Vec<(Link, [ValueId; 3])> {
        let operands = operands.unwrap_or([self.first; 3]);
        let is_widened = matches!(
            (self.links.last(), links.first()),
            (Some((Link::ToI8, _)), Some(Link::FromI8))
                | (Some((Link::ToU8, _)), Some(Link::FromU8))
        );
        links[usize::from(is_widened)..].iter().map(|&link| (link, operands)).collect()
    }
}

impl Program {
    pub(super) fn link(&mut self) {
        let mut readers = vec![0; self.instructions.len()];
        for instruction in &self.instructions {
            let mut operands = instruction.action.operands();
            operands.sort_unstable();
            operands.dedup();
            operands.into_iter().for_each(|operand| readers[operand] += 1);
        }
        for position in 0..self.passes.len() {
            let pass = self.passes[position].instructions.clone();
            for value in pass.clone() {
                self.link_one(value, &|operand| pass.contains(&operand) && readers[operand] == 1);
                self.instructions[value].is_only_stored = readers[value] == 1;
            }
            for value in pass.clone() {
                self.recognize_activation(value);
                self.recognize_rounding(value);
            }
            let is_live =
                |&value: &ValueId| !matches!(self.instructions[value].action, Action::Absorbed);
            self.passes[position].live = pass.filter(is_live).collect();
        }
    }

    /// `is_private` says whether only this instruction reads a value, within one pass.
    fn link_one(&mut self, value: ValueId, is_private: &dyn Fn(ValueId) -> bool) {
        let Action::Map(map, [a, b, c]) = &self.instructions[value].action else { return };
        let (op, dtype, [a, b, c]) = (map.op, map.dtype, [*a, *b, *c]);
        let compared = match &self.instructions[a].action {
            Action::Map(test, [left, right, _]) if (test.op, test.dtype) == (Less, F32) => {
                (op == Select && dtype.size() == 4 && is_private(a)).then_some([*left, *right])
            }
            _ => None,
        };
        // Each way has the running value, the links, and their operands.
        let ways: Vec<(_, &[Link], _)> = match compared {
            Some([left, right]) => vec![
                (b, &[Link::KeepIfLess], Some([c, left, right])),
                (c, &[Link::KeepUnlessLess], Some([b, left, right])),
            ],
            None if (op, dtype, a) == (Mul, F32, b) => vec![(a, &[Link::Square], None)],
            None => {
                let way = |(side, (own, other))| {
                    Some((own, links_for(op, dtype, side)?, (op.arity() > 1).then_some([other; 3])))
                };
                [(a, b), (b, a)].into_iter().enumerate().filter_map(way).collect()
            }
        };
        let continues = |(running, links, operands): &&(ValueId, &[Link], Option<[ValueId; 3]>)| {
            let earlier = &self.instructions[*running];
            let Action::Chain(chain) = &earlier.action else { return false };
            let spoils_rounding = self.rounding(chain.first, &chain.links).is_some() && {
                let longer = [&chain.links[..], &chain.extension(links, *operands)].concat();
                self.rounding(chain.first, &longer).is_none()
            };
            !spoils_rounding
                && is_private(*running)
                && earlier.varies == self.instructions[value].varies
                && !operands.iter().flatten().any(|operand| operand == running)
        };
        let continued = ways.iter().find(continues);
        // A chain cannot start from bytes.
        let Some(&(running, links, operands)) =
            continued.or(ways.first().filter(|_| dtype.size() == 4))
        else {
            return;
        };
        let mut chain = Chain { first: running, links: Vec::new(), narrows: false };
        if continued.is_some()
            && let Action::Chain(earlier) = self.absorb(running)
        {
            chain = earlier;
        }
        if compared.is_some() {
            self.absorb(a);
        }
        chain.links.extend(chain.extension(links, operands));
        chain.narrows = self.instructions[value].element_bytes == 1;
        self.instructions[value].action = Action::Chain(chain);
    }

    fn recognize_activation(&mut self, value: ValueId) {
        let Instruction { action: Action::Chain(chain), varies, .. } = &self.instructions[value]
        else {
            return;
        };
        let constant = |operand: ValueId| match self.instructions[operand] {
            Instruction { action: Action::Constant(at), element_bytes: 4, .. } => {
                // SAFETY: the constants have a block of it there.
                Some(unsafe { *self.constants.as_ptr().add(at).cast::<f32>() })
                    .filter(|it| it.is_finite())
            }
            _ => None,
        };
        if varies.within(self.tiling.size).rows >= activation::ROWS
            && let Some(activation) = Activation::of(chain, constant)
        {
            self.instructions[value].action = Action::Activation(activation, chain.first);
        }
    }

    fn rounding(&self, first: ValueId, links: &Links) -> Option<Rounding> {
        Rounding::of(first, links, &|value| self.instructions[value].varies == Varies::default())
    }

    fn recognize_rounding(&mut self, value: ValueId) {
        if let Action::Chain(chain) = &self.instructions[value].action
            && let Some(rounding) = self.rounding(chain.first, &chain.links)
            && rounding.ends_like(chain)
            && let Action::Chain(chain) = self.absorb(value)
        {
            self.instructions[value].action = Action::Rounding(rounding.into(), chain);
        }
    }

    fn absorb(&mut self, value: ValueId) -> Action {
        std::mem::replace(&mut self.instructions[value].action, Action::Absorbed)
    }
}

//! Branches and loops.
//!
//! Each is first tried as one instruction with modules inside. If that cannot express it (a rank
//! or a sequence's length varies, or the inside has a question), the condition or the trip count
//! is demanded, and what runs is lowered in line.

use super::item::Item;
use super::scope::Scope;
use crate::error::require;
use crate::ir::{Dim, Module, Op, Type, Value};
use crate::tensor::Scalar;
use crate::{DType, Error, Result};

/// Counted loops this short are unrolled, so that their steps fuse with what is around them.
const UNROLLED_STEPS: i64 = 2;

/// How many iterations a loop may have if it cannot be one instruction.
const UNROLLING_LIMIT: i64 = 4096;

/// Lowers a branch from the captured items to its results.
pub type Branch<'a> = &'a dyn Fn(&Scope, &[Item]) -> Result<Vec<Item>>;

/// What one iteration of a loop takes. It gives the same again, with what to stack in place of
/// what it captured.
pub struct Iteration {
    pub index: Value,
    pub condition: Value,
    pub carried: Vec<Item>,
    pub rest: Vec<Item>,
}

pub type Body<'a> = &'a dyn Fn(&Scope, Iteration) -> Result<Iteration>;

/// Lowers one step from its index, the state and the captured values. It gives the next state,
/// then the values to stack.
pub type Step<'a> = &'a dyn Fn(&Scope, Value, &[Value], &[Value]) -> Result<Vec<Value>>;

pub struct Loop<'a> {
    pub limit: Value,
    pub condition: Value,
    pub carried: Vec<Item>,
    pub captured: Vec<Item>,
    pub body: Body<'a>,
    /// The types of the stacks of an unrolled loop that never runs.
    pub stacked: Vec<DType>,
}

impl Scope<'_, '_> {
    pub fn branch(
        &self,
        condition: Value,
        captured: &[Item],
        branches: [Branch; 2],
    ) -> Result<Vec<Item>> {
        let condition = self.builder.reshape(condition, &[])?;
        if self.constant(self.simplified(condition)?)?.is_none()
            && let Some(results) = self.branch_instruction(condition, captured, branches)?
        {
            return Ok(results);
        }
        branches[usize::from(self.demand_integers(condition)? == [0])](self, captured)
    }

    fn branch_instruction(
        &self,
        condition: Value,
        captured: &[Item],
        branches: [Branch; 2],
    ) -> Result<Option<Vec<Item>>> {
        let mark = self.import.symbol_count();
        let inner = [self.nested(), self.nested()];
        let mut arguments = Vec::new();
        let mut lower = |side: usize| {
            arguments = vec![condition];
            branches[side](&inner[side], &self.pass_in(&inner[side], captured, &mut arguments)?)
        };
        // A branch that does not fit these shapes may be there for other ones.
        let (yes, no) = match (lower(0), lower(1)) {
            (Ok(yes), Ok(no)) => (Item::Sequence(yes), Item::Sequence(no)),
            (Err(error), Err(_)) if inner.iter().all(|inner| inner.question().is_none()) => {
                return Err(error);
            }
            _ => return Ok(None),
        };
        let [then, otherwise] = inner;
        let (then, otherwise) =
            (then.builder.finish(yes.values()), otherwise.builder.finish(no.values()));
        let join = |(&a, &b)| self.joined(then.ty(a), otherwise.ty(b), mark);
        let results =
            then.outputs().iter().zip(otherwise.outputs()).map(join).collect::<Option<Vec<_>>>();
        let Some(results) = results
            .filter(|results| yes.is_like(&no) && self.admits(&[&then, &otherwise], results))
        else {
            return Ok(None);
        };
        let op = Op::If { then: then.into(), otherwise: otherwise.into(), results };
        Ok(Some(yes.with_values(self.builder.instruction_results(op, &arguments)?)?.into_list()))
    }

    /// Runs a loop, and gives the last carried items, then the stacks.
    pub fn repeat(&self, shape: &Loop) -> Result<Vec<Item>> {
        let carried = Item::Sequence(shape.carried.clone());
        let mut types: Vec<_> =
            carried.values().into_iter().map(|value| self.builder.ty(value)).collect();
        let mark = self.import.symbol_count();
        // A carried size that changes becomes a symbol, and the body is lowered again.
        loop {
            let (inner, mut arguments) = (self.nested(), carried.values());
            let b = &inner.builder;
            let index = b.parameter("iteration", Type::new(DType::I64, [0; 0]))?;
            let condition = b.parameter("condition", Type::new(DType::Bool, [0; 0]))?;
            let parameters = types.iter().map(|ty| b.parameter("carried", ty.clone()));
            let state = carried.with_values(parameters.collect::<Result<_>>()?)?.into_list();
            let rest = self.pass_in(&inner, &shape.captured, &mut arguments)?;
            let next =
                match (shape.body)(&inner, Iteration { index, condition, carried: state, rest }) {
                    Err(_) if inner.question().is_some() => break,
                    next => next?,
                };
            let state = Item::Sequence(next.carried);
            let stays = |(ty, value): (&Type, Value)| self.widened(ty, &b.ty(value), mark);
            match types.iter().zip(state.values()).map(stays).collect::<Option<Vec<_>>>() {
                Some(same) if state.is_like(&carried) && same == types => {}
                Some(wider) if state.is_like(&carried) => {
                    types = wider;
                    continue;
                }
                _ => break,
            }
            let goes_on = b.reshape(next.condition, &[])?;
            let endless = goes_on == condition || inner.known(goes_on) == Some(vec![Dim::ONE]);
            let trips = match (self.known(shape.limit), self.known(shape.condition)) {
                (Some(limit), Some(first)) if endless && first == [Dim::ONE] => {
                    limit[0].greatest(0)
                }
                _ => self.import.fresh_symbol().into(),
            };
            let mut results: Vec<_> = types.iter().map(|ty| self.outside(ty, mark)).collect();
            for item in &next.rest {
                let mut ty = self.outside(&b.ty(item.value()?), mark);
                ty.shape.insert(0, trips.clone());
                results.push(ty);
            }
            let outputs = Item::Sequence([state.into_list(), next.rest].concat());
            let body = inner.builder.finish([vec![goes_on], outputs.values()].concat());
            if !self.admits(&[&body], &results) {
                break;
            }
            let op = Op::Loop { body: body.into(), carried: types.len(), results };
            let inputs = [vec![shape.limit, shape.condition], arguments].concat();
            return Ok(outputs
                .with_values(self.builder.instruction_results(op, &inputs)?)?
                .into_list());
        }
        self.unroll(shape)
    }

    fn unroll(&self, shape: &Loop) -> Result<Vec<Item>> {
        let b = &self.builder;
        let (mut condition, mut carried) = (shape.condition, shape.carried.clone());
        let mut stacks = vec![Vec::new(); shape.stacked.len()];
        for index in 0..self.demand_integers(shape.limit)?[0] {
            if self.demand_integers(condition)? == [0] {
                break;
            }
            if index == UNROLLING_LIMIT {
                return Err(Error::unsupported(format!(
                    "a loop whose structure changes as it runs is past the limit of {UNROLLING_LIMIT} iterations"
                )));
            }
            let (index, rest) = (b.size(&index.into())?, shape.captured.clone());
            let next = (shape.body)(self, Iteration { index, condition, carried, rest })?;
            stacks.iter_mut().zip(next.rest).for_each(|(stack, item)| stack.push(item));
            (condition, carried) = (b.reshape(next.condition, &[])?, next.carried);
        }
        for (stack, &dtype) in stacks.into_iter().zip(&shape.stacked) {
            carried.push(match stack.first() {
                Some(first) => Item::Tensor(
                    b.stack(&Item::Sequence(stack.clone()).values(), 0)?,
                    first.tensor()?.1,
                ),
                None => b.zeros(dtype, &[Dim::ZERO])?.into(),
            });
        }
        Ok(carried)
    }

    /// Runs `count` steps on a state that keeps its shape, and gives the last state, then `stacked` stacks.
    pub fn steps(
        &self,
        count: &Dim,
        state: &[Value],
        captured: &[Value],
        stacked: usize,
        step: Step,
    ) -> Result<Vec<Value>> {
        let items = |values: &[Value]| values.iter().copied().map(Item::from).collect::<Vec<_>>();
        let values = |items: Vec<Item>| Item::Sequence(items).values();
        let body = |scope: &Scope, now: Iteration| {
            let before = values(now.carried);
            let mut next = step(scope, now.index, &before, &values(now.rest))?;
            require!(next.len() == state.len() + stacked, "the body gives {} results", next.len());
            for (next, before) in next.iter_mut().zip(before) {
                *next = scope.builder.conform(*next, &scope.builder.shape(before))?;
            }
            let (carried, rest) = next.split_at(state.len());
            Ok(Iteration { carried: items(carried), rest: items(rest), ..now })
        };
        let shape = Loop {
            limit: self.builder.size(count)?,
            condition: self.builder.scalar(Scalar::from_i128(DType::Bool, 1))?,
            carried: items(state),
            captured: items(captured),
            body: &body,
            stacked: vec![DType::F32; stacked],
        };
        let is_short = count.constant().is_some_and(|count| (1..=UNROLLED_STEPS).contains(&count));
        Ok(values(if is_short { self.unroll(&shape)? } else { self.repeat(&shape)? }))
    }

    /// `x[index]` along an axis, for a scalar index.
    pub fn pick(&self, x: Value, axis: usize, index: Value) -> Result<Value> {
        match self.known(index).as_deref() {
            Some([position]) => self.builder.index(x, axis, position),
            _ => self.builder.gather(x, axis, &[index]),
        }
    }

    /// The items as `inner` sees them. What is not known already becomes an argument.
    fn pass_in(
        &self,
        inner: &Self,
        items: &[Item],
        arguments: &mut Vec<Value>,
    ) -> Result<Vec<Item>> {
        let mut pass = |value: Value| {
            let ty = self.builder.ty(value);
            if let Some(tensor) = self.constant(value)? {
                inner.builder.literal(tensor)
            } else if let Some(sizes) = self.known(value) {
                inner.spelled(&sizes, &ty)
            } else {
                arguments.push(value);
                inner.builder.parameter("captured", ty)
            }
        };
        items.iter().map(|item| item.map(&mut pass)).collect()
    }

    /// The type with a new symbol for each size that uses one made since `mark`.
    fn outside(&self, ty: &Type, mark: usize) -> Type {
        let size = |size: &Dim| match self.import.is_newer(size, mark) {
            true => self.import.fresh_symbol().into(),
            false => size.clone(),
        };
        Type::new(ty.dtype, ty.shape.iter().map(size))
    }

    /// `ty` with a symbol made since `mark` wherever `other` differs, if only sizes do.
    fn widened(&self, ty: &Type, other: &Type, mark: usize) -> Option<Type> {
        let size =
            |(size, other): (&Dim, &Dim)| match size == other || self.import.is_newer(size, mark) {
                true => size.clone(),
                false => self.import.fresh_symbol().into(),
            };
        let alike = (ty.dtype, ty.rank()) == (other.dtype, other.rank());
        alike.then(|| Type::new(ty.dtype, ty.shape.iter().zip(&other.shape).map(size)))
    }

    /// A type that covers the results of both branches.
    fn joined(&self, a: &Type, b: &Type, mark: usize) -> Option<Type> {
        Some(self.outside(&self.widened(a, b, mark)?, mark))
    }

    /// An exact import must assume nothing, since there is nothing more to fall back on.
    fn admits(&self, modules: &[&Module], results: &[Type]) -> bool {
        !self.import.exact
            || modules.iter().all(|module| module.assumptions().is_empty())
                && results.iter().all(|ty| ty.static_shape().is_some())
    }
}

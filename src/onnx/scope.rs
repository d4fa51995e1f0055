//! A module under construction, and the ways to learn about its values.
//!
//! A lowering that needs a size which depends on data binds a new symbol. One that needs a value
//! for its structure (a rank, a list of axes) *demands* it. If the value is not constant, import
//! stops with that question, and starts again once a run has answered it.

use std::cell::{Cell, RefCell};

use rustc_hash::FxHashMap;

use super::facts::{Elements, Facts};
use super::item::Item;
use super::model::Model;
use crate::ir::{Builder, Dim, Op, Range, ReduceKind, Symbol, Type, Value, shape};
use crate::{DType, Error, Result, Tensor};

/// What all the modules of one import share.
pub struct Import<'a> {
    pub model: &'a Model,
    /// The answers to the questions that earlier attempts ended with, in order.
    answers: RefCell<std::slice::Iter<'a, Tensor>>,
    /// Whether sizes are demanded too, so that the main module has no symbol and assumes nothing.
    pub exact: bool,
    /// The symbols made so far, each with its place in that order.
    symbols: RefCell<FxHashMap<Symbol, usize>>,
    pub lowered_nodes: Cell<usize>,
}

impl<'a> Import<'a> {
    pub fn new(model: &'a Model, answers: &'a [Tensor], exact: bool) -> Self {
        let answers = RefCell::new(answers.iter());
        Self { model, answers, exact, symbols: RefCell::default(), lowered_nodes: Cell::new(0) }
    }

    pub fn symbol_count(&self) -> usize {
        self.symbols.borrow().len()
    }

    pub fn fresh_symbol(&self) -> Symbol {
        let place = self.symbol_count();
        let symbol = Symbol::new(&format!("#{place}"));
        self.symbols.borrow_mut().insert(symbol.clone(), place);
        symbol
    }

    /// Whether a size uses a symbol that was made after the first `count`.
    pub fn is_newer(&self, size: &Dim, count: usize) -> bool {
        Dim::symbols([size])
            .iter()
            .any(|symbol| self.symbols.borrow().get(symbol).is_some_and(|&place| place >= count))
    }
}

pub struct Scope<'a, 'm> {
    pub import: &'a Import<'m>,
    pub builder: Builder,
    facts: RefCell<Facts>,
    /// Only the main module's questions can be answered.
    is_main: bool,
    question: Cell<Option<Value>>,
}

impl<'a, 'm> Scope<'a, 'm> {
    pub fn main(import: &'a Import<'m>) -> Self {
        let (builder, facts, question) = Default::default();
        Self { import, builder, facts, is_main: true, question }
    }

    pub fn nested(&self) -> Self {
        Self { is_main: false, ..Self::main(self.import) }
    }

    /// The value that lowering stopped for.
    pub fn question(&self) -> Option<Value> {
        self.question.get()
    }

    pub fn literal(&self, tensor: Tensor) -> Result<Item> {
        let narrow = tensor.narrow();
        Ok(Item::Tensor(self.builder.literal(tensor.with_narrow(None))?, narrow))
    }

    pub fn constant(&self, value: Value) -> Result<Option<Tensor>> {
        self.facts.borrow_mut().constant(&self.builder, value)
    }

    /// The elements of a small integer tensor, as far as they are known.
    pub fn elements(&self, value: Value) -> Option<Elements> {
        self.facts.borrow_mut().elements(&self.builder, value)
    }

    /// The elements of a small integer tensor, if all are known.
    pub fn known(&self, value: Value) -> Option<Vec<Dim>> {
        self.elements(value)?.into_iter().collect()
    }

    /// The value itself, whatever it takes to learn it.
    pub fn demand(&self, value: Value) -> Result<Tensor> {
        let value = self.simplified(value)?;
        if let Some(tensor) = self.constant(value)? {
            return Ok(tensor);
        }
        if self.is_main
            && let Some(answer) = self.import.answers.borrow_mut().next()
        {
            self.facts.borrow_mut().learn_constant(value, answer.clone());
            return Ok(answer.clone());
        }
        self.question.set(Some(value));
        Err(Error::unsupported("the structure of the result depends on a run-time value"))
    }

    pub fn demand_integers(&self, value: Value) -> Result<Vec<i64>> {
        Ok(self.demand(value)?.scalars().map(|x| x.cast(DType::I64).to_i128() as i64).collect())
    }

    pub fn demand_size(&self, size: &Dim) -> Result<usize> {
        let value = self.demand_integers(self.builder.size(size)?)?[0];
        usize::try_from(value)
            .map_err(|_| Error::invalid_model(format!("the size {value} is negative")))
    }

    /// The value with each of its sizes demanded.
    pub fn with_fixed_shape(&self, value: Value) -> Result<Value> {
        let sizes = self.demand_integers(self.vector(&self.builder.shape(value))?)?;
        self.builder.conform(value, &shape(sizes))
    }

    /// The elements of an integer tensor, none of them negative. Unknown ones become new symbols.
    pub fn sizes(&self, value: Value) -> Result<Vec<Dim>> {
        let b = &self.builder;
        let sizes = match self.elements(value) {
            Some(elements) if !self.import.exact => {
                let flat = b.reshape(b.cast(value, DType::I64), &[elements.len().into()])?;
                let (mut symbols, mut parts) = (Vec::new(), Vec::new());
                let mut sizes = Vec::new();
                for (position, element) in elements.into_iter().enumerate() {
                    if element.is_none() {
                        symbols.push(self.import.fresh_symbol());
                        parts.push(b.slice_axis(flat, 0, Range::new(position, 1))?);
                    }
                    sizes.extend(element.or_else(|| symbols.last().cloned().map(Dim::from)));
                }
                if !symbols.is_empty() {
                    b.instruction(Op::BindSizes(symbols), &[b.concat(&parts, 0)?])?;
                    self.facts.borrow_mut().learn_elements(value, &sizes);
                }
                sizes
            }
            _ => shape(self.demand_integers(value)?),
        };
        match sizes.iter().any(|size| size.bounds().1 < 0) {
            true => Err(Error::invalid_model(format!("the sizes {sizes:?} must not be negative"))),
            false => Ok(sizes),
        }
    }

    /// The one element of an integer tensor, as for [`Self::sizes`].
    pub fn size(&self, value: Value) -> Result<Dim> {
        Ok(self.sizes(self.builder.reshape(value, &[])?)?.remove(0))
    }

    /// The elements of an integer tensor, of either sign.
    pub fn signed_sizes(&self, value: Value) -> Result<Vec<Dim>> {
        if let Some(known) = self.known(value) {
            return Ok(known);
        }
        let b = &self.builder;
        let flat = b.reshape(value, &[b.ty(value).elements()])?;
        let halves = self.sizes(b.max(b.concat(&[flat, b.neg(flat)?], 0), 0)?)?;
        let (positive, negative) = halves.split_at(halves.len() / 2);
        Ok(positive.iter().zip(negative).map(|(plus, minus)| plus - minus).collect())
    }

    /// The coordinates `[rank, count]` of the non-zero elements.
    pub fn nonzero(&self, x: Value) -> Result<Value> {
        let b = &self.builder;
        let flags = if b.dtype(x) == DType::Bool { x } else { b.not(b.equal(x, 0))? };
        let is_short = b.ty(x).elements().bounds().1 <= i32::MAX.into();
        let ones = b.cast(flags, if is_short { DType::I32 } else { DType::I64 });
        let count = self.size(b.reduce(ReduceKind::Sum, ones, &Vec::from_iter(0..b.rank(x)))?)?;
        b.instruction(Op::NonZero { count }, &[flags])
    }

    /// Sizes as an i64 vector.
    pub fn vector(&self, sizes: &[Dim]) -> Result<Value> {
        let b = &self.builder;
        if let Some(numbers) = sizes.iter().map(Dim::constant).collect::<Option<Vec<_>>>() {
            return b.literal(Tensor::from_slice(&[numbers.len()], &numbers)?);
        }
        let parts = sizes.iter().map(|size| b.reshape(b.size(size), &[Dim::ONE]));
        b.concat(&parts.collect::<Result<Vec<_>>>()?, 0)
    }

    /// The value written straight from the sizes that it holds, without the steps that led to them.
    pub fn simplified(&self, value: Value) -> Result<Value> {
        let b = &self.builder;
        let follows_sizes = self.facts.borrow_mut().follows_sizes(b, value);
        match follows_sizes.then(|| self.known(value)).flatten() {
            Some(sizes) => self.spelled(&sizes, &b.ty(value)),
            None => Ok(value),
        }
    }

    /// A tensor of type `ty` that holds `sizes`.
    pub fn spelled(&self, sizes: &[Dim], ty: &Type) -> Result<Value> {
        let b = &self.builder;
        let value = match sizes {
            [size] => b.size(size),
            _ => self.vector(sizes),
        };
        b.cast(b.reshape(value, &ty.shape), ty.dtype)
    }
}

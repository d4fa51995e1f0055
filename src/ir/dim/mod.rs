//! Symbolic sizes: integer polynomials over symbols, with constants as the fast case.

#[cfg(test)]
mod tests;
mod traits;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use crate::{Error, ErrorKind, Result};

/// The greatest value of a symbol. Stating one lets `min(n, i64::MAX)` simplify to `n`.
pub const SYMBOL_LIMIT: i64 = 1 << 40;

const TYPICAL_SIZE: i64 = 64;

/// A size that is known only at run time. It lies in `0..=SYMBOL_LIMIT`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Symbol(Arc<str>);

impl Symbol {
    pub fn new(name: &str) -> Self {
        Self(name.into())
    }

    /// Users' text: never paste it into generated source.
    pub fn name(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Symbol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0.escape_debug())
    }
}

/// The values of symbols in one run.
pub type Sizes = BTreeMap<Symbol, i64>;

/// A factor that polynomial arithmetic cannot look into.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Atom {
    Symbol(Symbol),
    /// Rounds toward negative infinity; division by zero gives zero.
    FloorDiv(Dim, Dim),
    Min(Dim, Dim),
    Max(Dim, Dim),
}

/// A coefficient times a sorted product of atoms.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Term {
    pub atoms: Vec<Atom>,
    pub coefficient: i64,
}

/// An integer expression in a normal form, so that `==` proves two sizes equal.
///
/// Arithmetic saturates, which keeps a hostile shape too large instead of letting it wrap.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Dim(Form);

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Form {
    Constant(i64),
    Sum(Arc<[Term]>),
}

impl Dim {
    pub const ZERO: Self = Self(Form::Constant(0));
    pub const ONE: Self = Self(Form::Constant(1));

    pub fn symbol(name: &str) -> Self {
        Symbol::new(name).into()
    }

    pub fn product<'a>(dims: impl IntoIterator<Item = &'a Dim>) -> Self {
        dims.into_iter().fold(Self::ONE, |product, dim| product * dim)
    }

    pub fn constant(&self) -> Option<i64> {
        match self.0 {
            Form::Constant(value) => Some(value),
            Form::Sum(_) => None,
        }
    }

    /// The symbol, if the expression is nothing else.
    pub fn as_symbol(&self) -> Option<&Symbol> {
        let Form::Sum(terms) = &self.0 else { return None };
        let [Term { atoms, coefficient: 1 }] = &terms[..] else { return None };
        let [Atom::Symbol(symbol)] = &atoms[..] else { return None };
        Some(symbol)
    }

    pub fn terms(&self) -> Vec<Term> {
        match &self.0 {
            Form::Constant(0) => Vec::new(),
            &Form::Constant(coefficient) => vec![Term { atoms: Vec::new(), coefficient }],
            Form::Sum(terms) => terms.to_vec(),
        }
    }

    /// The symbols that any of these expressions uses.
    pub fn symbols<'a>(dims: impl IntoIterator<Item = &'a Dim>) -> BTreeSet<Symbol> {
        let mut found = BTreeSet::new();
        dims.into_iter().for_each(|dim| dim.collect_symbols(&mut found));
        found
    }

    fn collect_symbols(&self, found: &mut BTreeSet<Symbol>) {
        let Form::Sum(terms) = &self.0 else { return };
        for atom in terms.iter().flat_map(|term| &term.atoms) {
            match atom {
                Atom::Symbol(symbol) => drop(found.insert(symbol.clone())),
                Atom::FloorDiv(a, b) | Atom::Min(a, b) | Atom::Max(a, b) => {
                    a.collect_symbols(found);
                    b.collect_symbols(found);
                }
            }
        }
    }

    /// Replaces each symbol for which `value_of` gives an expression.
    pub fn substitute(&self, value_of: &dyn Fn(&Symbol) -> Option<Dim>) -> Self {
        let Form::Sum(terms) = &self.0 else { return self.clone() };
        let factor = |atom: &Atom| match atom {
            Atom::Symbol(symbol) => value_of(symbol).unwrap_or_else(|| symbol.clone().into()),
            Atom::FloorDiv(a, b) => a.substitute(value_of).floor_div(b.substitute(value_of)),
            Atom::Min(a, b) => a.substitute(value_of).least(b.substitute(value_of)),
            Atom::Max(a, b) => a.substitute(value_of).greatest(b.substitute(value_of)),
        };
        terms.iter().fold(Self::ZERO, |sum, term| {
            sum + term
                .atoms
                .iter()
                .fold(Self::from(term.coefficient), |product, atom| product * factor(atom))
        })
    }

    pub fn evaluate(&self, sizes: &Sizes) -> Result<i64> {
        if let Some(value) = self.value_at(sizes) {
            return Ok(value);
        }
        let value = self.substitute(&|symbol| sizes.get(symbol).map(|&size| size.into()));
        value
            .constant()
            .ok_or_else(|| Error::invalid_input(format!("the size `{value}` is not known")))
    }

    /// The value if all symbols have one. Each run at new sizes asks for many, so it allocates nothing.
    fn value_at(&self, sizes: &Sizes) -> Option<i64> {
        let Form::Sum(terms) = &self.0 else { return self.constant() };
        let factor = |atom: &Atom| match atom {
            Atom::Symbol(symbol) => sizes.get(symbol).copied(),
            Atom::FloorDiv(a, b) => {
                Self::from(a.value_at(sizes)?).floor_div(b.value_at(sizes)?).constant()
            }
            Atom::Min(a, b) => Some(a.value_at(sizes)?.min(b.value_at(sizes)?)),
            Atom::Max(a, b) => Some(a.value_at(sizes)?.max(b.value_at(sizes)?)),
        };
        terms.iter().try_fold(0, |sum: i64, Term { atoms, coefficient }| {
            let times = |product: i64, atom| Some(product.saturating_mul(factor(atom)?));
            Some(sum.saturating_add(atoms.iter().try_fold(*coefficient, times)?))
        })
    }

    /// A typical value, for choices that affect only speed.
    pub fn estimate(&self) -> i64 {
        self.substitute(&|_| Some(TYPICAL_SIZE.into())).bounds().0
    }

    /// The value as a count of elements, which cannot be negative.
    pub fn evaluate_extent(&self, sizes: &Sizes) -> Result<usize> {
        match self.evaluate(sizes)? {
            i64::MAX => {
                Err(Error::new(ErrorKind::OutOfMemory, format!("the size `{self}` is too large")))
            }
            value => usize::try_from(value).map_err(|_| {
                Error::invalid_input(format!("the size `{self}` comes to {value}"))
                    .help("the inputs are too small for this model")
            }),
        }
    }

    /// The quotient, if `divisor` provably divides this expression.
    pub fn exact_div(&self, divisor: &Dim) -> Option<Self> {
        if let (Some(a), Some(b)) = (self.constant(), divisor.constant()) {
            return (a.checked_rem(b)? == 0).then(|| (a / b).into());
        }
        // Long division by the term of highest degree.
        let leading = |dim: &Dim| {
            dim.terms().into_iter().max_by_key(|term| (term.atoms.len(), term.atoms.clone()))
        };
        let by = leading(divisor)?;
        let (mut quotient, mut rest) = (Self::ZERO, self.clone());
        for _ in 0..64 {
            let Some(term) = leading(&rest) else { return Some(quotient) };
            let step = Self::from_terms([term.exact_div(&by)?]);
            rest = rest - &step * divisor;
            quotient = quotient + step;
        }
        None
    }

    /// Division that rounds toward negative infinity; division by zero gives zero.
    pub fn floor_div(&self, divisor: impl Into<Dim>) -> Self {
        let divisor = divisor.into();
        match (self.constant(), divisor.constant()) {
            (_, Some(0)) => Self::ZERO,
            (_, Some(by)) if by < 0 => (-self).floor_div(by.saturating_neg()),
            (Some(value), Some(by)) => value.div_euclid(by).into(),
            (None, Some(by)) => self.floor_div_by_constant(by),
            (_, None) => self
                .exact_div(&divisor)
                .unwrap_or_else(|| Atom::FloorDiv(self.clone(), divisor).into()),
        }
    }

    fn floor_div_by_constant(&self, by: i64) -> Self {
        let part = |coefficient: fn(i64, i64) -> i64| {
            let terms = self.terms().into_iter();
            Self::from_terms(
                terms.map(|term| Term { coefficient: coefficient(term.coefficient, by), ..term }),
            )
        };
        let (whole, rest) = (part(i64::div_euclid), part(i64::rem_euclid));
        if rest.constant().is_some() {
            return whole;
        }
        // (a / m + c) / n is (a + c m) / (m n), which keeps chains of strided layers flat.
        let (constant, varying): (Vec<_>, Vec<_>) =
            rest.terms().into_iter().partition(|term| term.atoms.is_empty());
        if let [Term { atoms, coefficient: 1 }] = &varying[..]
            && let [Atom::FloorDiv(inner, m)] = &atoms[..]
            && m.constant().is_some()
        {
            return whole + (inner + Self::from_terms(constant) * m).floor_div(m * by);
        }
        whole + Self::from(Atom::FloorDiv(rest, by.into()))
    }

    /// Division that rounds up, for a positive divisor.
    pub fn ceil_div(&self, divisor: impl Into<Dim>) -> Self {
        let divisor = divisor.into();
        self.exact_div(&divisor).unwrap_or_else(|| (self + &divisor - 1).floor_div(divisor))
    }

    /// The smaller of two sizes. (`min` is `Ord`'s, which compares the expressions' forms.)
    pub fn least(&self, other: impl Into<Dim>) -> Self {
        let other = other.into();
        match () {
            () if self.at_most(&other) => self.clone(),
            () if other.at_most(self) => other,
            () => Atom::Min(self.clone().min(other.clone()), self.clone().max(other)).into(),
        }
    }

    /// The larger of two sizes.
    pub fn greatest(&self, other: impl Into<Dim>) -> Self {
        let other = other.into();
        match () {
            () if self.at_most(&other) => other,
            () if other.at_most(self) => self.clone(),
            () => Atom::Max(self.clone().min(other.clone()), self.clone().max(other)).into(),
        }
    }

    /// Whether `self <= other` is proven for every value of the symbols.
    pub fn at_most(&self, other: &Dim) -> bool {
        match (self.constant(), other.constant()) {
            (Some(a), Some(b)) => a <= b,
            _ => self.bounds().1 <= other.bounds().0 || (other - self).bounds().0 >= 0,
        }
    }

    /// Whether the two sizes are proven to differ for every value of the symbols.
    pub fn differs_from(&self, other: &Dim) -> bool {
        let (low, high) = (self - other).bounds();
        low > 0 || high < 0
    }

    /// Bounds on the value, both inclusive; not always the tightest.
    pub fn bounds(&self) -> (i64, i64) {
        match &self.0 {
            &Form::Constant(value) => (value, value),
            Form::Sum(terms) => {
                let (low, high) =
                    terms.iter().map(Term::bounds).fold((0, 0), |sum: (i128, i128), term| {
                        (sum.0.saturating_add(term.0), sum.1.saturating_add(term.1))
                    });
                let narrow = |bound: i128| bound.clamp(i64::MIN.into(), i64::MAX.into()) as i64;
                (narrow(low), narrow(high))
            }
        }
    }

    fn from_terms(terms: impl IntoIterator<Item = Term>) -> Self {
        let mut merged = BTreeMap::<Vec<Atom>, i64>::new();
        for term in terms {
            let sum = merged.entry(term.atoms).or_default();
            *sum = sum.saturating_add(term.coefficient);
        }
        let terms = merged.into_iter().map(|(atoms, coefficient)| Term { atoms, coefficient });
        let terms: Vec<_> = terms.filter(|term| term.coefficient != 0).collect();
        match &terms[..] {
            [] => Self::ZERO,
            [term] if term.atoms.is_empty() => term.coefficient.into(),
            _ => Self(Form::Sum(terms.into())),
        }
    }

    fn plus(&self, other: &Dim) -> Self {
        match (self.constant(), other.constant()) {
            (Some(a), Some(b)) => a.saturating_add(b).into(),
            (Some(0), _) => other.clone(),
            (_, Some(0)) => self.clone(),
            _ => Self::from_terms(self.terms().into_iter().chain(other.terms())),
        }
    }

    fn minus(&self, other: &Dim) -> Self {
        self.plus(&-other)
    }

    fn times(&self, other: &Dim) -> Self {
        match (self.constant(), other.constant()) {
            (Some(a), Some(b)) => a.saturating_mul(b).into(),
            (Some(1), _) => other.clone(),
            (_, Some(1)) => self.clone(),
            _ => {
                let (left, right) = (self.terms(), other.terms());
                Self::from_terms(left.iter().flat_map(|a| right.iter().map(|b| a.times(b))))
            }
        }
    }
}

impl Term {
    fn times(&self, other: &Term) -> Term {
        let mut atoms = [&self.atoms[..], &other.atoms].concat();
        atoms.sort();
        Term { atoms, coefficient: self.coefficient.saturating_mul(other.coefficient) }
    }

    fn exact_div(mut self, by: &Term) -> Option<Term> {
        for atom in &by.atoms {
            let position = self.atoms.iter().position(|own| own == atom)?;
            self.atoms.remove(position);
        }
        (self.coefficient.checked_rem(by.coefficient)? == 0)
            .then(|| Term { coefficient: self.coefficient / by.coefficient, ..self })
    }

    fn bounds(&self) -> (i128, i128) {
        let start = (i128::from(self.coefficient), i128::from(self.coefficient));
        self.atoms.iter().map(Atom::bounds).fold(start, |(low, high), (a, b)| {
            let corners =
                [(low, a), (low, b), (high, a), (high, b)].map(|(x, y)| x.saturating_mul(y.into()));
            corners.iter().fold((i128::MAX, i128::MIN), |(low, high), &x| (low.min(x), high.max(x)))
        })
    }
}

impl Atom {
    fn bounds(&self) -> (i64, i64) {
        let both = |a: &Dim, b: &Dim, pick: fn(i64, i64) -> i64| {
            let (a, b) = (a.bounds(), b.bounds());
            (pick(a.0, b.0), pick(a.1, b.1))
        };
        match self {
            Self::Symbol(_) => (0, SYMBOL_LIMIT),
            Self::Min(a, b) => both(a, b, i64::min),
            Self::Max(a, b) => both(a, b, i64::max),
            Self::FloorDiv(a, b) => match (a.bounds(), b.constant()) {
                ((low, high), Some(by)) => (low.div_euclid(by), high.div_euclid(by)),
                ((low, high), None) if b.bounds().0 >= 0 => (low.min(0), high.max(0)),
                _ => (i64::MIN, i64::MAX),
            },
        }
    }
}

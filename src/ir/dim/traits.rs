//! Conversions, operators and printing.

use std::fmt;
use std::ops::{Add, Mul, Neg, Sub};

use super::{Atom, Dim, Form, Symbol, Term};

impl From<Atom> for Dim {
    fn from(atom: Atom) -> Self {
        Self(Form::Sum([Term { atoms: vec![atom], coefficient: 1 }].into()))
    }
}

impl From<Symbol> for Dim {
    fn from(symbol: Symbol) -> Self {
        Atom::Symbol(symbol).into()
    }
}

impl From<i64> for Dim {
    fn from(value: i64) -> Self {
        Self(Form::Constant(value))
    }
}

impl From<i32> for Dim {
    fn from(value: i32) -> Self {
        i64::from(value).into()
    }
}

impl From<usize> for Dim {
    fn from(value: usize) -> Self {
        i64::try_from(value).unwrap_or(i64::MAX).into()
    }
}

impl From<&Dim> for Dim {
    fn from(dim: &Dim) -> Self {
        dim.clone()
    }
}

impl PartialEq<i64> for Dim {
    fn eq(&self, other: &i64) -> bool {
        self.constant() == Some(*other)
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $implementation:ident),*) => {$(
        impl<T: Into<Dim>> $trait<T> for &Dim {
            type Output = Dim;
            fn $method(self, other: T) -> Dim { self.$implementation(&other.into()) }
        }
        impl<T: Into<Dim>> $trait<T> for Dim {
            type Output = Dim;
            fn $method(self, other: T) -> Dim { self.$implementation(&other.into()) }
        }
    )*};
}
operators!(Add add plus, Sub sub minus, Mul mul times);

impl Neg for &Dim {
    type Output = Dim;
    fn neg(self) -> Dim {
        self * -1
    }
}

impl fmt::Display for Atom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Symbol(symbol) => write!(f, "{symbol}"),
            Self::FloorDiv(a, b) => write!(f, "div({a}, {b})"),
            Self::Min(a, b) => write!(f, "min({a}, {b})"),
            Self::Max(a, b) => write!(f, "max({a}, {b})"),
        }
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Form::Sum(terms) = &self.0 else { return write!(f, "{}", self.bounds().0) };
        for (position, Term { atoms, coefficient }) in terms.iter().rev().enumerate() {
            let sign = if *coefficient < 0 { "-" } else { ["", "+"][usize::from(position > 0)] };
            let shown = (coefficient.unsigned_abs() != 1 || atoms.is_empty())
                .then(|| coefficient.unsigned_abs());
            let factors = shown.iter().map(u64::to_string).chain(atoms.iter().map(Atom::to_string));
            write!(f, "{sign}{}", factors.collect::<Vec<_>>().join("*"))?;
        }
        Ok(())
    }
}

impl fmt::Debug for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

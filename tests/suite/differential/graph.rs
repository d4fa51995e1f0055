//! A random graph as a list of seeded steps, any of which can be left out.

use fastrand::Rng;
use hipwright::ir::{Builder, Dim, Program, Shape, Sizes, Symbol, Type, Value};
use hipwright::tensor::Scalar;
use hipwright::{DType, Error, Result, Tensor};

use super::steps;

const SYMBOLS: [&str; 2] = ["a", "b"];
const GREATEST_SYMBOL: i64 = 9;
const MOST_ELEMENTS: i64 = 20_000;

#[derive(Clone)]
pub struct Recipe {
    seed: u64,
    steps: Vec<u64>,
    /// The steps whose results are outputs even if something reads them.
    exported: Vec<u64>,
}

impl Recipe {
    pub fn random(seed: u64) -> Self {
        let mut rng = Rng::with_seed(mix(seed, 0));
        let steps: Vec<_> = (1..rng.u64(3..16)).collect();
        Self { seed, exported: steps.iter().copied().filter(|_| rng.u8(..8) == 0).collect(), steps }
    }

    /// Each recipe with one step or one output less.
    pub fn smaller(&self) -> Vec<Self> {
        let without =
            |list: &[u64], step: &u64| list.iter().copied().filter(|other| other != step).collect();
        let fewer_steps = self
            .steps
            .iter()
            .rev()
            .map(|step| Self { steps: without(&self.steps, step), ..self.clone() });
        let fewer_outputs = self
            .exported
            .iter()
            .map(|step| Self { exported: without(&self.exported, step), ..self.clone() });
        fewer_steps.chain(fewer_outputs).collect()
    }

    pub fn build(&self) -> Case {
        use DType::*;
        let (b, mut rng) = (Builder::new(), Rng::with_seed(mix(self.seed, u64::MAX)));
        let dtype = pick(
            &mut rng,
            &[F32, F32, F32, F32, F32, F16, F16, F16, BF16, F64, I32, I32, I64, I8, U8],
        );
        let (is_dynamic, has_specials) = (rng.u8(..3) == 0, rng.u8(..10) == 0);
        let mut g = Graph {
            b: &b,
            rng,
            dtype,
            is_dynamic,
            step: 0,
            made: Vec::new(),
            fillings: Vec::new(),
        };
        if is_dynamic {
            // Shows the symbols' values, which other inputs may hold only within expressions.
            g.parameter(Type::new(Bool, SYMBOLS.map(Dim::symbol)), Filling::Numbers(0))
                .expect("it is valid");
        }
        for &step in &self.steps {
            (g.step, g.rng) = (step, Rng::with_seed(mix(self.seed, step)));
            // A step that does not suit the values that it drew adds nothing that is read.
            if let Ok(value) = steps::any(&mut g).and_then(|value| g.check_size(value)) {
                g.made.push((step, value));
            }
        }
        let mut is_live = vec![false; b.module().len()];
        let mut outputs = Vec::new();
        for &(step, value) in g.made.iter().rev() {
            if !is_live[value.node.index()] || self.exported.contains(&step) {
                outputs.insert(0, value);
            }
            is_live[value.node.index()] = true;
            for (node, instruction) in b.module().instructions().rev() {
                let is_read = is_live[node.index()];
                instruction.inputs.iter().for_each(|input| is_live[input.node.index()] |= is_read);
            }
        }
        let fillings = g.fillings;
        Case { program: b.finish(outputs).into(), fillings, has_specials, seed: self.seed }
    }
}

fn mix(a: u64, b: u64) -> u64 {
    Rng::with_seed(Rng::with_seed(a).u64(..) ^ b.wrapping_mul(0x9E37_79B9_7F4A_7C15)).u64(..)
}

fn pick<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())].clone()
}

/// What a tensor is filled with, and from which seed.
#[derive(Clone)]
enum Filling {
    Numbers(u64),
    /// Valid indices of an axis of this length, negative ones included.
    Indices(u64, Dim),
}

impl Filling {
    fn tensor(&self, ty: &Type, sizes: &Sizes, has_specials: bool) -> Result<Tensor> {
        let (Self::Numbers(seed) | Self::Indices(seed, _)) = self;
        let mut rng =
            Rng::with_seed(sizes.values().fold(*seed, |seed, &size| mix(seed, size as u64)));
        let (dtype, mut tensor) = (ty.dtype, Tensor::zeros(ty.dtype, &ty.evaluate(sizes)?)?);
        for slot in tensor.bytes_mut().chunks_mut(dtype.size()) {
            let value = match self {
                Self::Indices(_, bound) => {
                    let bound = bound.evaluate(sizes)?.max(1);
                    Scalar::new(rng.i64(-bound..bound))
                }
                _ if dtype == DType::Bool => Scalar::new(rng.i64(0..2)),
                _ if dtype.is_integer() => Scalar::new(rng.i64(-9..10)),
                _ if has_specials && rng.u8(..40) == 0 => {
                    Scalar::new(pick(&mut rng, &[f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 0.0]))
                }
                _ => Scalar::new(rng.f64() * 3.0 - 1.5),
            };
            slot.copy_from_slice(value.cast(dtype).bytes());
        }
        Ok(tensor)
    }
}

pub struct Case {
    pub program: Program,
    fillings: Vec<Filling>,
    /// Whether inputs hold NaN and infinities.
    has_specials: bool,
    seed: u64,
}

impl Case {
    /// The sizes and the inputs of a few runs.
    pub fn runs(&self) -> Vec<(Sizes, Vec<Tensor>)> {
        let mut rng = Rng::with_seed(self.seed);
        let is_dynamic = self.program.main.parameters().any(|(.., ty)| ty.static_shape().is_none());
        let run = |_| {
            let size = |name| {
                (
                    Symbol::new(name),
                    pick(&mut rng, &[0, 1, 1, 2, 3, 4, 5, 6, 7, 8, 8, GREATEST_SYMBOL]),
                )
            };
            let sizes = SYMBOLS.map(size).into();
            let types = self.program.main.parameters().map(|(.., ty)| ty);
            let inputs = types
                .zip(&self.fillings)
                .map(|(ty, filling)| filling.tensor(ty, &sizes, self.has_specials));
            let inputs = inputs.collect::<Result<_>>().ok()?;
            Some((sizes, inputs))
        };
        (0..if is_dynamic { 3 } else { 1 }).filter_map(run).collect()
    }
}

/// A graph in the making, and the random choices that steps share.
pub struct Graph<'a> {
    pub b: &'a Builder,
    pub rng: Rng,
    /// The type of most values.
    pub dtype: DType,
    is_dynamic: bool,
    pub step: u64,
    made: Vec<(u64, Value)>,
    fillings: Vec<Filling>,
}

impl Graph<'_> {
    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        pick(&mut self.rng, choices)
    }

    pub fn one_in(&mut self, count: u8) -> bool {
        self.rng.u8(..count) == 0
    }

    pub fn dim(&mut self) -> Dim {
        match self.is_dynamic && self.one_in(3) {
            true => Dim::symbol(self.pick(&SYMBOLS)),
            false if self.one_in(150) => Dim::ZERO,
            false => self
                .pick(&[1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 12, 16, 17, 24, 32, 40, 70])
                .into(),
        }
    }

    /// A shape of few enough elements to leave room for growth.
    pub fn shape(&mut self, rank: usize) -> Shape {
        loop {
            let shape: Shape = (0..rank).map(|_| self.dim()).collect();
            if greatest_elements(&shape).is_some_and(|count| count <= MOST_ELEMENTS / 4) {
                return shape;
            }
        }
    }

    fn check_size(&self, value: Value) -> Result<Value> {
        check_shape(&self.b.shape(value)).map(|()| value)
    }

    fn parameter(&mut self, ty: Type, filling: Filling) -> Result<Value> {
        check_shape(&ty.shape)?;
        ty.evaluate(&greatest_sizes())?;
        let value = self.b.parameter(&format!("x{}", self.fillings.len()), ty)?;
        self.fillings.push(filling);
        Ok(value)
    }

    fn filled(&mut self, ty: Type, filling: Filling, is_constant: bool) -> Result<Value> {
        check_shape(&ty.shape)?;
        match filling.tensor(&ty, &Sizes::new(), false) {
            Ok(tensor) if is_constant => self.b.literal(tensor),
            _ => self.parameter(ty, filling),
        }
    }

    /// A literal, unless the shape is symbolic.
    pub fn weights(&mut self, dtype: DType, shape: &[Dim]) -> Result<Value> {
        let filling = Filling::Numbers(self.rng.u64(..));
        self.filled(Type::new(dtype, shape), filling, true)
    }

    pub fn fresh(&mut self, dtype: DType, shape: &[Dim]) -> Result<Value> {
        let (filling, is_constant) = (Filling::Numbers(self.rng.u64(..)), self.one_in(4));
        self.filled(Type::new(dtype, shape), filling, is_constant)
    }

    pub fn indices(&mut self, shape: &[Dim], bound: &Dim) -> Result<Value> {
        bound.evaluate(&greatest_sizes())?;
        let ty = Type::new(self.pick(&[DType::I64, DType::I64, DType::I32]), shape);
        let (filling, is_constant) =
            (Filling::Indices(self.rng.u64(..), bound.clone()), self.one_in(3));
        self.filled(ty, filling, is_constant)
    }

    /// An earlier result, most likely a recent one. Leaving out another step does not change which.
    pub fn earlier(&mut self, suits: impl Fn(&Type) -> bool) -> Option<Value> {
        let draw = self.rng.u64(..);
        let remoteness = |step: u64| (mix(draw, step) >> 40) * (self.step - step).pow(2);
        let suitable = self.made.iter().filter(|(_, value)| suits(&self.b.ty(*value)));
        suitable.min_by_key(|(step, _)| remoteness(*step)).map(|&(_, value)| value)
    }

    /// An earlier result or a new input, of one of these ranks.
    pub fn operand(&mut self, ranks: std::ops::RangeInclusive<usize>) -> Result<Value> {
        match self.earlier(|ty| ranks.contains(&ty.rank())) {
            Some(value) => Ok(value),
            None => {
                let rank = self.rng.usize(*ranks.start()..=4.min(*ranks.end()));
                let shape = self.shape(rank);
                self.fresh(self.dtype, &shape)
            }
        }
    }

    /// An operand of a type that has arithmetic.
    pub fn number(&mut self, ranks: std::ops::RangeInclusive<usize>) -> Result<Value> {
        let x = self.operand(ranks)?;
        if self.b.dtype(x) == DType::Bool { self.b.cast(x, self.dtype) } else { Ok(x) }
    }

    pub fn float(&mut self, ranks: std::ops::RangeInclusive<usize>) -> Result<Value> {
        let x = self.number(ranks)?;
        if self.b.dtype(x).is_float() { Ok(x) } else { self.b.cast(x, DType::F32) }
    }

    /// A value of exactly this type: an earlier one, perhaps through a view, or a new one.
    pub fn like(&mut self, dtype: DType, shape: &[Dim]) -> Result<Value> {
        let stretches = |ty: &Type| {
            ty.rank() <= shape.len()
                && ty
                    .shape
                    .iter()
                    .rev()
                    .zip(shape.iter().rev())
                    .all(|(from, to)| from == to || *from == 1)
        };
        let found = match self.rng.u8(..5) {
            0 | 1 => self.earlier(stretches).map(|x| self.b.broadcast(x, shape)),
            2 => self
                .earlier(|ty| ty.elements() == Dim::product(shape))
                .map(|x| self.b.reshape(x, shape)),
            _ => None,
        };
        if let Some(x) = found {
            return self.b.cast(x, dtype);
        }
        let is_whole = self.one_in(2);
        let small: Shape = shape
            .iter()
            .map(|size| if is_whole || self.one_in(2) { size.clone() } else { Dim::ONE })
            .collect();
        self.b.broadcast(self.fresh(dtype, &small), shape)
    }
}

fn greatest_sizes() -> Sizes {
    SYMBOLS.map(|name| (Symbol::new(name), GREATEST_SYMBOL)).into()
}

/// A count of non-zero elements is taken to be a thousand at most.
fn greatest_elements(shape: &[Dim]) -> Option<i64> {
    let greatest =
        |symbol: &Symbol| Some(greatest_sizes().get(symbol).copied().unwrap_or(1000).into());
    Dim::product(shape).substitute(&greatest).constant()
}

fn check_shape(shape: &[Dim]) -> Result<()> {
    match greatest_elements(shape) {
        Some(0..=MOST_ELEMENTS) if shape.len() <= 6 => Ok(()),
        _ => Err(Error::unsupported("the tensor is too large for a quick test")),
    }
}

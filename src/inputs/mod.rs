//! Generates inputs that a model accepts: token ids in range, masks of ones, the rest at random.

mod demand;

use std::collections::BTreeSet;

use demand::Demand;
use xxhash_rust::xxh3::xxh3_64;

use crate::ir::{Dim, Module, Program, SizeRange, Sizes, Symbol, Type};
use crate::tensor::Scalar;
use crate::{DType, Result, Tensor};

/// Makes the values of one parameter. They depend only on its name, type and use.
#[derive(Clone, Debug)]
pub struct Generator {
    name: String,
    ty: Type,
    demand: Demand,
}

impl Generator {
    /// One generator for each of a module's parameters, in order.
    pub fn for_parameters(module: &Module) -> Vec<Self> {
        let parameters = module.parameters().zip(demand::on_parameters(module, &[]));
        parameters
            .map(|((_, name, ty), demand)| Self { name: name.into(), ty: ty.clone(), demand })
            .collect()
    }

    /// As [`Self::for_parameters`]. Where a part of the model is still to be imported, any
    /// parameter may steer it.
    pub fn for_program(program: &Program) -> Vec<Self> {
        let mut generators = Self::for_parameters(&program.main);
        for generator in generators.iter_mut().filter(|_| program.pending.is_some()) {
            generator.demand = generator.demand.and(Demand::Steers);
        }
        generators
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Values that are valid for the model. `sizes` covers the symbols of all parameters.
    pub fn generate(&self, sizes: &Sizes) -> Result<Tensor> {
        let dtype = self.ty.dtype;
        let mut random = fastrand::Rng::with_seed(xxh3_64(self.name.as_bytes()));
        let integers = match &self.demand {
            Demand::Index(length) => {
                // A length that depends on data is unknown here, and zero fits any.
                let last = length.evaluate(sizes).map_or(0, |length| (length - 1).max(0));
                0..=i128::from(last).min(Scalar::highest(dtype).to_i128())
            }
            // The graph does not tell a mask of floats or bytes from data, but its name does.
            _ if dtype == DType::Bool || self.name.to_lowercase().contains("mask") => 1..=1,
            _ if dtype.is_float() => {
                return self.fill(sizes, || Scalar::from_f64(dtype, random.f64() * 2.0 - 1.0));
            }
            _ if dtype.size() == 1 => {
                Scalar::lowest(dtype).to_i128()..=Scalar::highest(dtype).to_i128()
            }
            Demand::Steers => 1..=1,
            Demand::Free => 1..=100,
        };
        self.fill(sizes, || Scalar::from_i128(dtype, random.i128(integers.clone())))
    }

    /// One value throughout.
    pub fn constant(&self, sizes: &Sizes, value: f64) -> Result<Tensor> {
        self.fill(sizes, || Scalar::from_f64(self.ty.dtype, value))
    }

    fn fill(&self, sizes: &Sizes, mut next: impl FnMut() -> Scalar) -> Result<Tensor> {
        let dtype = self.ty.dtype;
        let mut tensor = (self.ty.evaluate(sizes).and_then(|shape| Tensor::zeros(dtype, &shape)))
            .map_err(|error| error.at(format_args!("parameter {:?}", self.name)))?;
        for element in tensor.bytes_mut().chunks_exact_mut(dtype.size()) {
            element.copy_from_slice(next().bytes());
        }
        Ok(tensor)
    }
}

/// Values for a parameter whose use is unknown: floats from -1 to 1, or zeros and ones, which suit
/// ids and masks alike.
pub fn random(dtype: DType, shape: &[usize], seed: u64) -> Result<Tensor> {
    let mut random = fastrand::Rng::with_seed(seed);
    let ty = Type::new(dtype, shape.iter().copied());
    Generator { name: "generated".into(), ty, demand: Demand::Free }.fill(&Sizes::new(), || {
        let value = if dtype.is_float() { random.f64() * 2.0 - 1.0 } else { random.f64().round() };
        Scalar::from_f64(dtype, value)
    })
}

/// The sizes that the given parameters' shapes imply. Whether they agree is checked by the run.
pub fn sizes_from_shapes<'a>(
    parameters: &[Generator],
    shape_of: impl Fn(&str) -> Option<&'a [usize]>,
) -> Sizes {
    let given =
        parameters.iter().filter_map(|it| Some(it.ty.shape.iter().zip(shape_of(&it.name)?)));
    let bound = |(dim, &size): (&Dim, &usize)| Some((dim.as_symbol()?.clone(), size as i64));
    given.flatten().filter_map(bound).collect()
}

/// The symbols in the parameters' shapes to which `sizes` gives no value.
pub fn unknown_sizes(parameters: &[Generator], sizes: &Sizes) -> BTreeSet<Symbol> {
    let mut symbols = Dim::symbols(parameters.iter().flat_map(|it| &it.ty.shape));
    symbols.retain(|symbol| !sizes.contains_key(symbol));
    symbols
}

/// The size at which to run when nothing gives one.
pub fn default_size(program: &Program, symbol: &Symbol) -> usize {
    program.ranges.get(symbol).map_or(1, SizeRange::default_size)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ir::{Builder, Value};

    /// The least and greatest value generated for an i64 parameter with this use.
    fn extremes(usage: impl Fn(&Builder, Value, Value) -> Result<Value>) -> (i64, i64) {
        let b = Builder::new();
        let x = b.parameter("x", Type::new(DType::I64, [500])).unwrap();
        let table = b.literal(Tensor::zeros(DType::F32, &[7, 3]).unwrap()).unwrap();
        let output = usage(&b, x, table).unwrap();
        let generated =
            Generator::for_parameters(&b.finish(vec![output]))[0].generate(&Sizes::new());
        let values = generated.unwrap().as_slice::<i64>().unwrap().to_vec();
        (*values.iter().min().unwrap(), *values.iter().max().unwrap())
    }

    #[test]
    fn indices_span_the_axis_that_they_index() {
        assert_eq!(extremes(|b, x, table| b.gather(table, 0, &[x])), (0, 6));
        assert_eq!(extremes(|b, x, table| b.gather(table, 1, &[b.cast(x, DType::I32)?])), (0, 2));
        assert_eq!(extremes(|b, x, table| b.gather(table, 0, &[x, x])), (0, 2));
        assert_eq!(extremes(|b, x, table| b.gather(table, 0, &[b.add(x, 2.0)?])), (0, 4));
    }

    #[test]
    fn masks_are_ones_and_plain_integers_vary() {
        assert_eq!(extremes(|b, x, _| b.cast(b.sub(1.0, x), DType::F32)), (1, 1));
        assert_eq!(extremes(|b, x, table| b.gather(table, 0, &[b.mul(x, x)?])), (1, 1));
        let (least, greatest) = extremes(|b, x, _| b.mul(x, x));
        assert!(0 < least && least < greatest);
    }
}

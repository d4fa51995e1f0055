//! The rules that a problem must keep.

use super::{DataType, Epilogue, Problem, TensorName, ensure};
use crate::{Error, ErrorKind, Result};

/// Identifiers have a letter for each index, from `i` on.
const MOST_INDICES: usize = 18;
/// Keeps all address arithmetic far inside 64 bits.
const MOST_ELEMENTS: u128 = 1 << 44;

impl Problem {
    /// Says what is wrong with the problem, if anything is.
    pub fn check(&self) -> Result<()> {
        self.check_indices()?;
        TensorName::ALL.into_iter().try_for_each(|name| self.check_tensor(name))?;
        self.check_types()?;
        ensure!(
            !self.placement(TensorName::D).overlaps(),
            "D's strides {:?} are too small for its sizes {:?}: its elements overlap",
            self.d.strides,
            self.sizes_of(TensorName::D)
        );
        let layout = |name| {
            let tensor = self.tensor(name);
            let strides = (0..self.rank()).filter(|&index| self.sizes[index] > 1);
            let strides: Vec<_> = strides.map(|index| self.stride(name, index)).collect();
            (tensor.data_type, tensor.offset, strides)
        };
        ensure!(
            !self.c_equals_d || layout(TensorName::C) == layout(TensorName::D),
            "C and D cannot be one buffer: their types, offsets or strides differ"
        );
        Ok(())
    }

    pub(super) fn check_indices(&self) -> Result<()> {
        let (rank, bound) = (self.rank(), self.indices.bound.len());
        ensure!(rank + bound <= MOST_INDICES, "a problem has {MOST_INDICES} indices at most");
        for name in TensorName::ALL {
            let positions: Vec<_> = self.positions(name).iter().map(|(at, _)| *at).collect();
            ensure!(
                positions.iter().copied().eq(0..positions.len()),
                "the indices stand at the positions {positions:?} of {name}, which must count \
                 from 0 without a gap or a repeat"
            );
        }
        ensure!(
            self.sizes.len() == rank + bound,
            "the problem size {:?} must have {} numbers: D's {rank} sizes, then {bound} summed \
             (a GEMM takes M,N,batch,K)",
            self.sizes,
            rank + bound
        );
        Ok(())
    }

    fn check_tensor(&self, name: TensorName) -> Result<()> {
        let (tensor, axes, sizes) = (self.tensor(name), self.axes(name), self.sizes_of(name));
        ensure!(
            tensor.strides.len() == axes.len(),
            "{name} has {} indices, but the strides {:?}",
            axes.len(),
            tensor.strides
        );
        let wide = || sizes.iter().map(|&size| size.max(1) as u128);
        let spans = wide().zip(&tensor.strides).map(|(size, &stride)| size * stride as u128);
        let pads = tensor.zero_pads.iter().map(|pad| pad.leading as u128 + pad.trailing as u128);
        let reach = spans.chain(pads).fold(tensor.offset as u128, u128::saturating_add);
        if reach.max(wide().fold(1, u128::saturating_mul)) > MOST_ELEMENTS {
            let message = format!("{name}, of the sizes {sizes:?}, reaches past 2^44 elements");
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        let mut padded = Vec::new();
        for pad in &tensor.zero_pads {
            let is_free = self.indices.free.iter().any(|index| index.d == pad.anchor);
            ensure!(
                is_free && pad.bound >= self.rank(),
                "a zero pad of {name} needs a free and a summed index, not {} and {}: D's indices \
                 are numbered from 0, and the summed ones from {}",
                pad.anchor,
                pad.bound,
                self.rank()
            );
            for index in [pad.anchor, pad.bound] {
                ensure!(axes.contains(&index), "{name} has no index {index} to pad");
                ensure!(!padded.contains(&index), "{name}'s index {index} has two zero pads");
                padded.push(index);
            }
        }
        Ok(())
    }

    fn check_types(&self) -> Result<()> {
        let types @ [a, b, c, d] = TensorName::ALL.map(|name| self.tensor(name).data_type);
        let is_complex = a.is_complex();
        ensure!(
            types.iter().all(|it| it.is_complex() == is_complex),
            "A, B, C and D must be all complex or all real, and are {a}, {b}, {c} and {d}"
        );
        ensure!(
            (a == DataType::Int8x4) == (b == DataType::Int8x4)
                && c.components() < 4
                && d.components() < 4,
            "Int8x4 is a type for A and B together, but the types are {a}, {b}, {c} and {d}"
        );
        for (name, coefficient) in [("alpha", self.alpha), ("beta", self.beta)] {
            let (data_type, value) = (coefficient.data_type, coefficient.value);
            ensure!(
                value.im == 0.0 || (is_complex && data_type.is_complex()),
                "{name} is {value}, which needs complex types"
            );
            ensure!(
                !data_type.is_integer() || coefficient.rounded() == value,
                "{name} is {}, which {data_type} cannot hold",
                value.re
            );
        }
        ensure!(
            self.epilogue == Epilogue::default() || (!is_complex && self.rank() > 0),
            "a bias, scales and an activation need a real D with an index"
        );
        ensure!(
            self.epilogue.bias.is_none_or(|it| it.components() == 1),
            "a bias has one real number in each element"
        );
        Ok(())
    }
}

//! What a compile may do in fewer than 16 bits.

use std::collections::BTreeMap;
use std::sync::Arc;

/// The 8-bit type of a layer's input and weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EightBit {
    Int8,
    /// E4M3. A target without such products rounds to it, and multiplies in the model's type.
    Fp8,
}

impl EightBit {
    pub const ALL: [Self; 2] = [Self::Int8, Self::Fp8];
}

impl std::fmt::Display for EightBit {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(if *self == Self::Int8 { "int8" } else { "fp8" })
    }
}

/// For each layer, the greatest magnitude that calibration met in each channel of its input.
pub type Ranges = BTreeMap<String, Vec<f32>>;

/// Applies to *layers*: matrix products and convolutions with constant weights. The `ref` target
/// always runs the original.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Quantization {
    pub layers: Option<EightBit>,
    /// Keep the weights of matrix products in 4 bits. [`Self::layers`] then takes the other layers.
    pub int4_weights: bool,
    /// From [`crate::exec::calibrate`]. A layer without a range measures its input in each run.
    pub ranges: Arc<Ranges>,
}

impl Quantization {
    pub fn is_off(&self) -> bool {
        self.layers.is_none() && !self.int4_weights
    }
}

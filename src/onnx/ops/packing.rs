//! Codes packed into words, and weights stored so.

use super::activation::plus;
use super::quantize::{Quantization, per_element};
use super::{Item, Lowering::One, Node, Table};
use crate::error::require;
use crate::ir::{Builder, Dim, Op, ReduceKind::Sum, Value};
use crate::tensor::Scalar;
use crate::{DType, Error, Result, Tensor};

pub const OPERATORS: Table = &[
    ("Pack", One(pack)),
    ("Unpack", One(unpack)),
    ("com.microsoft.GatherBlockQuantized", One(gather_block_quantized)),
    ("com.microsoft.MatMulBnb4", One(matmul_bnb4)),
    ("com.microsoft.MatMulNBits", One(matmul_n_bits)),
];

/// The last axis with each byte spread into its codes of `width` bits.
fn codes_of_bytes(b: &Builder, x: Value, width: usize) -> Result<Value> {
    require!(
        matches!(width, 2 | 4 | 8) && b.rank(x) > 0,
        "cannot unpack codes of {width} bits from {}",
        b.ty(x)
    );
    b.merge(b.fields(x, width, 8 / width), b.rank(x) - 1..b.rank(x) + 1)
}

/// Digits in base `radix`, of which `group` at a time make a number of `width` bits.
struct Radix {
    radix: i64,
    group: usize,
    width: usize,
}

impl Radix {
    fn new(radix: usize, group: usize) -> Result<Self> {
        let limit = (radix as i64).checked_pow(group as u32).filter(|_| radix > 1);
        let limit = limit.ok_or_else(|| {
            Error::invalid_model(format!("cannot pack {group} digits of radix {radix}"))
        })?;
        Ok(Self { radix: radix as i64, group, width: (limit - 1).ilog2() as usize + 1 })
    }

    fn of(node: &Node) -> Result<Self> {
        match node.attribute("bits") {
            Some(_) => Self::new(1 << node.count("bits", None)?.min(9), 1),
            None => Self::new(node.count("radix", None)?, node.count("group_size", None)?),
        }
    }

    fn powers(&self, b: &Builder) -> Result<Value> {
        b.literal(Tensor::from_fn(&[self.group], |digit| self.radix.pow(digit as u32))?)
    }

    /// Joins the digits along the last axis into numbers. The last number may lack some.
    fn join(&self, b: &Builder, digits: Value) -> Result<Value> {
        let last = b.rank(digits) - 1;
        let length = b.length(digits, last)?;
        let count = length.ceil_div(self.group);
        let padded = b.pad_axis(digits, last, 0, &count * self.group - length);
        let grouped = b.regroup(padded, last..last + 1, &[count, self.group.into()]);
        b.squeeze(b.reduce(Sum, b.mul(grouped, self.powers(b)), &[last + 1]), &[last + 1])
    }
}

/// The last axis as a stream of bits, `width` from each element.
fn bits_of(b: &Builder, x: Value, width: usize) -> Result<Value> {
    b.merge(b.fields(x, 1, width), b.rank(x) - 1..b.rank(x) + 1)
}

fn pack(b: &Builder, node: &Node) -> Result<Value> {
    let (x, radix, word) =
        (node.input(0)?, Radix::of(node)?, node.dtype("output_type", DType::U8)?);
    let (axis, last) = (node.axis(-1, x)?, b.rank(x) - 1);
    let numbers = radix.join(b, b.cast(b.move_axis(x, axis, last), DType::I64)?)?;
    let words = Radix::new(2, 8 * word.size())?.join(b, bits_of(b, numbers, radix.width)?);
    b.move_axis(b.cast(words, word), last, axis)
}

fn unpack(b: &Builder, node: &Node) -> Result<Value> {
    let (x, radix, count) = (node.input(0)?, Radix::of(node)?, node.scope.size(node.input(1)?)?);
    let (axis, last) = (node.axis(-1, x)?, b.rank(x) - 1);
    let bits = bits_of(b, b.cast(b.move_axis(x, axis, last), DType::I64)?, 8 * b.dtype(x).size());
    let bits = b.narrow(bits, last, 0, count.ceil_div(radix.group) * radix.width)?;
    let numbers = Radix::new(2, radix.width)?.join(b, bits);
    let digits = b.rem(b.div(b.unsqueeze(numbers, last + 1), radix.powers(b)), radix.radix);
    b.move_axis(
        b.cast(b.narrow(b.merge(digits, last..last + 2), last, 0, count), DType::U8),
        last,
        axis,
    )
}

fn matmul_n_bits(b: &Builder, node: &Node) -> Result<Value> {
    let [x, packed, scales] = node.first()?;
    let (k, n) = (node.count("K", None)?, node.count("N", None)?);
    let (bits, block) = (node.count("bits", Some(4))?, node.count("block_size", None)?);
    if node.flag("weight_prepacked") {
        return Err(Error::unsupported(
            "weights that are prepacked for one device are not supported",
        ));
    }
    let rows = |x| b.split_axis(b.flatten(x), 0, n);
    let is_coded = |zero: Value| b.dtype(zero) == DType::U8;
    if bits == 4
        && k.is_multiple_of(block)
        && block.is_multiple_of(2)
        && node.optional(4).is_none()
        && node.optional(3).is_none_or(is_coded)
    {
        let (blocks, mut shape) = (k / block, b.shape(x));
        shape.pop();
        let mut inputs = vec![
            b.conform(x, &[shape, vec![k.into()]].concat())?,
            b.reshape(packed, &[n, blocks, block / 2].map(Dim::from))?,
            b.cast(b.reshape(scales, &[n, blocks].map(Dim::from)), b.dtype(x))?,
        ];
        if let Some(zeros) = node.optional(3) {
            inputs.push(b.narrow(codes_of_bytes(b, rows(zeros)?, bits), 1, 0, blocks)?);
        }
        return plus(b, b.instruction(Op::PackedDot, &inputs), node.optional(5));
    }
    let codes = b.narrow(codes_of_bytes(b, rows(packed)?, bits), 1, 0, k)?;
    let zero = match node.optional(3) {
        Some(zero) if b.dtype(zero).is_float() => rows(zero)?,
        Some(zero) => codes_of_bytes(b, rows(zero)?, bits)?,
        None => b.scalar(Scalar::new(1i32 << (bits - 1)))?,
    };
    let blocks = Quantization { scale: b.widen(rows(scales))?, zero: Some(zero) };
    let elements = blocks.arranged(b, &|parameter| match node.optional(4) {
        Some(groups) => b.gather(parameter, 1, &[b.narrow(groups, 0, 0, k)?]),
        None => per_element(b, parameter, 1, block, codes),
    })?;
    let weights = b.cast(elements.dequantize(b, &codes.into()), b.dtype(x));
    plus(b, b.matmul(x, b.transpose(weights)), node.optional(5))
}

fn gather_block_quantized(b: &Builder, node: &Node) -> Result<Value> {
    let [data, indices, scales] = node.first()?;
    let axis = |name, default| crate::onnx::node::axis(node.int(name, default), b.rank(data));
    let (blocked, block, bits) = (
        axis("quantize_axis", 1)?,
        node.count("block_size", Some(128))?,
        node.count("bits", Some(4))?,
    );
    let (codes, zero) = match node.element_type(0)?.narrow() {
        Some(_) => (data, node.optional(3)),
        None => {
            let codes = codes_of_bytes(b, data, bits)?;
            let middle = || b.scalar(Scalar::new(1i32 << (bits - 1)));
            (
                codes,
                Some(node.optional(3).map_or_else(middle, |zero| codes_of_bytes(b, zero, bits))?),
            )
        }
    };
    // Only the rows that are read are dequantised.
    let picked = |x: Value| b.gather(x, axis("gather_axis", 0)?, &[indices]);
    let blocks = Quantization { scale: b.widen(scales)?, zero };
    let elements = blocks
        .arranged(b, &|parameter| picked(per_element(b, parameter, blocked, block, codes)?))?;
    b.cast(elements.dequantize(b, &Item::from(picked(codes)?)), b.dtype(scales))
}

/// The values of bitsandbytes' two 4-bit formats: FP4, then NormalFloat.
#[rustfmt::skip]
const BNB4_VALUES: [[f32; 16]; 2] = [
    [0.0, 0.005_208_333_5, 2.0 / 3.0, 1.0, 1.0 / 3.0, 0.5, 1.0 / 6.0, 0.25,
     -0.0, -0.005_208_333_5, -2.0 / 3.0, -1.0, -1.0 / 3.0, -0.5, -1.0 / 6.0, -0.25],
    [-1.0, -0.696_192_8, -0.525_073_05, -0.394_917_5, -0.284_441_38, -0.184_773_43, -0.091_050_036, 0.0,
     0.079_580_3, 0.160_930_2, 0.246_112_3, 0.337_915_24, 0.440_709_83, 0.562_617, 0.722_956_84, 1.0],
];

fn matmul_bnb4(b: &Builder, node: &Node) -> Result<Value> {
    let [x, packed, scales] = node.first()?;
    let shape = [Dim::from(node.count("N", None)?), node.count("K", None)?.into()];
    let table = BNB4_VALUES.get(node.int("quant_type", 0) as usize);
    let table = table.ok_or_else(|| Error::invalid_model("`quant_type` must be 0 or 1"))?;
    let codes = b.flatten(b.reverse(b.fields(b.flatten(packed), 4, 2), 1));
    let codes = b.cast(b.narrow(codes, 0, 0, Dim::product(&shape)), DType::I32)?;
    let values =
        b.cast(b.gather(b.literal(Tensor::from_slice(&[16], table)?), 0, &[codes]), b.dtype(x));
    let scales = per_element(b, scales, 0, node.count("block_size", None)?, codes);
    let weights = b.reshape(b.mul(values, scales), &shape);
    b.matmul(x, if node.int("transB", 1) != 0 { b.transpose(weights) } else { weights })
}

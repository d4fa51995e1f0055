//! The element-wise operations that no chain does: vector loops for the common types, the reference for the rest.

use half::slice::HalfFloatSliceExt;

use super::{BLOCK, Size, View};
use crate::DType;
use crate::ir::ScalarOp;
use crate::target::cpu::simd::{Isa, dispatch, math};
use crate::target::reference;
use crate::tensor::{Scalar, bf16, f16};

/// The operands and the result of one operation. All cover `size`, in whole blocks.
pub struct Call<'a> {
    pub inputs: [&'a View; 3],
    pub out: &'a View,
    pub size: Size,
}

type Kernel = unsafe fn(Isa, &Call);

/// An operation on elements as they lie in memory: a 16-bit float here is two bytes.
pub struct Map {
    pub op: ScalarOp,
    /// The type of the last operand.
    pub dtype: DType,
    kernel: Option<Kernel>,
}

impl Map {
    pub fn new(op: ScalarOp, dtype: DType) -> Self {
        let kernel = match (op, dtype) {
            (ScalarOp::Select, _) => Some(select_kernel(dtype.size())),
            (ScalarOp::Cast(to), _) => cast_kernel(dtype, to),
            (_, DType::F32) => f32_kernel(op),
            (_, DType::F64) => f64_kernel(op),
            (_, DType::I32) => i32_kernel(op),
            (_, DType::I64) => i64_kernel(op),
            (_, DType::U32) => u32_kernel(op),
            (_, DType::U8) => u8_kernel(op),
            (_, DType::Bool) => bool_kernel(op),
            _ => None,
        };
        Self { op, dtype, kernel }
    }

    /// # Safety
    /// The views hold elements of the operation's types, and are as [`Call`] says.
    #[inline]
    pub unsafe fn apply(&self, isa: Isa, call: &Call) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.kernel {
                Some(kernel) => kernel(isa, call),
                None => through_reference(self.op, self.dtype, call),
            }
        }
    }
}

unsafe fn through_reference(op: ScalarOp, dtype: DType, call: &Call) {
    let Call { inputs, out, size } = call;
    for row in 0..size.rows {
        let mut result = None;
        for lane in 0..size.lanes {
            // SAFETY: the views cover the tile, and hold these types.
            unsafe {
                let operands = [0, 1].map(|at| {
                    let element = inputs[at.min(op.arity() - 1)].element(row, lane, dtype.size());
                    Scalar::from_bytes(dtype, std::slice::from_raw_parts(element, dtype.size()))
                });
                let repeated = result.filter(|_| out.block == 0);
                let value =
                    repeated.unwrap_or_else(|| reference::apply(op, &operands[..op.arity()]));
                let bytes = result.insert(value).bytes();
                let to = out.at::<u8>(row, 0).add(lane * bytes.len());
                to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            }
        }
    }
}

/// Calls `each` with the addresses of every block: the operands', then the result's.
#[inline(always)]
fn for_each_block(call: &Call, each: impl Fn([*const u8; 3], *mut u8)) {
    let Call { inputs: [&a, &b, &c], out: &out, size } = *call;
    for row in 0..size.rows {
        for block in 0..size.lanes.div_ceil(BLOCK) {
            each([a.at(row, block), b.at(row, block), c.at(row, block)], out.at(row, block));
        }
    }
}

/// A kernel from a formula on whole blocks, as arrays.
macro_rules! on_blocks {
    (|$($operand:ident: $element:ty),+| $formula:expr) => {
        |isa, call| dispatch!(isa, _simd => for_each_block(call, #[inline(always)] |[$($operand,)+ ..], out| {
            // SAFETY: a `Call` covers whole blocks.
            $(let $operand = unsafe { $operand.cast::<[$element; BLOCK]>().read_unaligned() };)+
            let result = $formula;
            // SAFETY: as above.
            unsafe { std::ptr::write_unaligned(out.cast(), result) };
        }))
    };
}

/// A kernel from a formula on elements, which the compiler vectorises where it can.
macro_rules! on_lanes {
    (|$($operand:ident: $element:ty),+| $formula:expr) => {
        on_blocks!(|$($operand: $element),+| {
            let mut results = [Default::default(); BLOCK];
            for lane in 0..BLOCK {
                $(let $operand = $operand[lane];)+
                results[lane] = $formula;
            }
            results
        })
    };
}

fn by_library(call: &Call, function: fn(f32) -> f32) {
    // SAFETY: a `Call` covers whole blocks.
    for_each_block(call, |[x, ..], out| unsafe {
        out.cast::<[f32; BLOCK]>()
            .write_unaligned(x.cast::<[f32; BLOCK]>().read_unaligned().map(function));
    });
}

fn f32_kernel(op: ScalarOp) -> Option<Kernel> {
    use ScalarOp::*;
    let kernel: Kernel = match op {
        Equal => on_lanes!(|a: f32, b: f32| u8::from(a == b)),
        Less => on_lanes!(|a: f32, b: f32| u8::from(a < b)),
        LessEqual => on_lanes!(|a: f32, b: f32| u8::from(a <= b)),
        Sin => on_blocks!(|x: f32| math::sine(x, 0.0)),
        Cos => on_blocks!(|x: f32| math::sine(x, 0.5)),
        Tan => |_, call| by_library(call, f32::tan),
        Asin => |_, call| by_library(call, f32::asin),
        Acos => |_, call| by_library(call, f32::acos),
        Sinh => |_, call| by_library(call, f32::sinh),
        Cosh => |_, call| by_library(call, f32::cosh),
        Asinh => |_, call| by_library(call, libm::asinhf),
        // For some negative numbers libm misses the domain error.
        Acosh => |_, call| by_library(call, |x| if x < 1.0 { f32::NAN } else { libm::acoshf(x) }),
        Atanh => |_, call| by_library(call, libm::atanhf),
        Rem => on_lanes!(|a: f32, b: f32| a % b),
        Pow => on_lanes!(|a: f32, b: f32| a.powf(b)),
        _ => return None,
    };
    Some(kernel)
}

fn f64_kernel(op: ScalarOp) -> Option<Kernel> {
    let kernel: Kernel = match op {
        ScalarOp::Add => on_lanes!(|a: f64, b: f64| a + b),
        ScalarOp::Sub => on_lanes!(|a: f64, b: f64| a - b),
        ScalarOp::Mul => on_lanes!(|a: f64, b: f64| a * b),
        ScalarOp::Div => on_lanes!(|a: f64, b: f64| a / b),
        _ => return None,
    };
    Some(kernel)
}

macro_rules! integer_kernels {
    ($($name:ident $int:ty),*) => {$(
        fn $name(op: ScalarOp) -> Option<Kernel> {
            use ScalarOp::*;
            let kernel: Kernel = match op {
                Add => on_lanes!(|a: $int, b: $int| a.wrapping_add(b)),
                Sub => on_lanes!(|a: $int, b: $int| a.wrapping_sub(b)),
                Mul => on_lanes!(|a: $int, b: $int| a.wrapping_mul(b)),
                Div => on_lanes!(|a: $int, b: $int| if b == 0 { 0 } else { a.wrapping_div(b) }),
                Rem => on_lanes!(|a: $int, b: $int| a.checked_rem(b).unwrap_or(0)),
                Neg => on_lanes!(|x: $int| x.wrapping_neg()),
                Abs => on_lanes!(|x: $int| x.abs_diff(0)),
                And => on_lanes!(|a: $int, b: $int| a & b),
                Or => on_lanes!(|a: $int, b: $int| a | b),
                Xor => on_lanes!(|a: $int, b: $int| a ^ b),
                ShiftLeft => on_lanes!(|a: $int, b: $int| a.unbounded_shl((b as u64).min(64) as u32)),
                ShiftRight => on_lanes!(|a: $int, b: $int| a.unbounded_shr((b as u64).min(64) as u32)),
                Min => on_lanes!(|a: $int, b: $int| a.min(b)),
                Max => on_lanes!(|a: $int, b: $int| a.max(b)),
                Equal => on_lanes!(|a: $int, b: $int| u8::from(a == b)),
                Less => on_lanes!(|a: $int, b: $int| u8::from(a < b)),
                LessEqual => on_lanes!(|a: $int, b: $int| u8::from(a <= b)),
                _ => return None,
            };
            Some(kernel)
        }
    )*};
}
integer_kernels!(i32_kernel i32, i64_kernel i64, u32_kernel u32, u8_kernel u8);

fn bool_kernel(op: ScalarOp) -> Option<Kernel> {
    let kernel: Kernel = match op {
        ScalarOp::Not => on_lanes!(|x: u8| u8::from(x == 0)),
        ScalarOp::And => on_lanes!(|a: u8, b: u8| u8::from((a != 0) & (b != 0))),
        ScalarOp::Or => on_lanes!(|a: u8, b: u8| u8::from(a | b != 0)),
        _ => return None,
    };
    Some(kernel)
}

fn select_kernel(bytes: usize) -> Kernel {
    match bytes {
        1 => on_lanes!(|condition: u8, a: u8, b: u8| if condition != 0 { a } else { b }),
        2 => on_lanes!(|condition: u8, a: u16, b: u16| if condition != 0 { a } else { b }),
        4 => on_lanes!(|condition: u8, a: u32, b: u32| if condition != 0 { a } else { b }),
        _ => on_lanes!(|condition: u8, a: u64, b: u64| if condition != 0 { a } else { b }),
    }
}

fn cast_kernel(from: DType, to: DType) -> Option<Kernel> {
    use DType::*;
    let kernel: Kernel = match (from, to) {
        (F16, F32) => on_blocks!(|x: f16| {
            let mut wide = [0.0; BLOCK];
            x.convert_to_f32_slice(&mut wide);
            wide
        }),
        (F32, F16) => on_blocks!(|x: f32| {
            let mut narrow = [f16::ZERO; BLOCK];
            narrow.convert_from_f32_slice(&x);
            narrow
        }),
        (BF16, F32) => on_lanes!(|x: u16| u32::from(x) << 16),
        (F32, BF16) => on_lanes!(|x: f32| bf16::from_f32(x)),
        (F32, F64) => on_lanes!(|x: f32| f64::from(x)),
        (F32, I64) => on_lanes!(|x: f32| x as i64),
        (F32, Bool) => on_lanes!(|x: f32| u8::from(x != 0.0)),
        (F64, F32) => on_lanes!(|x: f64| x as f32),
        (I64, F32) => on_lanes!(|x: i64| x as f32),
        (I64, I32 | U32) => on_lanes!(|x: i64| x as i32),
        (I64, Bool) => on_lanes!(|x: i64| u8::from(x != 0)),
        (U32, F32) => on_lanes!(|x: u32| x as f32),
        (I32, I64) => on_lanes!(|x: i32| i64::from(x)),
        (I32, Bool) => on_lanes!(|x: i32| u8::from(x != 0)),
        (I8, F32) => on_lanes!(|x: i8| f32::from(x)),
        (I8, I32) => on_lanes!(|x: i8| i32::from(x)),
        (U8, F32) => on_lanes!(|x: u8| f32::from(x)),
        (U8, I32) => on_lanes!(|x: u8| i32::from(x)),
        (Bool, F32) => on_lanes!(|x: u8| f32::from(u8::from(x != 0))),
        (Bool, I32) => on_lanes!(|x: u8| i32::from(x != 0)),
        (Bool, I64) => on_lanes!(|x: u8| i64::from(x != 0)),
        _ => return None,
    };
    Some(kernel)
}

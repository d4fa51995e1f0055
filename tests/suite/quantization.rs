//! Quantised models: their GPU kernels on emulated cards, the command line, and MiniLM's loss.

use hipwright::DType::{self, BF16, F8, F16, F32, U8};
use hipwright::check::Sample;
use hipwright::ir::ScalarOp;
use hipwright::target::CompileOptions;
use hipwright::{Result, Tensor};

use crate::emulator::on_each;

fn check_solutions(sample: Result<Sample>, is_wanted: impl Fn(&str) -> bool) -> usize {
    let (sample, options) = (sample.unwrap(), CompileOptions::default());
    let solutions = sample.solutions(&options).unwrap().into_iter().filter(|it| is_wanted(it));
    let check = |solution: &String| {
        let outcome = sample.check(&options, solution);
        outcome.unwrap_or_else(|why| panic!("{}, {solution}: {why}", sample.name));
    };
    solutions.inspect(check).count()
}

#[test]
fn packed_weights_multiply_in_each_tile_and_unpacked() {
    on_each(&["gfx942", "sm_90a"], || {
        let packed = |dtype: DType, rows, block, has_zeros| {
            Sample::new("packed dot", dtype, |s| s.packed_dot([rows, 2176, 13], block, has_zeros))
        };
        let is_wanted = |name: &str| name.ends_with("64 threads") || name == "unpacked";
        assert_eq!(check_solutions(packed(F16, 11, 32, false), is_wanted), 7);
        for (dtype, rows) in [(F32, 1), (BF16, 3)] {
            let is_wanted = |name: &str| ["packed 1x4, 32 threads", "unpacked"].contains(&name);
            assert_eq!(check_solutions(packed(dtype, rows, 128, true), is_wanted), 2);
        }
    });
}

#[test]
fn every_half_converts_to_fp8_as_on_the_host() {
    on_each(&["gfx1201", "sm_90a"], || {
        let conversions = Sample::new("conversion", F32, |s| {
            let halves = Tensor::from_fn(&[1 << 16], |bits| bits as u16)?;
            let halves = s.given(halves.reinterpret(F16, &[1 << 16])?)?;
            let b = &s.b;
            let [codes, numbers] = [b.cast(halves, F8)?, b.cast(b.cast(halves, F8), F32)?];
            let codes = b.pointwise(ScalarOp::Bitcast(U8), vec![codes.into()]);
            let steps = b.cast(b.mul(numbers, 512), DType::I32);
            b.stack(&[b.cast(codes, DType::I32)?, steps?], 0)
        });
        assert!(check_solutions(conversions, |name| name.contains("256")) > 0);
    });
}

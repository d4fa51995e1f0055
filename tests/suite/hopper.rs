//! The `wgmma` contraction against the reference, on an emulated Hopper and on a real one if present.

use hipwright::DType::{self, BF16, F16, F32, F64, I8};
use hipwright::ir::{Dim, Op, Value};

use crate::gpu_case::{BOTH, Case, NVIDIA, everywhere, layer_norm, sliding};

fn linear(c: &Case, x: Value, [depth, width]: [usize; 2]) -> hipwright::Result<Value> {
    let dtype = c.b.dtype(x);
    c.b.add(c.b.matmul(x, c.weight(dtype, &[depth, width])), c.weight(dtype, &[width]))
}

#[test]
fn every_schedule_on_a_ragged_product_with_a_residual() {
    everywhere(NVIDIA, || {
        let c = Case { lengths: &[0, 3, 700], expected: Some(700), ..Case::new() };
        let rows = |width: usize| c.input(F16, [Dim::symbol("n"), width.into()]);
        let y = c.b.max(c.b.add(linear(&c, rows(200), [200, 328]), rows(328)), 0.0);
        let kinds = ["wgmma 256x", "64x96", "compact", "alternating paired down", "paired across"];
        Case { roundings: 16.0, ..c }.check(&kinds, vec![y]);
    });
}

/// Only a product of fixed size may have one, since its weights are packed for that tile alone.
#[test]
fn a_tile_whose_width_is_no_multiple_of_32() {
    everywhere(NVIDIA, || {
        let c = Case::new();
        let y = linear(&c, c.input(F16, [70, 200]), [200, 328]);
        Case { roundings: 16.0, ..c }.check(&["64x48"], vec![y]);
    });
}

#[test]
fn depth_is_split_over_a_cluster() {
    everywhere(NVIDIA, || {
        for dtype in [BF16, F32] {
            let c = Case::new();
            let y = c.b.matmul(c.input(dtype, [50, 456]), c.weight(dtype, &[456, 56]));
            c.check(&["split 2", "split 3"], vec![y]);
        }
    });
}

#[test]
fn operands_of_any_layout_and_unaligned_results() {
    everywhere(NVIDIA, || {
        let c = Case::new();
        let transposed = |shape: [usize; 3]| c.b.transpose(c.input(F16, shape));
        let outputs = vec![
            c.b.matmul(c.input(F16, [2, 70, 72]), transposed([2, 40, 72])),
            c.b.matmul(transposed([2, 37, 70]), c.input(F16, [2, 37, 22])),
            c.b.matmul(c.input(F16, [70, 64]), c.weight(F16, &[64, 131])),
        ];
        c.check(&["wgmma 64x64"], outputs);
    });
}

#[test]
fn operands_with_contiguous_lines_need_no_packing() {
    everywhere(NVIDIA, || {
        let c = Case { steps: Some(&["gemm"; 2]), ..Case::new() };
        let y = c.b.matmul(c.input(F16, [3, 260, 88]), c.input(F16, [3, 88, 200]));
        let z = c.b.matmul(c.b.transpose(c.input(F16, [3, 88, 264])), c.input(F16, [3, 88, 200]));
        c.check(&["128x128 paired down", "x192", "256x64 paired across"], vec![y, z]);
    });
}

#[test]
fn f32_is_split_in_the_kernel_however_it_lies() {
    everywhere(NVIDIA, || {
        let c = Case::new();
        let sevenths = |shape: [usize; 2]| c.b.div(c.input(F32, shape), 7.0);
        let outputs = vec![
            c.b.matmul(sevenths([260, 200]), c.b.transpose(sevenths([328, 200]))),
            c.b.matmul(sevenths([260, 200]), sevenths([200, 328])),
        ];
        Case { roundings: 16.0, ..c }
            .check(&["64x32 splitting", "128x96 paired down splitting"], outputs);

        let c = Case { lengths: &[3, 70], ..Case::new() };
        let y = linear(&c, c.input(F32, [Dim::symbol("n"), 776.into()]), [776, 344]);
        c.check(&["splitting", "128x128"], vec![y]);
    });
}

#[test]
fn large_f32_filters_are_split_in_each_run() {
    everywhere(NVIDIA, || {
        let c = Case { roundings: 256.0, ..Case::new() };
        let inputs = [c.image(F32, [1, 1024, 3, 3]), c.weight(F32, &[704, 1024, 3, 3])];
        let y = c.b.instruction(Op::Convolution { sliding: sliding(1, 1, 1), groups: 1 }, &inputs);
        c.check(&["splitting"], vec![y]);
    });
}

#[test]
fn many_rows_read_the_weights_that_few_stream() {
    everywhere(NVIDIA, || {
        for [depth, width] in [[1416, 190], [520, 1000]] {
            let c = Case { lengths: &[1, 30, 150], expected: None, roundings: 32.0, ..Case::new() };
            let y = linear(&c, c.input(F16, [Dim::symbol("n"), depth.into()]), [depth, width]);
            c.check(&["", "64x96"], vec![y]);
        }
    });
}

#[test]
fn convolutions_are_gathered() {
    let convolve = |c: &Case, dtype: DType, channels: usize, sliding, groups: usize| {
        let inputs = [
            c.image(dtype, [2, channels, 19, 14]),
            c.weight(dtype, &[48, channels / groups, 3, 3]),
        ];
        c.b.instruction(Op::Convolution { sliding, groups }, &inputs)
    };
    everywhere(NVIDIA, || {
        for dtype in [F16, F32] {
            let c = Case::new();
            let outputs = vec![
                convolve(&c, dtype, 3, sliding(2, 1, 1), 1),
                convolve(&c, dtype, 48, sliding(1, 2, 2), 2),
            ];
            c.check(&["wgmma 128x"], outputs);
        }
    });
}

#[test]
fn both_splits_of_f32_keep_its_infinities() {
    everywhere(NVIDIA, || {
        for depth in [64, 768] {
            let c = Case { specials_every: Some(depth * 5), ..Case::new() };
            let b = &c.b;
            // Each row keeps one of the special values, or NaN would hide the rest.
            let sparse = |rows: usize| {
                let x = c.input(F32, [rows, depth]);
                let [row, place] = [0, 1].map(|axis| b.iota(&b.shape(x), axis).unwrap());
                let is_kept = b.or(b.equal(place, b.div(row, 5_i64)), b.less(b.abs(x), 2.0));
                b.select(is_kept, x, 0.5)
            };
            let y = b.matmul(sparse(40), b.transpose(sparse(80))).unwrap();
            let outputs =
                vec![b.is_nan(y), b.equal(y, f64::INFINITY), b.equal(y, f64::NEG_INFINITY)];
            c.check(&["wgmma 64x32"], outputs);
        }
    });
}

#[test]
fn a_short_f32_sum_is_as_accurate_as_in_f32_at_any_scale() {
    everywhere(NVIDIA, || {
        // Dividing by seven fills every bit of the significand.
        let c = Case { roundings: 0.005, ..Case::new() };
        let b = &c.b;
        let (x, weights) = (c.input(F32, [64, 8]), b.div(c.weight(F32, &[8, 32]), 7.0).unwrap());
        let error = |scale: f64| {
            let x = b.div(b.mul(x, scale), 7.0)?;
            let exact = b.matmul(b.cast(x, F64), b.cast(weights, F64));
            let difference = b.div(b.sub(b.cast(b.matmul(x, weights), F64), exact), scale)?;
            b.cast(b.sqrt(b.mean(b.mul(difference, difference), &[0, 1])), F32)
        };
        let outputs = [0, 100, -80].map(|power| error(2_f64.powi(power))).into();
        c.check(&["wgmma"], outputs);
    });
}

#[test]
fn a_norm_between_products_has_no_kernel() {
    everywhere(NVIDIA, || {
        let c =
            Case { lengths: &[70, 131], roundings: 32.0, steps: Some(&["gemm"; 3]), ..Case::new() };
        let x =
            c.b.add(
                c.b.matmul(c.input(F16, [Dim::symbol("n"), 64.into()]), c.weight(F16, &[64, 96])),
                8.0,
            )
            .unwrap();
        let y = layer_norm(&c.b, x, &[1]).unwrap();
        let hidden = c.b.div(linear(&c, y, [96, 160]), 16.0).unwrap();
        let z = c.b.add(linear(&c, hidden, [160, 96]), y).unwrap();
        c.check(&["wgmma 64x", "wgmma 128x", "split"], vec![Ok(z)]);
    });
}

/// Blocks then load an epilogue's inputs among the products, and the next tile's moments within it.
#[test]
fn a_norm_between_products_of_many_long_tiles() {
    everywhere(NVIDIA, || {
        let c = Case { roundings: 32.0, steps: Some(&["gemm"; 3]), ..Case::new() };
        let x = c.b.matmul(c.input(F16, [620, 16]), c.weight(F16, &[16, 512])).unwrap();
        let y = layer_norm(&c.b, x, &[1]).unwrap();
        let hidden = c.b.div(linear(&c, y, [512, 512]), 32.0).unwrap();
        let z = c.b.add(c.b.div(linear(&c, hidden, [512, 512]), 32.0), y).unwrap();
        c.check(&["192x128 paired across", "128x96 alternating"], vec![Ok(z)]);
    });
}

#[test]
fn a_long_sum_with_few_results_is_cut_into_slices() {
    everywhere(BOTH, || {
        let c = Case { roundings: 64.0, ..Case::new() };
        let y = c.b.add(linear(&c, c.input(F16, [5, 4096]), [4096, 24]), c.input(F16, [5, 24]));
        let inputs = [c.image(F16, [1, 272, 4, 5]), c.weight(F16, &[8, 272, 4, 4])];
        let z = c.b.instruction(Op::Convolution { sliding: sliding(1, 1, 1), groups: 1 }, &inputs);
        c.check(&["deep"], vec![y, z]);
    });
}

#[test]
fn bytes_are_multiplied_exactly() {
    everywhere(NVIDIA, || {
        let c = Case::new();
        let dot = |left, right| c.b.instruction(Op::Dot, &[left, right]);
        let inputs = [c.image(I8, [2, 32, 9, 7]), c.weight(I8, &[40, 32, 3, 3])];
        let outputs = vec![
            dot(c.input(I8, [300, 400]), c.weight(I8, &[400, 200])),
            dot(c.input(I8, [70, 37]), c.input(I8, [37, 131])),
            c.b.instruction(Op::Convolution { sliding: sliding(1, 1, 1), groups: 1 }, &inputs),
        ];
        c.check(&["wgmma 128x", "split 2"], outputs);
    });
}

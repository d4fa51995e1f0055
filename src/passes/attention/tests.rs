use crate::passes::testing::*;

type Stage<'a> = &'a dyn Fn(&Graph, Value) -> Result<Value>;

/// The operations left of attention over two heads, with `scores` before the softmax and `weights`
/// after it.
fn attention(dtype: DType, scores: Stage, weights: Stage) -> String {
    optimized(|g| {
        let [q, k, v] = [5, 2, 2].map(|rows| g.input(dtype, &[3, 2, rows, 4]));
        let logits = scores(g, g.matmul(q, g.transpose(k))?)?;
        g.matmul(weights(g, g.softmax(logits, &[g.rank(logits) - 1])?), v)
    })
}

fn is_fused(ops: &str) -> bool {
    ops.contains("attention") && !ops.contains("dot")
}

fn same(_: &Graph, x: Value) -> Result<Value> {
    Ok(x)
}

fn nan_guard(g: &Graph, x: Value) -> Result<Value> {
    g.select(g.is_nan(x), 0.0, x)
}

/// With two keys, some rows are masked whole.
fn mask(g: &Graph) -> Result<Value> {
    g.input(DType::Bool, &[3, 1, 5, 2])
}

#[test]
fn scales_on_the_operands_vanish() {
    let ops = optimized(|g| {
        let split = |x| g.permute(g.reshape(x, &shape([3, 5, 2, 4])), &[0, 2, 1, 3]);
        let [q, k, v] = [0; 3].map(|_| g.input(F16, &[3, 5, 8]));
        let keys =
            g.reshape(g.transpose(g.reshape(split(k), &shape([6, 5, 4]))), &shape([3, 2, 4, 5]));
        let scores = g.matmul(split(g.mul(q, 0.7)), g.mul(keys, 0.7));
        g.matmul(nan_guard(g, g.softmax(scores, &[3])?), split(v))
    });
    let mut ops: Vec<_> = ops.split(' ').collect();
    ops.sort_unstable();
    assert_eq!(ops, [&["attention"][..], &["reshape"; 3], &["transpose"; 3]].concat());
}

#[test]
fn biases_and_masks_are_recognized() {
    for dtype in [F32, F16] {
        let bias = |g: &Graph| g.input(dtype, &[3, 1, 1, 2]);
        let forms: [Stage; 6] = [
            &same,
            &|g, s| g.add(bias(g), g.div(s, 2.0)),
            &|g, s| g.mul(g.sub(g.add(s, bias(g)), g.weights(dtype, &[2, 5, 2])), 0.5),
            &|g, s| g.select(mask(g), s, -1e4),
            &|g, s| g.select(mask(g), if dtype == F16 { -65504.0 } else { f32::MIN.into() }, s),
            &|g, s| g.select(mask(g), g.add(s, bias(g)), f64::NEG_INFINITY),
        ];
        for form in forms {
            for guard in [&same as Stage, &nan_guard] {
                let ops = attention(dtype, form, guard);
                assert!(is_fused(&ops), "{ops}");
            }
        }
    }
}

#[test]
fn a_causal_mask_and_a_padding_mask_combine_in_half_precision() {
    let masked = |g: &Graph, s| {
        let at = |axis| g.iota(&shape([5, 2]), axis);
        let causal = g.select(g.less_equal(at(1), at(0)), s, -65504.0);
        g.add(causal, g.input(F16, &[3, 1, 1, 2]))
    };
    let ops = attention(F16, &masked, &same);
    assert!(is_fused(&ops) && !ops.contains("select"), "{ops}");
}

#[test]
fn casts_and_reshapes_around_the_softmax_are_looked_through() {
    let widened = |g: &Graph, s| g.add(g.cast(s, F32), g.cast(g.input(F16, &[2]), F32));
    assert!(is_fused(&attention(F16, &widened, &|g, p| g.cast(p, F16))));
    let windows =
        |g: &Graph, s| g.add(g.reshape(s, &shape([3, 1, 2, 5, 2])), g.weights(F32, &[2, 5, 2]));
    assert!(is_fused(&attention(F32, &windows, &|g, p| g.reshape(p, &shape([3, 2, 5, 2])))));
}

#[test]
fn near_misses_stay() {
    let narrow: Stage = &|g, p| g.cast(p, F16);
    let misses: [(_, Stage, Stage); 9] = [
        (F32, &|g, s| g.tanh(s), &same),
        (F32, &|g, s| g.mul(s, -1.0), &same),
        (F32, &|g, s| g.select(mask(g), s, -3.0), &same),
        (F32, &|g, s| g.add(g.select(mask(g), s, -1e4), g.input(F32, &[2])), &same),
        (F32, &|g, s| g.add(s, g.neg(s)), &same),
        (F32, &same, &|g, p| g.select(g.is_nan(p), 1.0, p)),
        (F32, &|g, s| g.cast(g.cast(s, DType::BF16), F32), &same),
        (F16, &|g, s| g.add(g.cast(s, F32), g.input(F32, &[2])), narrow),
        (F16, &|g, s| g.mul(g.add(s, g.input(F16, &[2])), 2.0), &same),
    ];
    for (position, (dtype, scores, weights)) in misses.into_iter().enumerate() {
        assert!(!attention(dtype, scores, weights).contains("attention"), "{position}");
    }
    for (axis, width) in [(0, 4), (1, 9)] {
        let ops = optimized(|g| {
            let x = g.input(F32, &[4, width])?;
            g.matmul(g.softmax(g.matmul(x, g.transpose(x)), &[axis]), x)
        });
        assert!(!ops.contains("attention"), "{ops}");
    }
}

#[test]
fn attention_without_a_kernel_is_decomposed() {
    let with_width = |width| {
        optimized(|g| {
            let op = Op::Attention { scale: Scalar::new(0.5_f32), zero_empty_rows: true };
            g.instruction(op, &[g.input(F32, &[2, 3, width])?; 3])
        })
    };
    assert_eq!(with_width(8), "attention");
    assert!(!with_width(9).contains("attention"));
}

#[test]
fn heads_may_have_scales_of_their_own() {
    let is_fused_with = |shape: &[usize], scales: [f32; 2], is_biased: bool| {
        let scaled = |g: &Graph, s: Value| {
            let s = if is_biased { g.add(s, g.input(F32, &[3, 1, 1, 2]))? } else { s };
            g.add(g.mul(s, g.literal(Tensor::from_slice(shape, &scales)?)), g.input(F32, &[2]))
        };
        is_fused(&attention(F32, &scaled, &same))
    };
    assert!(is_fused_with(&[2, 1, 1], [10.0, 0.5], false));
    assert!(!is_fused_with(&[2, 1, 1], [10.0, 0.5], true), "a bias is scaled too");
    assert!(!is_fused_with(&[2], [10.0, 0.5], false), "each key has a scale");
    assert!(!is_fused_with(&[2, 1, 1], [10.0, -0.5], false), "one is negative");
    assert!(!is_fused_with(&[2, 1, 1], [10.0, 1e-6], false), "one is tiny");
}

#[test]
fn odd_heads_are_padded_if_there_are_many_keys() {
    let ops = |keys: usize| {
        optimized(|g| {
            let [q, k, v] = [3, keys, keys].map(|rows| g.input(F32, &[2, rows, 7]));
            g.matmul(g.softmax(g.matmul(q, g.transpose(k)), &[2]), v)
        })
    };
    assert!(is_fused(&ops(130)) && !is_fused(&ops(100)));
}

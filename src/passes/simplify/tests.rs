use crate::passes::testing::*;

#[test]
fn views_merge_and_cancel() {
    let flip = |length: i64| Range { start: (length - 1).into(), step: -1, length: length.into() };
    assert_eq!(optimized(|g| g.neg(g.transpose(g.transpose(g.input(F32, &[2, 3]))))), "neg");
    assert_eq!(
        optimized(|g| g.neg(g.slice(g.slice(g.input(F32, &[4]), vec![flip(4)]), vec![flip(4)]))),
        "neg"
    );
    assert_eq!(optimized(|g| g.permute(g.input(F32, &[2, 1, 3]), &[1, 0, 2])), "reshape");
    assert_eq!(optimized(|g| g.slice(g.input(F32, &[4]), vec![flip(4)])), "slice");
    assert_eq!(
        optimized(|g| g.concat(&[g.input(F32, &[0])?, g.neg(g.input(F32, &[2]))?], 0)),
        "neg"
    );
}

#[test]
fn a_slice_that_a_run_must_check_does_not_merge() {
    let ops = optimized(|g| {
        let rest = g
            .slice(g.symbolic(F32, &[Dim::symbol("n")]), vec![Range::new(0, Dim::symbol("n") - 1)]);
        g.slice(rest, vec![Range::new(1, 1)])
    });
    assert_eq!(ops, "slice slice");
}

#[test]
fn a_transpose_through_merged_heads_needs_no_merged_tensor() {
    let (batch, length) = (Dim::symbol("batch"), Dim::symbol("length"));
    let ops = optimized(|g| {
        let heads = g.symbolic(F32, &[batch.clone(), length.clone(), 2.into(), 4.into()]);
        let merged =
            g.reshape(g.permute(heads, &[0, 2, 1, 3]), &[&batch * 2, length.clone(), 4.into()]);
        g.reshape(g.transpose(merged), &[batch.clone(), 2.into(), 4.into(), length.clone()])
    });
    assert_eq!(ops, "transpose");
    let irregular =
        optimized(|g| g.transpose(g.reshape(g.transpose(g.input(F32, &[2, 3])), &shape([2, 3]))));
    assert_eq!(irregular, "transpose reshape transpose");
}

#[test]
fn work_is_done_before_a_broadcast() {
    let ops = optimized(|g| {
        let mask = g.broadcast(g.input(F32, &[2, 1, 5]), &shape([2, 6, 5]));
        g.exp(g.reshape(g.transpose(mask), &shape([10, 2, 3])))
    });
    assert_eq!(ops, "reshape exp broadcast");
    let mixed = optimized(|g| {
        g.exp(g.reshape(g.broadcast(g.input(F32, &[2, 1]), &shape([2, 3])), &shape([6])))
    });
    assert_eq!(mixed, "broadcast reshape exp");
    assert_eq!(
        optimized(|g| g.add(g.input(F32, &[2, 1]), g.input(F32, &[1, 3]))),
        "broadcast broadcast add"
    );
}

#[test]
fn only_evenly_spaced_indices_make_a_view() {
    let picking =
        |indices: &[i64]| optimized(|g| g.gather(g.input(F32, &[2, 7]), 1, &[g.integers(indices)]));
    assert_eq!(picking(&[5, 3, 1]), "slice");
    assert_eq!(picking(&[-2, -2]), "slice broadcast");
    assert_eq!(picking(&[0, 1, 3]), "gather");
    assert_eq!(picking(&[-1, 0, 1]), "gather");
    let positions = optimized(|g| {
        g.symbolic(F32, &[Dim::symbol("n")])?;
        let ids = g.slice(g.integers(&[0, 1, 2, 3, 4]), vec![Range::new(0, Dim::symbol("n"))])?;
        g.gather(g.weights(F32, &[5, 2]), 0, &[ids])
    });
    assert_eq!(positions, "slice");
    let at = |rows: usize, columns: usize| {
        optimized(|g| {
            let square = shape([3, 3]);
            g.gather(g.input(F32, &[3, 3]), 0, &[g.iota(&square, rows)?, g.iota(&square, columns)?])
        })
    };
    assert_eq!(at(0, 1), "");
    assert!(at(1, 0).ends_with("gather") && at(0, 0).ends_with("gather"));
}

#[test]
fn a_slice_within_one_part_needs_no_concatenation() {
    let sliced = |start: i64, length: i64| {
        optimized(|g| {
            let joined = g.concat(&[g.input(F32, &[2])?, g.input(F32, &[3])?], 0);
            g.slice(joined, vec![Range::new(start, length)])
        })
    };
    assert_eq!([sliced(0, 2), sliced(3, 2), sliced(1, 2)], ["", "slice", "concat slice"]);
}

#[test]
fn only_comparisons_that_no_position_changes_are_decided() {
    let is_decided = |compare: fn(&Graph, Value) -> Result<Value>| {
        let ops = optimized(|g| {
            let mask = g.symbolic(DType::Bool, &[Dim::symbol("n")])?;
            g.and(compare(g, g.iota(&g.shape(mask), 0)?), mask)
        });
        !ops.contains("less")
    };
    assert!(is_decided(|g, at| g.less_equal(0, at)) && is_decided(|g, at| g.less(at, 0)));
    assert!(!is_decided(|g, at| g.less(0, at)) && !is_decided(|g, at| g.less_equal(at, 0)));
}

#[test]
fn only_exact_algebra_is_used() {
    let of = |f: fn(&Graph, Value) -> Result<Value>| optimized(|g| f(g, g.abs(g.input(F32, &[]))?));
    assert_eq!(of(|g, x| g.sub(g.div(g.mul(1.0, x), 1.0), 0.0)), "abs");
    assert_eq!(of(|g, x| g.pow(x, 3.0)), "abs mul mul");
    for special in [-0.0, f64::NEG_INFINITY] {
        let ops = optimized(|g| g.div(1.0, g.pow(g.mul(g.abs(g.input(F32, &[])), special), 0.5)));
        assert!(ops.contains("sqrt"), "{ops}");
    }
    assert_eq!(of(|g, x| g.pow(g.div(1.0, g.add(x, 0.0)), 2.5)), "abs add div pow");
    assert_eq!(of(|g, x| g.div(g.mul(x, 0.0), x)), "abs mul div");
}

#[test]
fn only_lossless_casts_are_skipped() {
    use DType::*;
    let casts = |[from, through, to]: [DType; 3]| {
        optimized(|g| g.cast(g.cast(g.input(from, &[20]), through), to)).matches("convert").count()
    };
    assert_eq!(
        [[F16, F32, F16], [Bool, F16, Bool], [I32, F64, I32], [U8, I16, F32]].map(casts),
        [0, 0, 0, 1]
    );
    let lossy = [
        [F32, F16, F32],
        [F16, BF16, F16],
        [I8, U16, I32],
        [I32, F32, I32],
        [I16, F32, I8],
        [F32, I64, F32],
    ];
    assert_eq!(lossy.map(casts), [2; 6]);
}

#[test]
fn a_convolution_absorbs_only_zeros_around_its_image() {
    let padded = |fill: f32, channels: usize| {
        optimized(|g| {
            let amounts = [0, channels, 1, 2].map(|amount| (amount.into(), Dim::ZERO)).into();
            let x = g.instruction(
                Op::Pad { amounts, fill: Scalar::new(fill) },
                &[g.input(F32, &[1, 2, 3, 3])?],
            );
            g.convolution(x, &[2, 2 + channels, 2, 2])
        })
    };
    assert_eq!(padded(0.0, 0), "convolution");
    assert_eq!([padded(1.0, 0), padded(0.0, 1)], ["pad convolution"; 2]);
}

#[test]
fn rolls_along_two_neighbouring_axes_are_one_gather() {
    let rolled = |axes: [usize; 2]| {
        optimized(|g| {
            axes.into_iter().try_fold(g.input(F32, &[2, 5, 4, 3])?, |x, axis| {
                let rest = g.length(x, axis)? - 1;
                let [head, tail] = [Range::new(0, 1), Range::new(1, rest)]
                    .map(|range| g.slice_axis(x, axis, range));
                g.concat(&[tail?, head?], axis)
            })
        })
    };
    assert!(rolled([1, 2]).ends_with("gather") && rolled([2, 1]).ends_with("gather"));
    assert!(rolled([0, 2]).ends_with("concat") && rolled([2, 3]).ends_with("concat"));
}

#[test]
fn only_bounds_at_which_a_cast_saturates_are_skipped() {
    let clamped = |from, [least, greatest]: [i32; 2], to| {
        optimized(|g| g.cast(g.clamp(g.mul(g.input(from, &[40]), 400), least, greatest), to))
    };
    assert_eq!(clamped(F32, [0, 255], DType::U8), "reshape broadcast mul convert");
    for (from, bounds, to) in
        [(F32, [0, 127], DType::U8), (F32, [0, 255], F16), (DType::I32, [0, 255], DType::U8)]
    {
        assert!(clamped(from, bounds, to).contains("min"), "{from} {bounds:?} {to}");
    }
}

#[test]
fn only_constant_integer_offsets_are_joined() {
    let sums = |dtype, second: &dyn Fn(&Graph) -> Result<Value>| {
        let ops =
            optimized(|g| g.add(g.sub(g.input(dtype, &[3, 4]), g.weights(dtype, &[4])), second(g)));
        ops.matches("add").count() + ops.matches("sub").count()
    };
    assert_eq!(sums(DType::I8, &|g| g.weights(DType::I8, &[4])), 1);
    assert_eq!(sums(DType::I8, &|g| g.weights(DType::I8, &[3, 1])), 2);
    assert_eq!(sums(DType::I8, &|g| g.input(DType::I8, &[4])), 2);
    assert_eq!(sums(F32, &|g| g.weights(F32, &[4])), 2);
}

#[test]
fn only_adjoining_slices_of_one_tensor_are_joined() {
    let joined = |starts: [i64; 2], cut: usize, is_one: bool| {
        optimized(|g| {
            let (x, y) = (g.input(F32, &[4, 4])?, g.input(F32, &[4, 4])?);
            let sources = [x, if is_one { x } else { y }];
            let [a, b] = [0, 1].map(|at| g.narrow(sources[at], cut, starts[at], 2));
            g.concat(&[a?, b?], 1)
        })
    };
    assert_eq!(joined([0, 2], 1, true), "");
    for kept in [
        joined([2, 0], 1, true),
        joined([0, 1], 1, true),
        joined([0, 2], 0, true),
        joined([0, 2], 1, false),
    ] {
        assert_eq!(kept, "slice slice concat");
    }
}

//! The micro-kernels: products, convolutions, pooling and attention.

use super::*;

#[test]
fn products_with_weights_and_each_kind_of_epilogue() {
    for (depth, columns) in [(5, 3), (9, 70), (1100, 17)] {
        check(EXACT, &[0, 1, 3, 8, 29], |b, n| {
            let product = b.matmul(
                input(b, F32, [n.clone(), depth.into()]),
                weight(b, F32, &[depth, columns]),
            );
            let sum = b.add(
                b.add(product, weight(b, F32, &[columns])),
                input(b, F32, [n, columns.into()]),
            );
            b.min(b.max(sum, 0.0), 6.0)
        });
        check(CLOSE, &[2, 29, if depth < 9 { 300 } else { 7 }], |b, n| {
            let weights = b.transpose(weight(b, F32, &[columns, depth]));
            b.transpose(b.tanh(b.max(b.matmul(input(b, F32, [n, depth.into()]), weights), -1.0)))
        });
    }
}

#[test]
fn a_clamp_keeps_nan_and_the_order_of_its_bounds() {
    for (least, greatest) in [(0.0, 1.0), (1.0, 0.0), (f64::NAN, 1.0)] {
        check_with(EXACT, &[7], add_extremes, |b, n| {
            b.min(
                b.max(b.matmul(input(b, F32, [n, 2.into()]), weight(b, F32, &[2, 5])), least),
                greatest,
            )
        });
    }
}

#[test]
fn batched_products_of_every_kind_of_type() {
    for dtype in [F32, F16, BF16, F64, I8, U8, I32, I64] {
        let within = if dtype.size() == 2 { HALF } else { EXACT };
        check(within, &[0, 1, 9], |b, n| {
            let left = input(b, dtype, [2.into(), n.clone(), n.clone()]);
            b.matmul(left, b.transpose(input(b, dtype, [2.into(), 19.into(), n])))
        });
        check(within, &[1, 7], |b, n| {
            b.matmul(input(b, dtype, [n, 23.into()]), weight(b, dtype, &[23, 70]))
        });
    }
}

#[test]
fn a_dominant_weight_is_freed_while_it_is_packed() {
    for (shape, order) in
        [([1, 9, 20000], [0, 1, 2]), ([1, 3000, 50], [0, 2, 1]), ([3, 50, 1000], [0, 1, 2])]
    {
        let build = || {
            let (b, mut weights) = (Builder::new(), Tensor::for_weights(F32, &shape).unwrap());
            let values = weights.as_slice_mut().unwrap().iter_mut().enumerate();
            values.for_each(|(at, value)| *value = (at % 251 + 1) as f32);
            let left = input(&b, F32, [shape[0], 2, shape[order[1]]]);
            let product = b.matmul(left, b.permute(b.literal(weights), &order)).unwrap();
            b.finish(vec![product])
        };
        let (module, random) = (build(), &mut fastrand::Rng::with_seed(0));
        let inputs = [sample(F32, &[shape[0], 2, shape[order[1]]], random)];
        let backends: [&dyn Backend; 2] = [&Reference, &cpu(Isa::available()[0], 2)];
        let [expected, found] = backends.map(|backend| {
            let mut runner = backend.compile(build()).unwrap().runner().unwrap();
            run(&mut *runner, &module, &Sizes::new(), &inputs).unwrap()
        });
        assert_eq!(expected, found);
    }
}

#[test]
fn convolutions() {
    // Channels, outputs, groups, window, stride, dilation, padding.
    let cases = [
        (3, 5, 1, 3, 2, 1, 1),
        (1, 4, 1, 3, 1, 1, 2),
        (8, 18, 2, 2, 1, 2, 3),
        (9, 4, 1, 1, 2, 1, 0),
        (20, 20, 20, 3, 1, 1, 1),
        (70, 70, 70, 3, 2, 1, 1),
        (8, 16, 8, 5, 1, 1, 2),
    ];
    for (channels, outputs, groups, window, stride, dilation, padding) in cases {
        for dtype in [F32, F16, I8] {
            check(if dtype == F16 { HALF } else { EXACT }, &[2, 9], |b, n| {
                let image = input(b, dtype, [2.into(), channels.into(), 3.into(), n]);
                let weights = weight(b, dtype, &[outputs, channels / groups, window, window]);
                let op = Op::Convolution { sliding: sliding(2, stride, dilation, padding), groups };
                let sums = b.instruction(op, &[image, weights])?;
                b.max(b.add(sums, weight(b, b.dtype(sums), &[outputs, 1, 1])), 0.0)
            });
        }
    }
}

#[test]
fn only_small_constant_windows_of_16_bit_floats_are_widened() {
    let is_widened = |dtype, shape: [usize; 4], varies: bool| {
        let b = Builder::new();
        let image = input(&b, dtype, [1, shape[1], 9, 9]);
        let weights = match varies {
            true => input(&b, dtype, shape),
            false => b.literal(Tensor::zeros(dtype, &shape).unwrap()).unwrap(),
        };
        let op = Op::Convolution { sliding: sliding(2, 1, 1, 0), groups: 1 };
        let sums = b.instruction(op, &[image, weights]).unwrap();
        let (module, backend) = (b.finish(vec![sums]), cpu(Isa::available()[0], 1));
        let module = crate::passes::apply("widen_windows", &module, &backend).unwrap().unwrap();
        let result = module.outputs()[0];
        assert_eq!(module.ty(result).dtype, dtype);
        matches!(module[result.node].op, Op::Pointwise(ScalarOp::Cast(_)))
    };
    assert!(is_widened(F16, [4, 3, 3, 3], false) && is_widened(BF16, [4, 3, 1, 2], false));
    assert!(!is_widened(F64, [4, 3, 3, 3], false), "it is wide");
    assert!(!is_widened(F16, [4, 3, 1, 1], false), "it has one tap");
    assert!(!is_widened(F16, [4, 3, 3, 3], true), "the weights vary");
    assert!(!is_widened(F16, [1024, 512, 3, 3], false), "the weights are large");
}

fn uses_winograd(build: impl Fn(&Builder, Dim) -> Result<Value>) -> bool {
    matches!(packing(&cpu(Isa::available()[0], 1), build), Some(Weights::Winograd(..)))
}

#[test]
fn winograd_keeps_f32_accuracy_and_puts_nan_only_where_it_belongs() {
    // Sums are about 12 in size here.
    let within = Tolerance { rtol: 0.0, atol: 1e-4 };
    // The other axis, taps, dilation, padding.
    let cases = [
        (Some(4), 3, 1, 1),
        (Some(2), 3, 1, 1),
        (Some(8), 3, 2, 0),
        (None, 3, 1, 1),
        (None, 5, 3, 0),
        (None, 7, 2, 6),
        (None, 11, 1, 5),
    ];
    for (height, taps, dilation, padding) in cases {
        let build = |b: &Builder, n: Dim| {
            let spatial: Vec<_> = height.map(Dim::from).into_iter().chain([n]).collect();
            let weights = [vec![18, 17], vec![taps; spatial.len()]].concat();
            let sums =
                convolve(b, &spatial, &weights, sliding(spatial.len(), 1, dilation, padding))?;
            // One epilogue is done in registers and one by a tile program.
            if dilation == 1 {
                b.transpose(b.move_axis(b.max(sums, -9.0), 1, spatial.len()))
            } else {
                b.abs(sums)
            }
        };
        assert!(uses_winograd(build));
        check(within, &[13, if height.is_some() { 22 } else { 210 }], build);
        for special in [f32::NAN, f32::INFINITY] {
            check_with(
                within,
                &[14],
                |inputs| inputs[0].as_slice_mut().unwrap()[6] = special,
                build,
            );
        }
    }
}

#[test]
fn winograd_leaves_other_convolutions_alone() {
    let uses = |side: usize, weights: [usize; 4], stride| {
        uses_winograd(|b, _| {
            convolve(b, &[side.into(), side.into()], &weights, sliding(2, stride, 1, 1))
        })
    };
    assert!(uses(30, [32, 32, 3, 3], 1));
    assert!(!uses(30, [32, 32, 3, 3], 2), "it is strided");
    assert!(!uses(30, [32, 32, 5, 5], 1), "the window is too large");
    assert!(!uses(30, [32, 8, 3, 3], 1), "there are few channels");
    assert!(!uses(3, [32, 32, 3, 3], 1), "there are few tiles");
}

#[test]
fn depthwise_windows_of_each_width_and_stride() {
    for (window, stride, padding) in
        [(3, 1, 0), (3, 2, 1), (5, 1, 4), (5, 2, 2), (7, 1, 3), (7, 2, 3)]
    {
        for (axes, channels) in [(1, 280), (2, 19)] {
            let extremes = |inputs: &mut [Tensor]| add_extremes(&mut inputs[..1]);
            check_with(CLOSE, &[3, 19], extremes, |b, n| {
                let shape = [vec![2.into(), channels.into()], vec![4.into(); axes - 1], vec![n]];
                let weights = weight(b, F32, &[vec![channels, 1], vec![window; axes]].concat());
                let op = Op::Convolution {
                    sliding: sliding(axes, stride, 1, padding),
                    groups: channels,
                };
                let sums = b.instruction(op, &[input(b, F32, shape.concat()), weights])?;
                // Stored channels last, by the kernel itself or after a tile program.
                b.move_axis(if stride == 1 { b.max(sums, -1.0) } else { b.tanh(sums) }, 1, axes + 1)
            });
        }
    }
}

#[test]
fn narrow_groups_share_a_register_or_fill_one() {
    let shapes = [
        (1, 3, 16),
        (1, 9, 5),
        (1, 1, 8),
        (11, 2, 2),
        (19, 4, 4),
        (3, 8, 8),
        (5, 16, 16),
        (3, 5, 16),
        (3, 2, 4),
    ];
    for (groups, members, outputs) in shapes {
        for (stride, padding) in [(1, 1), (1, 0), (2, 2)] {
            let nan_in_one_group = |inputs: &mut [Tensor]| inputs[0].bytes_mut()[..4].fill(0xff);
            check_with(CLOSE, &[3, 21], nan_in_one_group, |b, n| {
                let image = input(b, F32, [2.into(), (groups * members).into(), 4.into(), n]);
                let weights = weight(b, F32, &[groups * outputs, members, 2, 3]);
                let op = Op::Convolution { sliding: sliding(2, stride, 1, padding), groups };
                let bias = weight(b, F32, &[groups * outputs, 1, 1]);
                let sums = b.add(b.instruction(op, &[image, weights]), bias)?;
                b.move_axis(if stride == 1 { b.max(sums, -1.0) } else { b.tanh(sums) }, 1, 3)
            });
        }
    }
}

#[test]
fn taps_in_the_padding_are_skipped_unless_a_weight_makes_nan_of_them() {
    for first in [0.5, f32::INFINITY] {
        check(EXACT, &[1, 9, 40], |b, n| {
            let weights =
                Tensor::from_fn(
                    &[20, 8, 3, 3],
                    |at| if at == 0 { first } else { (at % 5) as f32 },
                )?;
            let op = Op::Convolution { sliding: sliding(2, 1, 12, 12), groups: 1 };
            b.instruction(
                op,
                &[input(b, F32, [1.into(), 8.into(), 14.into(), n]), b.literal(weights)?],
            )
        });
    }
}

#[test]
fn pooling_in_either_layout() {
    for kind in [ReduceKind::Max, ReduceKind::Sum] {
        for order in [[0, 1, 2, 3], [0, 3, 1, 2]] {
            check_with(
                EXACT,
                &[3, 21, 300],
                |inputs| {
                    if kind == ReduceKind::Max {
                        add_extremes(inputs)
                    }
                },
                |b, n| {
                    let image =
                        b.permute(input(b, F32, [1.into(), 5.into(), n, 19.into()]), &order)?;
                    b.instruction(
                        Op::Window { kind, window: vec![3, 3], sliding: sliding(2, 2, 1, 1) },
                        &[image],
                    )
                },
            );
        }
    }
}

#[test]
fn attention_with_masked_rows() {
    let mask_first_row = |inputs: &mut [Tensor]| {
        let (dtype, keys) = (inputs[3].dtype(), inputs[3].shape()[1]);
        for slot in inputs[3].bytes_mut().chunks_mut(dtype.size()).take(keys + 1) {
            slot.copy_from_slice(Scalar::lowest(dtype).bytes());
        }
    };
    for (dtype, within, zero_empty_rows) in
        [(F32, CLOSE, false), (F32, CLOSE, true), (F16, HALF, true)]
    {
        for queries in [1, 26] {
            check_with(within, &[0, 1, 16, 67], mask_first_row, |b, n| {
                let q = input(b, dtype, [2, queries, 6]);
                let [k, v] =
                    [6, 20].map(|width| input(b, dtype, [2.into(), n.clone(), width.into()]));
                let bias = input(b, dtype, [queries.into(), n.clone()]);
                let bias = b.broadcast(bias, &[2.into(), queries.into(), n])?;
                b.instruction(
                    Op::Attention { scale: Scalar::new(0.5_f32), zero_empty_rows },
                    &[q, k, v, bias],
                )
            });
        }
    }
}

#[test]
fn few_rows_read_the_right_operand_where_it_lies() {
    for columns in [16, 80, 20] {
        check(EXACT, &[1, 2, 12, 13], |b, n| {
            let right = b.narrow(input(b, F32, [3, 1100, columns + 5]), 2, 3, columns);
            b.matmul(input(b, F32, [3.into(), n, 1100.into()]), right)
        });
    }
}

#[test]
fn f64_products_of_several_tiles_and_runs() {
    check(EXACT, &[2, 110], |b, n| {
        let product = b.matmul(input(b, F64, [n, 9.into()]), weight(b, F64, &[9, 100]));
        b.transpose(b.add(product, weight(b, F64, &[100])))
    });
    check(EXACT, &[7], |b, n| {
        let operands =
            [input(b, F64, [2.into(), 3.into(), 5.into(), n]), weight(b, F64, &[4, 3, 2, 3])];
        b.instruction(Op::Convolution { sliding: sliding(2, 2, 1, 0), groups: 1 }, &operands)
    });
}

#[test]
fn windows_over_images_whose_channels_are_first() {
    for (kind, stride, dilation, padding) in [
        (ReduceKind::Max, 1, 2, 3),
        (ReduceKind::Max, 2, 1, 1),
        (ReduceKind::Sum, 2, 1, 2),
        (ReduceKind::Sum, 3, 1, 0),
    ] {
        check_with(
            EXACT,
            &[5, 33, 530],
            |inputs| add_extremes(&mut inputs[..usize::from(kind == ReduceKind::Max)]),
            |b, n| {
                let op = Op::Window {
                    kind,
                    window: vec![2, 3],
                    sliding: sliding(2, stride, dilation, padding),
                };
                b.neg(b.instruction(op, &[input(b, F32, [1.into(), 2.into(), 13.into(), n])]))
            },
        );
    }
}

//! Hard operands for the methods that do less arithmetic: crossed products, AMX and Winograd's convolution.

use fastrand::Rng;

use super::*;

/// An element of an operand, from the position of its term and of its row or column.
type Pattern = fn(&mut Rng, usize, usize) -> f32;

fn signed(random: &mut Rng) -> f32 {
    random.f32() + random.f32() + random.f32() - 1.5
}

fn decades(random: &mut Rng, count: f32) -> f32 {
    10_f32.powf(count * (random.f32() - 0.5))
}

/// Each serves as inputs, and as weights.
const PATTERNS: [(&str, Pattern); 18] = [
    ("dense", |r, _, _| signed(r)),
    ("rectified", |r, _, _| signed(r).max(0.0)),
    ("sparse", |r, _, _| if r.u8(..20) == 0 { signed(r) } else { 0.0 }),
    ("nearly constant", |r, _, _| 1000.0 + signed(r)),
    ("alternating", |r, k, _| (1.0 + signed(r) * 1e-4) * if k % 2 == 0 { 1.0 } else { -1.0 }),
    ("two decades", |r, _, _| signed(r) * decades(r, 2.0)),
    ("twelve decades", |r, _, _| signed(r) * decades(r, 12.0)),
    ("heavy tails", |r, _, _| signed(r) / (r.f32() + 1e-3)),
    ("vast terms", |r, k, _| signed(r) * if k % 16 == 0 { 1e9 } else { 1.0 }),
    ("faint on some terms", |r, k, j| {
        signed(r) * if k % 16 == 0 && j % 2 == 0 { 1e-2 } else { 1.0 }
    }),
    ("in blocks", |r, k, j| signed(r) * if k / 48 % 2 == j % 2 { 1.0 } else { 1e-2 }),
    ("a quarter vast", |r, k, _| signed(r) * if k % 4 == 0 { 1e9 } else { 1.0 }),
    (
        "a quarter faint",
        |r, k, j| if (k + j) % 4 == 0 { 0.002 + r.f32() * 1e-3 } else { signed(r) },
    ),
    ("a tenth vast", |r, k, _| if k % 64 < 7 { 1e3 + r.f32() } else { signed(r) }),
    ("a tenth faint", |r, k, j| if (k + j) % 64 < 7 { 0.015 + r.f32() * 1e-3 } else { signed(r) }),
    ("identity", |_, k, j| f32::from(k == j)),
    ("nearly identity", |r, k, j| f32::from(k == j) + signed(r) * 1e-3),
    ("decaying", |_, k, j| 1.0 / (1.0 + k.abs_diff(3 * j) as f32)),
];

/// For each instruction set, the results of a module with one input.
fn results(module: &Module, inputs: &[Tensor]) -> Vec<(Isa, Vec<Tensor>)> {
    let results = runners(module).into_iter().map(|(isa, mut runner)| {
        let result = |input| run(&mut *runner, module, &Sizes::new(), input).unwrap().remove(0);
        (isa, inputs.chunks(1).map(result).collect())
    });
    results.collect()
}

#[test]
fn every_product_is_within_a_few_roundings_of_its_own_terms() {
    let (rows, terms, columns) = (8 * PATTERNS.len(), 192, 64);
    // Half of what any order of f32 multiply-adds guarantees for so many terms.
    const BOUND: f64 = 96.0 / (1 << 24) as f64;
    let random = &mut Rng::with_seed(0);
    let pattern_of = |row: usize| PATTERNS[row % PATTERNS.len()];
    let left = Tensor::from_fn(&[rows, terms], |at| {
        pattern_of(at / terms).1(random, at % terms, at / terms / PATTERNS.len())
    });
    let left = left.unwrap();
    let mut failures = Vec::new();
    for (name, pattern) in PATTERNS {
        let weights =
            Tensor::from_fn(&[terms, columns], |at| pattern(random, at / columns, at % columns));
        let (b, weights) = (Builder::new(), weights.unwrap());
        let product = b.matmul(input(&b, F32, [rows, terms]), b.literal(weights.clone())).unwrap();
        let (x, y) = (left.as_slice::<f32>().unwrap(), weights.as_slice::<f32>().unwrap());
        let exact = Vec::from_iter((0..rows * columns).map(|at| {
            let (row, column) = (&x[at / columns * terms..][..terms], &y[at % columns..]);
            let terms = row.iter().zip(column.iter().step_by(columns));
            let terms = terms.map(|(&x, &y)| f64::from(x) * f64::from(y));
            terms.fold((0.0, 0.0), |(sum, size), term| (sum + term, size + term.abs()))
        }));
        for (isa, found) in results(&b.finish(vec![product]), std::slice::from_ref(&left)) {
            let errors = found[0].as_slice::<f32>().unwrap().iter().zip(&exact);
            let errors = errors.map(|(&found, (sum, size))| {
                (f64::from(found) - sum).abs() / size.max(f64::MIN_POSITIVE)
            });
            let (at, worst) = errors.enumerate().max_by(|a, b| a.1.total_cmp(&b.1)).unwrap();
            if worst.is_nan() || worst > BOUND {
                let inputs = pattern_of(at / columns).0;
                failures.push(format!("{}: {inputs} by {name} is off by {worst:.1e}", isa.name()));
            }
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

/// Both kinds are from a speech model, whose layers they made 7 to 18 times less accurate.
#[test]
fn sparse_rows_and_repeated_outliers_are_nearly_as_accurate_as_in_a_plain_product() {
    let (rows, terms, columns, random) = (16, 1536, 64, &mut Rng::with_seed(0));
    let sparse: Pattern = |r, _, _| if r.u8(..25) == 0 { r.f32() } else { 0.0 };
    let repeated: Pattern = |r, k, _| if k % 512 == 500 { 20.0 } else { signed(r) };
    let weights = Tensor::from_fn(
        &[terms, columns],
        |_| if random.bool() { 0.5 } else { -0.5 } + signed(random) / 4.0,
    );
    let (b, weights) = (Builder::new(), weights.unwrap());
    let product = b.matmul(input(&b, F32, [rows, terms]), b.literal(weights)).unwrap();
    let module = b.finish(vec![product]);
    let mut oracle = Reference.compile(module.clone()).unwrap().runner().unwrap();
    for pattern in [sparse, repeated] {
        let left = [Tensor::from_fn(&[rows, terms], |at| pattern(random, at % terms, 0)).unwrap()];
        let exact = run(&mut *oracle, &module, &Sizes::new(), &left).unwrap();
        let errors = results(&module, &left).into_iter().map(|(isa, found)| {
            let pairs = found[0].scalars().zip(exact[0].scalars());
            (isa.name(), pairs.map(|(a, b)| (a.to_f64() - b.to_f64()).powi(2)).sum::<f64>().sqrt())
        });
        let errors = Vec::from_iter(errors);
        let (_, plain) = errors.iter().find(|(name, _)| !["zen", "amx"].contains(name)).unwrap();
        assert!(errors.iter().all(|(_, error)| *error < 2.5 * plain), "{errors:?}");
    }
}

#[test]
fn nan_infinity_and_the_largest_values_reach_only_their_own_rows() {
    for special in [f32::NAN, f32::INFINITY, f32::MAX] {
        let plant = |inputs: &mut [Tensor]| inputs[0].as_slice_mut().unwrap()[70] = special;
        check_with(CLOSE, &[35], plant, |b, n| {
            let weights = Tensor::from_fn(&[64, 64], |at| (at % 7) as f32 / 8.0 - 0.375);
            b.matmul(input(b, F32, [n, 64.into()]), b.literal(weights?))
        });
    }
}

/// An element of an image, from the position of its pixel and its channel.
const IMAGES: [(&str, Pattern); 6] = [
    ("dense", |r, _, _| signed(r)),
    ("nearly constant", |r, _, _| 1000.0 + signed(r)),
    ("a vast value", |r, at, channel| if (at, channel) == (29, 3) { 1e9 } else { signed(r) }),
    ("a bright pixel", |r, at, _| signed(r) * if at == 40 { 300.0 } else { 1.0 }),
    ("half silent", |r, at, _| if at % 12 < 5 { signed(r) } else { 0.0 }),
    ("fading", |r, at, _| signed(r) * 0.2_f32.powi(at as i32 % 12)),
];

/// A weight, from the position of its tap and of its channel among those of all outputs.
const FILTERS: [(&str, Pattern); 3] = [
    ("dense", |r, _, _| signed(r)),
    ("identity", |_, tap, pair| f32::from(tap == 4 && pair % 17 == 0)),
    ("Laplace's", |_, tap, _| if tap == 4 { 8.0 } else { -1.0 }),
];

#[test]
fn winograd_lets_no_input_drown_its_neighbours() {
    let (random, mut failures) = (&mut Rng::with_seed(0), Vec::new());
    for (shape, window) in
        [(&[1, 16, 12, 12][..], &[16, 16, 3, 3][..]), (&[1, 16, 144], &[16, 16, 9])]
    {
        let images = IMAGES.map(|(_, pattern)| {
            Tensor::from_fn(shape, |at| pattern(random, at % 144, at / 144)).unwrap()
        });
        for (name, pattern) in FILTERS {
            let weights = Tensor::from_fn(window, |at| pattern(random, at % 9, at / 9)).unwrap();
            let convolve = |b: &Builder, image, weights| {
                let sliding = sliding(shape.len() - 2, 1, 1, 1);
                b.instruction(Op::Convolution { sliding, groups: 1 }, &[image, weights]).unwrap()
            };
            let build = |b: &Builder, _| {
                Ok(convolve(b, input(b, F32, shape.to_vec()), b.literal(weights.clone())?))
            };
            assert!(matches!(
                packing(&cpu(Isa::available()[0], 1), build),
                Some(Weights::Winograd(..))
            ));
            let b = Builder::new();
            let sums = build(&b, Dim::from(0)).unwrap();
            let found = results(&b.finish(vec![sums]), &images);

            let b = Builder::new();
            let [x, y] = [input(&b, F32, shape.to_vec()), b.literal(weights.clone()).unwrap()];
            let sums = [convolve(&b, x, y), convolve(&b, b.abs(x).unwrap(), b.abs(y).unwrap())];
            let module = b.finish(sums.into());
            let mut oracle = Reference.compile(module.clone()).unwrap().runner().unwrap();
            for (position, image) in images.chunks(1).enumerate() {
                let exact = run(&mut *oracle, &module, &Sizes::new(), image).unwrap();
                let [sums, sizes] = [0, 1].map(|at| exact[at].as_slice::<f32>().unwrap());
                // An output is held to the largest terms at its own pixel, in any channel.
                let pixels = sums.len() / 16;
                let size = |at: usize| {
                    sizes[at % pixels..]
                        .iter()
                        .step_by(pixels)
                        .fold(f32::MIN_POSITIVE, |a, &b| a.max(b))
                };
                for (isa, found) in &found {
                    let errors = found[position].as_slice::<f32>().unwrap().iter().enumerate();
                    let errors = errors.map(|(at, found)| (found - sums[at]).abs() / size(at));
                    let worst = errors.max_by(f32::total_cmp).unwrap();
                    if worst.is_nan() || worst > 2e-5 {
                        let (isa, image) = (isa.name(), IMAGES[position].0);
                        failures.push(format!("{isa}: {image} by {name} is off by {worst:.1e}"));
                    }
                }
            }
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

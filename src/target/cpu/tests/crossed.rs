//! Products by Winograd's inner product. The checks also cover the plain kernels of the other sets.

use super::*;

/// Values of about the same size and of either sign, none of them round.
fn noise(position: usize) -> f32 {
    fastrand::Rng::with_seed(position as u64).f32() * 2.0 - 1.0
}

fn matrix(rows: usize, columns: usize, element: impl Fn(usize, usize) -> f32) -> Tensor {
    Tensor::from_fn(&[rows, columns], |at| element(at / columns, at % columns)).unwrap()
}

fn product(b: &Builder, rows: Dim, weights: &Tensor) -> Result<Value> {
    b.matmul(input(b, F32, [rows, weights.shape()[0].into()]), b.literal(weights.clone()))
}

fn multiply(isa: Isa, threads: usize, left: &Tensor, weights: &Tensor) -> Vec<f32> {
    let b = Builder::new();
    let result = product(&b, Dim::symbol("n"), weights).unwrap();
    let (module, sizes) =
        (b.finish(vec![result]), Sizes::from([(Symbol::new("n"), left.shape()[0] as i64)]));
    let mut runner = cpu(isa, threads).compile(module.clone()).unwrap().runner().unwrap();
    run(&mut *runner, &module, &sizes, std::slice::from_ref(left)).unwrap()[0]
        .as_slice()
        .unwrap()
        .to_vec()
}

#[test]
fn every_height_width_and_epilogue() {
    for (terms, columns) in [(32, 64), (49, 75), (101, 280)] {
        check(EXACT, &[1, 2, 3, 8, 13], |b, n| {
            let sums = product(
                b,
                n.clone(),
                &matrix(terms, columns, |k, j| (noise(k * 999 + j) * 9.0).floor() + 0.5),
            );
            b.max(
                b.add(b.add(sums, weight(b, F32, &[columns])), input(b, F32, [n, columns.into()])),
                0.0,
            )
        });
    }
    check(EXACT, &[5, 70], |b, n| {
        b.abs(b.transpose(b.matmul(input(b, F32, [n, 33.into()]), weight(b, F32, &[33, 65]))))
    });
    check(HALF, &[9], |b, n| b.matmul(input(b, F16, [n, 40.into()]), weight(b, F16, &[40, 64])));
    check(EXACT, &[3], |b, n| convolve(b, &[7.into(), n], &[128, 16, 3, 3], sliding(2, 2, 1, 1)));
}

#[test]
fn rounding_is_that_of_a_plain_product_whatever_the_scales() {
    let (rows, terms, columns) = (9, 384, 64);
    let spread = |position: usize| 10_f32.powf(6.0 * noise(position));
    let weights = matrix(terms, columns, |k, j| noise(k * columns + j) * spread(j + 7) / spread(k));
    // Inputs of either sign, all positive, and nearly constant.
    for shift in [0.0, 1.0, 50.0] {
        let left =
            matrix(rows, terms, |i, k| (noise(!(i * terms + k)) + shift) * spread(k) * spread(!i));
        let (x, y) = (left.as_slice::<f32>().unwrap(), weights.as_slice::<f32>().unwrap());
        for isa in Isa::available() {
            for (at, found) in multiply(isa, 1, &left, &weights).into_iter().enumerate() {
                let term = |k| {
                    f64::from(x[at / columns * terms + k])
                        * f64::from(y[k * columns + at % columns])
                };
                let error = f64::from(found) - (0..terms).map(term).sum::<f64>();
                let magnitude: f64 = (0..terms).map(|k| term(k).abs()).sum();
                assert!(error.abs() < 3e-7 * magnitude, "{} on {}", error / magnitude, isa.name());
            }
        }
    }
}

#[test]
fn vast_inputs_do_not_reach_the_outputs_that_ignore_them() {
    for vast in [1, 12] {
        let ignores = |k: usize, j: usize| k < vast && j.is_multiple_of(2);
        let weights = matrix(256, 64, |k, j| if ignores(k, j) { 0.0 } else { noise(k * 64 + j) });
        let left = |value: f32| {
            matrix(8, 256, |i, k| if k < vast { value } else { noise(!(i * 256 + k)) })
        };
        for isa in Isa::available() {
            let [found, expected] =
                [1e9, 0.0].map(|value| multiply(isa, 1, &left(value), &weights));
            for (found, expected) in found.iter().zip(expected).step_by(2) {
                assert!(
                    (found - expected).abs() < 1e-4,
                    "{found} for {expected} on {}",
                    isa.name()
                );
            }
        }
    }
}

#[test]
fn zero_extreme_and_non_finite_rows_are_right_and_leave_the_others_alone() {
    let weights = matrix(48, 64, |k, j| if j == 5 { 0.0 } else { noise(k * 64 + j) });
    let element = |row: usize, k: usize| match (row, k) {
        (0, _) => 0.0,
        (1, _) => noise(!k) * 1e-30,
        (2, _) => noise(!k) * 1e30,
        (3, 7) => f32::INFINITY,
        (4, 40) => f32::NAN,
        _ => noise(!k),
    };
    for isa in Isa::available() {
        let found = multiply(isa, 2, &matrix(6, 48, element), &weights);
        let (rows, alone) = (
            found.as_chunks::<64>().0,
            multiply(isa, 1, &matrix(3, 48, |_, k| element(5, k)), &weights)[..64].to_vec(),
        );
        // On AMX, the other rows are then multiplied plainly too.
        assert!(rows[5][..] == alone || isa.name() == "amx");
        for (column, usual) in alone.into_iter().enumerate() {
            assert!(rows[0][column] == 0.0 && (rows[5][column] - usual).abs() < 1e-5);
            assert!(
                (rows[1][column] * 1e30 - usual).abs() < 1e-5
                    && (rows[2][column] / 1e30 - usual).abs() < 1e-5
            );
            let infinite = weights.as_slice::<f32>().unwrap()[7 * 64 + column] * f32::INFINITY;
            assert!(rows[3][column] == infinite || (column == 5 && rows[3][column].is_nan()));
            assert!(rows[4][column].is_nan() && (column != 5 || usual == 0.0));
        }
    }
}

#[test]
fn only_dense_finite_weights_of_some_size_are_crossed() {
    let Some(isa) = Isa::available().into_iter().find(|isa| isa.has_spare_adders()) else {
        return eprintln!("skipped: the processor lacks AVX-512");
    };
    let crosses = |weights: Tensor| {
        matches!(packing(&cpu(isa, 1), |b, n| product(b, n, &weights)), Some(Weights::Balanced(_)))
    };
    let dense = |k: usize, j: usize| noise(k * 64 + j);
    assert!(crosses(matrix(64, 64, dense)));
    assert!(crosses(matrix(64, 64, |k, j| if k < 30 || j < 9 { 0.0 } else { dense(k, j) })));
    assert!(
        !crosses(matrix(64, 64, |k, j| if k < j { 0.0 } else { dense(k, j) })),
        "it is triangular"
    );
    assert!(
        !crosses(matrix(64, 64, |k, j| if j == 3 { f32::from(k == 0) } else { dense(k, j) })),
        "a column picks"
    );
    assert!(!crosses(matrix(64, 64, |k, j| dense(k, j) / (k + j) as f32)), "a weight is infinite");

    let usual = Cpu { is_eager: false, ..cpu(isa, 1) };
    for (terms, columns, gains) in
        [(16, 4096, false), (32, 512, false), (116, 116, false), (384, 32, false), (384, 384, true)]
    {
        let packed = packing(&usual, |b, n| product(b, n, &matrix(terms, columns, dense)));
        assert_eq!(matches!(packed, Some(Weights::Balanced(_))), gains, "{terms}x{columns}");
    }
}

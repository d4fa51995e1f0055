use super::*;

/// A random expression with its value, worked out apart from `Dim`.
fn expression(rng: &mut fastrand::Rng, sizes: &Sizes, depth: u32) -> (Dim, i64) {
    if depth == 0 {
        let (symbol, &size) = rng.choice(sizes).unwrap();
        let constant = rng.i64(-4..9);
        return if rng.bool() {
            (symbol.clone().into(), size)
        } else {
            (constant.into(), constant)
        };
    }
    let ((a, x), (b, y)) = (expression(rng, sizes, depth - 1), expression(rng, sizes, depth - 1));
    let by = rng.i64(1..5);
    match rng.u8(0..7) {
        0 => (a + b, x + y),
        1 => (a - b, x - y),
        2 => (a * b, x * y),
        3 => (a.least(b), x.min(y)),
        4 => (a.greatest(b), x.max(y)),
        5 if y != 0 => (a.floor_div(b), (x as f64 / y as f64).floor() as i64),
        _ => (a.floor_div(by), x.div_euclid(by)),
    }
}

#[test]
fn simplification_keeps_values_and_bounds_hold() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..2000 {
        let sizes = ["a", "b"].map(|name| (Symbol::new(name), rng.i64(0..12))).into();
        let (dim, value) = expression(&mut rng, &sizes, 3);
        assert_eq!(dim.evaluate(&sizes).unwrap(), value, "{dim} at {sizes:?}");
        assert!((dim.bounds().0..=dim.bounds().1).contains(&value), "{dim} at {sizes:?}");
    }
}

#[test]
fn equal_sizes_compare_equal() {
    let (n, m) = (Dim::symbol("n"), Dim::symbol("m"));
    assert_eq!((&n * &m * 384).floor_div(&n * 12), &m * 32);
    assert_eq!(((&n + 1) * (&m + 2)).exact_div(&(&m + 2)), Some(&n + 1));
    assert_eq!(n.ceil_div(2).ceil_div(2), n.ceil_div(4));
    assert_eq!(n.least(i64::MAX), n);
    assert_eq!((&n + 1).exact_div(&n), None);
    assert_eq!((&n * 2 - 1).to_string(), "2*n-1");
}

//! Decoding token by token: its kernels, and caches that grow in place, against the reference.

use hipwright::DType::{self, *};
use hipwright::check::require_close;
use hipwright::exec::{Context, Executable, ParameterMap};
use hipwright::ir::{Builder, Dim, Op, Program, ReduceKind, Symbol, Type, Value};
use hipwright::session::{RunOptions, Session};
use hipwright::target::{Argument, CompileOptions, DeviceTensor, Target};
use hipwright::tensor::Scalar;
use hipwright::{Result, Tensor};

use crate::emulator::on_each;
use crate::gpu_case::{BOTH, Case, NVIDIA, compile, everywhere, sample, tolerance};

#[test]
fn few_rows_stream_through_weights_of_any_shape() {
    everywhere(NVIDIA, || {
        for (dtype, depth, columns, likely) in
            [(F16, 5120, 128, 1), (BF16, 1304, 603, 1), (F16, 1304, 70, 8), (F16, 8, 5, 1)]
        {
            let case = Case { lengths: &[1, 11], expected: Some(likely), ..Case::new() };
            let (b, rows) = (&case.b, Dim::symbol("n"));
            let x = case.input(dtype, [rows.clone(), depth.into()]);
            let residual = case.input(dtype, [rows, columns.into()]);
            let product = b.matmul(x, case.weight(dtype, &[depth, columns]));
            let sum = b.add(b.add(product, case.weight(dtype, &[columns])), residual);
            Case { roundings: 32.0, ..case }.check(&["stream"], vec![sum]);
        }
    });
}

fn attend(b: &Builder, q: Value, shared: [Value; 2], mask: Option<Value>) -> Result<Value> {
    let sharers = b.length(q, 1)?.floor_div(b.length(shared[0], 1)?);
    let mut inputs = vec![q, b.repeat(shared[0], 1, &sharers)?, b.repeat(shared[1], 1, &sharers)?];
    let scores = [&b.shape(q)[..3], &b.shape(shared[0])[2..3]].concat();
    inputs.extend(mask.map(|mask| b.broadcast(mask, &scores)).transpose()?);
    b.instruction(Op::Attention { scale: Scalar::new(0.25_f32), zero_empty_rows: true }, &inputs)
}

/// Two batches, in which `heads` of queries share `shared` heads of `n` keys.
fn check_shared_heads(dtype: DType, [heads, shared, queries, width]: [usize; 4], kinds: &[&str]) {
    // The second step only copies the result out.
    let steps = Some(&["attention", "pointwise"][..]);
    let case = Case { lengths: &[1, 37, 600], roundings: 4.0, steps, ..Case::new() };
    let keys = [2.into(), shared.into(), Dim::symbol("n"), width.into()];
    let q = case.input(dtype, [2, heads, queries, width]);
    let cached = [(); 2].map(|()| case.input(dtype, keys.clone()));
    let mask = case.input(dtype, [2.into(), Dim::ONE, queries.into(), Dim::symbol("n")]);
    let result = attend(&case.b, q, cached, Some(mask));
    case.check(kinds, vec![result]);
}

#[test]
fn shared_heads_are_read_where_they_lie() {
    everywhere(BOTH, || {
        check_shared_heads(F16, [8, 2, 1, 64], &["decode heads=2"]);
        check_shared_heads(BF16, [2, 1, 1, 80], &["decode heads=2"]);
        check_shared_heads(F32, [10, 2, 2, 16], &["decode heads=1 slices=1"]);
        check_shared_heads(F16, [4, 2, 20, 32], &["ma "]);
    });
}

const HEADS: usize = 4;
const SHARED: usize = 2;
const WIDTH: usize = 16;
const HIDDEN: usize = HEADS * WIDTH;

/// A layer of a Llama, with its rotation and its caches written as exporters write them. With
/// `crosses`, each column of its gate meets another column of the other product.
fn decoder(crosses: bool) -> Result<Program> {
    let case = Case::new();
    let (b, [batch, new, past]) = (&case.b, ["batch", "new", "past"].map(Dim::symbol));
    let x = b.parameter("x", Type::new(F16, [batch.clone(), new, HIDDEN.into()]))?;
    let cache = Type::new(F16, [batch, SHARED.into(), past, WIDTH.into()]);
    let pasts = [b.parameter("keys", cache.clone())?, b.parameter("values", cache)?];
    let linear = |x, columns| b.matmul(x, b.mul(case.weight(F16, &[HIDDEN, columns]), 0.125));
    let norm = |x: Value| {
        let wide = b.widen(x)?;
        let spread = b.sqrt(b.add(b.mean(b.mul(wide, wide), &[2]), 1e-5));
        b.mul(b.cast(b.div(wide, spread), F16), case.weight(F16, &[HIDDEN]))
    };
    let normal = norm(x)?;
    let project = |heads| b.move_axis(b.split_axis(linear(normal, heads * WIDTH), 2, heads), 2, 1);
    let turn = |x: Value| {
        let [low, high] = b.chunks(x, 3)?;
        b.add(b.mul(x, 0.5), b.mul(b.concat(&[b.neg(high)?, low], 3), 0.75))
    };
    let keys = b.concat(&[pasts[0], turn(project(SHARED)?)?], 2)?;
    let values = b.concat(&[pasts[1], project(SHARED)?], 2)?;
    let mixed = attend(b, turn(project(HEADS)?)?, [keys, values], None)?;
    let y = b.add(x, linear(b.merge(b.move_axis(mixed, 1, 2), 2..4)?, HIDDEN))?;
    let normal = norm(y)?;
    let gate = linear(normal, 6 * HIDDEN)?;
    let gate = if crosses { b.reverse(gate, 2)? } else { gate };
    let y = b.mul(b.mul(gate, b.sigmoid(gate)), b.mul(linear(normal, 6 * HIDDEN), 0.25))?;
    Ok(case.b.finish(vec![y, keys, values]).into())
}

/// The caches after some tokens, on the GPU and by the reference.
#[derive(Clone)]
struct State([Vec<Argument>; 2]);

impl State {
    fn keys(&self) -> &DeviceTensor {
        self.0[0][0].as_device().unwrap()
    }

    fn check(&self) {
        self.0[0].iter().zip(&self.0[1]).for_each(|(found, expected)| check(found, expected));
    }
}

fn check(found: &Argument, expected: &Argument) {
    let (found, expected) = (found.to_host().unwrap(), expected.to_host().unwrap());
    require_close(&expected, &found, tolerance(F16, 8.0)).unwrap_or_else(|it| panic!("{it}"));
}

struct Decoding {
    contexts: [Context; 2],
    random: fastrand::Rng,
}

impl Decoding {
    fn new() -> Self {
        let program = decoder(false).unwrap();
        let compile =
            |target| Executable::compile(&program, target, &Default::default())?.context();
        let contexts = [Target::Gpu, Target::Ref].map(|target| compile(target).unwrap());
        Self { contexts, random: fastrand::Rng::with_seed(1) }
    }

    fn upload(&self, side: usize, tensor: &Tensor) -> Argument {
        self.contexts[side].executable().backend().upload(tensor).unwrap()
    }

    fn start(&mut self, past: usize) -> State {
        let shape = [2, SHARED, past, WIDTH];
        let caches = [(); 2].map(|()| sample(F16, &shape, 0, &mut self.random));
        State([0, 1].map(|side| caches.iter().map(|it| self.upload(side, it)).collect()))
    }

    /// Feeds tokens, and checks all results.
    fn feed(&mut self, state: &State, tokens: usize) -> State {
        let x = sample(F16, &[2, tokens, HIDDEN], 0, &mut self.random);
        let mut results = [0, 1].map(|side| {
            let values = [self.upload(side, &x)].into_iter().chain(state.0[side].clone());
            let names = ["x", "keys", "values"].map(String::from);
            self.contexts[side]
                .run(&ParameterMap::from_iter(names.into_iter().zip(values)))
                .unwrap()
        });
        check(&results[0].remove(0), &results[1].remove(0));
        let next = State(results);
        next.check();
        next
    }
}

#[test]
fn a_cache_grows_in_place_until_its_room_is_used_up() {
    on_each(BOTH, || {
        let mut decoding = Decoding::new();
        let empty = decoding.start(0);
        let mut state = decoding.feed(&empty, 3);
        let (address, capacity) = (state.keys().address(), state.keys().room().unwrap().capacity);
        for tokens in [1, 1, 1, 1, 2, 1, capacity - 13, 1, 1, 1] {
            state = decoding.feed(&state, tokens);
            assert_eq!(state.keys().address(), address);
        }
        let moved = decoding.feed(&state, 1);
        assert_ne!(moved.keys().address(), address);
        assert_eq!(decoding.feed(&moved, 1).keys().address(), moved.keys().address());
    });
}

#[test]
fn going_on_twice_from_one_cache_changes_neither_branch() {
    on_each(NVIDIA, || {
        let mut decoding = Decoding::new();
        let given = decoding.start(5);
        let stem = decoding.feed(&given, 1);
        let first = decoding.feed(&stem, 1);
        let longer = decoding.feed(&first, 1);
        drop(first);
        let second = decoding.feed(&stem, 1);
        assert_ne!(second.keys().address(), stem.keys().address());
        [&given, &stem, &longer, &second].into_iter().for_each(State::check);

        // A branch that is given up frees its positions.
        drop(longer);
        assert_eq!(decoding.feed(&stem, 2).keys().address(), stem.keys().address());
        // One cache has room, and the other comes dense from the caller.
        let mut mixed = second.clone();
        mixed.0[0][1] = decoding.upload(0, &second.0[0][1].to_host().unwrap());
        decoding.feed(&mixed, 1);
    });
}

#[test]
fn another_program_reads_a_cache_like_any_tensor() {
    on_each(NVIDIA, || {
        let mut decoding = Decoding::new();
        let given = decoding.start(2);
        let cache = decoding.feed(&given, 1).0[0].remove(0);
        let b = Builder::new();
        let x = b.parameter("x", Type::new(F16, [2, SHARED, 3, WIDTH])).unwrap();
        let same = b.neg(b.neg(x)).and_then(|x| b.max(x, f64::NEG_INFINITY)).unwrap();
        let other =
            Executable::compile(&b.finish(vec![same]).into(), Target::Gpu, &Default::default());
        let results = other.unwrap().context().unwrap().run(&[("x".into(), cache.clone())].into());
        check(&results.unwrap()[0], &cache);
    });
}

#[test]
fn a_layer_takes_few_launches_and_copies_no_cache() {
    on_each(NVIDIA, || {
        let mut decoding = Decoding::new();
        let given = decoding.start(2);
        let state = decoding.feed(&given, 1);
        let x = decoding.upload(0, &Tensor::zeros(F16, &[2, 1, HIDDEN]).unwrap());
        let names = ["x", "keys", "values"].map(String::from);
        let arguments = names.into_iter().zip([x].into_iter().chain(state.0[0].clone())).collect();
        let steps = decoding.contexts[0].executable().steps();
        let profile = decoding.contexts[0].profile(&arguments).unwrap();
        let launched = profile.iter().filter(|it| it.bytes > 0).map(|it| &*steps[it.step].name);
        assert_eq!(Vec::from_iter(launched), ["gemm", "pointwise", "attention", "gemm", "gemm"]);
    });
}

/// A cache `[2, SHARED, past, WIDTH]` that is padded to `total` and written from `starts` on, as in
/// GroupQueryAttention. `step` lies between the slots of two updates.
fn insertion(step: i64) -> Result<Program> {
    let (b, [new, past, total]) = (Builder::new(), ["new", "past", "total"].map(Dim::symbol));
    let of_length = |length| Type::new(F16, [2.into(), SHARED.into(), length, WIDTH.into()]);
    let cache = b.parameter("cache", of_length(past.clone()))?;
    let updates = b.neg(b.parameter("updates", of_length(new.clone()))?)?;
    let starts = b.parameter("starts", Type::new(I64, [2, 1, 1]))?;
    b.parameter("mask", Type::new(I64, [total.clone()]))?;
    let shape = &b.shape(updates)[..3];
    let slots = b.broadcast(b.add(starts, b.mul(b.positions(&new, 2, 3), step)), shape)?;
    let padded = b.pad_axis(cache, 2, 0, (total - past).greatest(0))?;
    let inputs = [padded, updates, b.iota(shape, 0)?, b.iota(shape, 1)?, slots];
    let present = b.instruction(Op::Scatter { axis: 0, combine: None }, &inputs)?;
    let sums = b.reduce(ReduceKind::Sum, present, &[2])?;
    Ok(b.finish(vec![present, sums]).into())
}

/// Writes two positions of `cache`, with that as the result's buffer too if `in_place`.
fn insert(
    session: &Session,
    cache: &Argument,
    starts: [i64; 2],
    total: usize,
    in_place: bool,
) -> Result<Argument> {
    let mut arguments = ParameterMap::from([
        ("cache".into(), cache.to_host()?.into()),
        (
            "updates".into(),
            sample(F16, &[2, SHARED, 2, WIDTH], 0, &mut fastrand::Rng::with_seed(starts[0] as u64))
                .into(),
        ),
        ("starts".into(), Tensor::from_slice(&[2, 1, 1], &starts)?.into()),
        ("mask".into(), Tensor::zeros(I64, &[total])?.into()),
    ]);
    let expected = compile(&insertion(1)?, Target::Ref, "").context()?.run(&arguments);
    arguments.insert("cache".into(), cache.clone());
    let mut options =
        RunOptions { results_on_device: true, grows_caches: true, ..Default::default() };
    if in_place {
        options.set_output(0, cache.as_device()?.clone());
    }
    let mut found = session.run(&arguments, &options)?.values;
    found.iter().zip(&expected?).for_each(|(found, expected)| check(found, expected));
    Ok(found.remove(0))
}

#[test]
fn slots_from_data_are_written_in_a_growing_or_a_shared_buffer() {
    on_each(BOTH, || {
        let session = Session::new(compile(&insertion(1).unwrap(), Target::Gpu, ""), 0);
        assert!(!session.executable().to_string().contains("scatter"));
        let address = |cache: &Argument| cache.as_device().unwrap().address();
        let given = sample(F16, &[2, SHARED, 6, WIDTH], 0, &mut fastrand::Rng::with_seed(9));
        let shared = session.executable().backend().upload(&given).unwrap();

        let appended = [([8, 8], 10, true), ([10, 13], 15, true)];
        // A padded batch, and slots that count from the end, point into the past.
        for padded in [[15, 9], [-5, 15]] {
            let mut cache = insert(&session, &shared, [6, 3], 8, false).unwrap();
            let steps = appended.into_iter().chain([(padded, 17, false), ([17, 11], 19, false)]);
            for (starts, total, stays) in steps {
                let before = cache.to_host().unwrap();
                let longer = insert(&session, &cache, starts, total, false).unwrap();
                assert_eq!(address(&longer) == address(&cache), stays);
                assert_eq!(cache.to_host().unwrap(), before);
                cache = longer;
            }
        }
        let cache = insert(&session, &shared, [6, 6], 8, false).unwrap();
        let error = insert(&session, &cache, [8, 9], 10, false).unwrap_err();
        assert!(error.to_string().contains("out of range"), "{error}");
        // Only a caller who asks for it has an argument overwritten.
        insert(&session, &shared, [1, 2], 4, false).unwrap();
        assert_eq!(shared.to_host().unwrap(), given);
        assert_eq!(address(&insert(&session, &shared, [1, 2], 4, true).unwrap()), address(&shared));
        let error = insert(&session, &shared, [1, 5], 4, true).unwrap_err();
        assert!(error.to_string().contains("out of range"), "{error}");
    });
}

#[test]
fn slots_that_may_repeat_stay_a_scatter() {
    on_each(NVIDIA, || {
        assert!(compile(&insertion(0).unwrap(), Target::Gpu, "").to_string().contains("scatter"));
    });
}

#[test]
fn a_product_that_needs_other_columns_of_its_sibling_has_its_own_launch() {
    on_each(NVIDIA, || {
        let (batch, new) = (Symbol::new("batch"), Symbol::new("new"));
        let expected_sizes = [(batch, 1), (new, 1)].into();
        let options = CompileOptions { expected_sizes, ..Default::default() };
        let steps =
            Executable::compile(&decoder(true).unwrap(), Target::Gpu, &options).unwrap().steps();
        assert!(steps.iter().all(|step| step.text.matches("n=384").count() < 2), "{steps:?}");
        assert_eq!(steps.iter().filter(|step| step.text.contains("n=384")).count(), 2);
    });
}

//! Sizes that cost nothing at run time, and the imports that a run asks for.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::*;
use crate::ErrorKind;
use crate::exec::{Context, Executable};
use crate::ir::{Dim, Findings, Op, Pending, ScalarOp, SizeRange, Source};
use crate::onnx::Extent;
use crate::target::Target;

#[derive(Debug)]
struct Counted(Arc<dyn Source>, AtomicUsize);

impl Source for Counted {
    fn import(&self, findings: &Findings) -> Result<Program> {
        self.1.fetch_add(1, Ordering::Relaxed);
        self.0.import(findings)
    }
}

/// A context, and the number of imports that it has asked for.
fn counted(program: Program) -> (Context, impl Fn() -> usize) {
    let source = Arc::new(Counted(program.source.clone().unwrap(), AtomicUsize::new(0)));
    let program = Program { source: Some(source.clone()), ..program };
    let executable = Executable::compile(&program, Target::Cpu, &Default::default()).unwrap();
    (executable.context().unwrap(), move || source.1.load(Ordering::Relaxed))
}

fn run(context: &mut Context, inputs: [(&str, Tensor); 2]) -> Result<Tensor> {
    context.run(&inputs.map(|(name, tensor)| (name.into(), tensor.into())).into())?[0].to_host()
}

fn counting(shape: &[usize]) -> Tensor {
    Tensor::from_fn(shape, |position| position as f32).unwrap()
}

#[test]
fn shape_arithmetic_binds_and_assumes_nothing() {
    let nodes = [
        "shape = Shape x",
        "lengths = Gather shape front",
        "asked = Concat lengths rest",
        "free = Equal asked minus_one",
        "sizes = Where free one asked",
        "split = Reshape x asked",
        "y = Expand split sizes",
    ];
    let mut graph = graph(vec![declared("x", FLOAT, &["n", "m", "12"])], &nodes);
    graph.node[2].attribute.push(AttributeProto {
        name: "axis".into(),
        i: Some(0),
        ..Default::default()
    });
    let constants: [(_, &[_]); 4] =
        [("front", &[0, 1]), ("rest", &[-1, 4]), ("minus_one", &[-1]), ("one", &[1])];
    graph.initializer = constants.map(|(name, values)| integers(name, values)).into();
    let main = import(graph).unwrap().main;
    assert_eq!(
        main.ty(main.outputs()[0]).shape,
        [Dim::symbol("n"), Dim::symbol("m"), 3.into(), 4.into()]
    );
    assert!(
        main.assumptions().is_empty() && main.instructions().all(|(_, it)| !it.op.binds_sizes())
    );
}

#[test]
fn a_shape_from_data_needs_no_second_import() {
    let inputs = vec![declared("x", FLOAT, &["n"]), declared("shape", INT64, &["2"])];
    let (mut context, imports) = counted(import(graph(inputs, &["y = Reshape x shape"])).unwrap());
    for (length, asked, shape) in
        [(6, [2, -1], [2, 3]), (5, [0, 1], [5, 1]), (8, [-1i64, 2], [4, 2])]
    {
        let inputs =
            [("x", counting(&[length])), ("shape", Tensor::from_slice(&[2], &asked).unwrap())];
        assert_eq!(run(&mut context, inputs).unwrap(), counting(&shape));
    }
    assert_eq!(imports(), 0);
}

#[test]
fn a_symbolic_zero_in_a_reshape_copies_where_that_is_valid() {
    let inputs = vec![declared("x", FLOAT, &["a", "b"]), declared("like", FLOAT, &["c", "d"])];
    let program = import(graph(inputs, &["shape = Shape like", "y = Reshape x shape"])).unwrap();
    let (mut context, imports) = counted(program);
    let mut reshaped = |x: [usize; 2], like: [usize; 2]| {
        let y = run(&mut context, [("x", counting(&x)), ("like", counting(&like))]);
        y.unwrap().shape().to_vec()
    };
    assert_eq!(reshaped([2, 6], [3, 4]), [3, 4]);
    assert_eq!(reshaped([0, 6], [0, 4]), [0, 4]);
    // A copy would ask for 3x3 elements of none.
    assert_eq!(reshaped([0, 3], [3, 0]), [3, 0]);
    assert_eq!(imports(), 0);
    assert_eq!(reshaped([2, 6], [0, 6]), [2, 6]);
    assert_eq!(reshaped([0, 3], [0, 0]), [0, 3]);
    assert_eq!(reshaped([5, 0], [0, 0]), [5, 0]);
}

#[test]
fn a_last_element_broadcasts_without_a_variant() {
    let inputs = vec![declared("x", FLOAT, &["n"]), declared("z", FLOAT, &["n"])];
    let mut graph = graph(inputs, &["last = Slice z start end", "y = Sub x last"]);
    graph.initializer = vec![integers("start", &[-1]), integers("end", &[i64::MAX])];
    let (mut context, imports) = counted(import(graph).unwrap());
    let mut centred =
        |n| run(&mut context, [("x", counting(&[n])), ("z", counting(&[n]))]).unwrap();
    assert_eq!(centred(3).as_slice::<f32>().unwrap(), [-2.0, -1.0, 0.0]);
    assert_eq!(centred(1).as_slice::<f32>().unwrap(), [0.0]);
    assert_eq!(imports(), 0);
    assert!(centred(0).is_empty());
}

#[test]
fn axes_from_data_are_compiled_once_each() {
    let inputs = vec![declared("x", FLOAT, &["n"]), declared("axes", INT64, &["1"])];
    let program = import(graph(inputs, &["y = Unsqueeze x axes"])).unwrap();
    assert_eq!(program.pending, Some(Pending::Answer));
    let (mut context, imports) = counted(program);
    for length in 0..6 {
        for (axis, shape) in [(0i64, [1, length]), (1, [length, 1])] {
            let inputs =
                [("x", counting(&[length])), ("axes", Tensor::from_slice(&[1], &[axis]).unwrap())];
            assert_eq!(run(&mut context, inputs).unwrap(), counting(&shape));
        }
    }
    assert_eq!(imports(), 2);
}

#[test]
fn a_failed_assumption_gets_a_variant_from_a_bounded_cache() {
    let inputs = vec![declared("x", FLOAT, &["n"]), declared("z", FLOAT, &["m"])];
    let (mut context, imports) = counted(import(graph(inputs, &["y = Add x z"])).unwrap());
    let mut add = |n, m| run(&mut context, [("x", counting(&[n])), ("z", counting(&[m]))]);
    assert_eq!(add(3, 3).unwrap().as_slice::<f32>().unwrap(), [0.0, 2.0, 4.0]);
    assert_eq!(imports(), 0);
    for n in (2..22).chain([21, 20]) {
        assert_eq!(add(n, 1).unwrap(), counting(&[n]));
    }
    assert_eq!(imports(), 20, "the latest variants are kept");
    add(2, 1).unwrap();
    assert_eq!(imports(), 21, "the earliest is gone");

    let error = add(2, 3).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::SizeMismatch);
    assert!(
        error.to_string().contains("Add \"y\": the shapes [2] and [3] do not broadcast"),
        "{error}"
    );
}

#[test]
fn each_input_keeps_its_own_range_in_variants_too() {
    let inputs = vec![declared("x", FLOAT, &["n"]), declared("z", FLOAT, &["n"])];
    let up_to = |max| vec![Extent::Range(SizeRange { min: 1, max, optimals: Vec::new() })];
    let input_dims = [("x".into(), up_to(8)), ("z".into(), up_to(2))].into();
    let options = ImportOptions { input_dims, ..ImportOptions::default() };
    let program = parse(model(graph(inputs, &["y = Add x z"])).encode_to_vec(), &options);
    let (mut context, _) = counted(program.unwrap());
    let mut add = |n, m| run(&mut context, [("x", counting(&[n])), ("z", counting(&[m]))]);
    assert_eq!(add(8, 1).unwrap(), counting(&[8]));
    assert!(add(9, 1).unwrap_err().to_string().contains("range of 1 to 8"));
    assert!(add(3, 3).unwrap_err().to_string().contains("range of 1 to 2"));
}

#[test]
fn only_a_true_log_softmax_is_rewritten() {
    let keeps_log = |shift: &str| {
        let inputs = vec![declared("x", FLOAT, &["4"]), declared("z", FLOAT, &["4"])];
        let nodes = [shift, "s = Sub x m", "e = Exp s", "t = ReduceSum e", "y = Log t"];
        let main = import(graph(inputs, &nodes)).unwrap().main;
        main.instructions().any(|(_, it)| it.op == Op::Pointwise(ScalarOp::Log))
    };
    assert!(!keeps_log("m = ReduceMax x"));
    assert!(keeps_log("m = ReduceMax z") && keeps_log("m = ReduceMin x"));
}

//! Seeded damage to valid models: import may refuse them, but may not panic.

use std::panic::catch_unwind;
use std::path::{Path, PathBuf};
use std::{env, fs};

use super::*;
use crate::ErrorKind;

const NUMBERS: [i64; 12] = [0, 1, 2, 3, 5, -1, -2, -7, 1 << 20, (1 << 31) - 1, i64::MAX, i64::MIN];

fn damage(graph: &mut GraphProto, rng: &mut fastrand::Rng) {
    let number = NUMBERS[rng.usize(..NUMBERS.len())];
    let names: Vec<_> = graph.input.iter().map(|input| input.name.clone()).collect();
    let chosen = rng.choice(&mut graph.node).expect("the graph has nodes");
    let shape = rng.choice(&mut graph.input).and_then(|input| input.r#type.tensor_type.as_mut());
    match (rng.u8(..10), shape) {
        (0, _) => chosen.input.truncate(rng.usize(..3)),
        (1, _) => rng.shuffle(&mut chosen.input),
        (2, _) => chosen.attribute.truncate(rng.usize(..3)),
        (3, _) => chosen.op_type = rng.choice(crate::onnx::operators()).unwrap().into(),
        (4, Some(ty)) => ty.elem_type = rng.i32(1..29),
        (5, Some(TensorTypeProto { shape: Some(shape), .. })) => {
            shape.dim.resize(
                rng.usize(..6),
                DimensionProto { dim_value: Some(2), ..Default::default() },
            );
        }
        (6, Some(TensorTypeProto { shape: Some(shape), .. })) => {
            rng.choice(&mut shape.dim).into_iter().for_each(|dim| dim.dim_value = Some(number));
        }
        (7, _) => {
            let values: Vec<_> =
                (0..rng.usize(..5)).map(|_| NUMBERS[rng.usize(..NUMBERS.len())]).collect();
            graph.initializer.extend(rng.choice(&names).map(|name| integers(name, &values)));
        }
        _ => {
            let Some(attribute) = rng.choice(&mut chosen.attribute) else { return };
            attribute.i = Some(number);
            attribute.ints.truncate(rng.usize(..8));
            rng.choice(&mut attribute.ints).into_iter().for_each(|entry| *entry = number);
            attribute
                .g
                .iter_mut()
                .filter(|inner| !inner.node.is_empty())
                .for_each(|inner| damage(inner, rng));
        }
    }
}

/// The regression cases, and ONNX's node cases where they have been set up.
fn models() -> Vec<PathBuf> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let node_cases =
        env::var_os("HIPWRIGHT_NODE_CASES").map_or(root.join(".tools/node"), PathBuf::from);
    let folders = [root.join("tests/cases"), node_cases]
        .into_iter()
        .filter_map(|folder| fs::read_dir(folder).ok());
    let mut models: Vec<_> =
        folders.flatten().map(|case| case.unwrap().path().join("model.onnx")).collect();
    models.retain(|model| model.exists() && !model.to_string_lossy().contains("expanded"));
    models.sort();
    models
}

#[test]
fn damaged_models_never_panic() {
    let rounds = env::var("HIPWRIGHT_DAMAGE_ROUNDS").map_or(10, |rounds| rounds.parse().unwrap());
    let mut failures = Vec::new();
    for (position, path) in models().iter().enumerate() {
        let valid = ModelProto::decode(&fs::read(path).unwrap()[..]).unwrap();
        for round in 0..rounds {
            let (mut model, mut rng) =
                (valid.clone(), fastrand::Rng::with_seed((round << 32) + position as u64));
            (0..rng.u8(1..4)).for_each(|_| damage(model.graph.as_mut().unwrap(), &mut rng));
            let bytes = model.encode_to_vec();
            let outcome = catch_unwind(|| {
                parse(bytes, &ImportOptions::default()).err().map(|error| error.kind())
            });
            if matches!(outcome, Err(_) | Ok(Some(ErrorKind::Internal))) {
                failures.push(format!("{} in round {round}", path.display()));
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

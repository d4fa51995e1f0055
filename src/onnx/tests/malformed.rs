//! Each fault of a model is refused with its cause and its place.

use std::fs;

use super::*;
use crate::ErrorKind;
use crate::onnx::load;

#[track_caller]
fn assert_refused(outcome: Result<Program>, parts: &[&str]) {
    let error = outcome.expect_err("the model is malformed");
    assert_ne!(error.kind(), ErrorKind::Internal);
    for part in parts {
        assert!(error.to_string().contains(part), "{part:?} is not in: {error}");
    }
}

fn on_vector(nodes: &[&str]) -> GraphProto {
    graph(vec![declared("x", FLOAT, &["4"])], nodes)
}

#[test]
fn other_files_are_named() {
    let files: [(&[u8], &str); 6] = [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html></html>", "web page"),
        (b"PK\x03\x04\0\0\x08\x08", "PyTorch checkpoint"),
        (b"\x10\0\0\0\0\0\0\0{\"a\":{}}", "safetensors"),
        (b"just some words", "not a valid ONNX model"),
    ];
    for (bytes, cause) in files {
        assert_refused(parse(bytes, &ImportOptions::default()), &[cause]);
    }
}

#[test]
fn a_model_is_refused_wherever_it_is_cut_off() {
    let bytes = model(on_vector(&["y = Relu x"])).encode_to_vec();
    for length in 0..bytes.len() {
        assert_refused(parse(bytes[..length].to_vec(), &ImportOptions::default()), &[]);
    }
    assert_refused(parse(bytes[..20].to_vec(), &ImportOptions::default()), &["cut off after 20"]);
}

#[test]
fn faults_of_the_graph_name_their_node() {
    let cases: [(&[&str], &[&str]); 6] = [
        (&["a = Add x y", "y = Relu a"], &["cycle", "Add \"a\""]),
        (&["y = Add x ghost"], &["Add \"y\"", "\"ghost\" is not defined"]),
        (&["z = Relu x"], &["graph output", "\"y\" is not defined"]),
        (&["y = Relu x", "y = Neg x"], &["Neg \"y\"", "defined twice"]),
        (&["y = Add x"], &["Add \"y\"", "input 1"]),
        (&["a = Frobnicate x", "b = Quux a", "y = Frobnicate b"], &["operators: Frobnicate, Quux"]),
    ];
    for (nodes, parts) in cases {
        assert_refused(import(on_vector(nodes)), parts);
    }
    let inputs = vec![declared("x", FLOAT, &["4"]), declared("w", FLOAT, &["3"])];
    assert_refused(import(graph(inputs, &["y = Add x w"])), &["Add \"y\"", "[4] and [3]"]);
}

#[test]
fn impossible_sizes_and_types_are_refused() {
    let with = |shape: &[i64], nodes: &[&str]| {
        import(GraphProto { initializer: vec![integers("s", shape)], ..on_vector(nodes) })
    };
    let fill = ["t = ConstantOfShape s", "y = ReduceSum t"];
    assert_refused(with(&[1 << 20, 1 << 20], &fill), &["ConstantOfShape \"t\"", "256 GiB"]);
    assert_refused(with(&[-1, -1], &["y = Reshape x s"]), &["Reshape \"y\"", "one -1"]);
    assert_refused(with(&[3, -1], &["y = Reshape x s"]), &["cannot reshape [4] to [3, -1]"]);
    let output = vec![declared("y", INT64, &["4"])];
    assert_refused(
        import(GraphProto { output, ..on_vector(&["y = Relu x"]) }),
        &["declared as int64"],
    );
}

#[test]
fn nodes_may_come_in_any_order() {
    let program = import(on_vector(&["y = Add b a", "b = Neg a", "a = Exp x"])).unwrap();
    let names: Vec<_> = program.main.instructions().map(|(_, it)| it.op.name()).skip(1).collect();
    assert_eq!(names, ["exp", "neg", "add"]);
}

#[test]
fn data_must_agree_with_its_shape() {
    for (dims, cause) in
        [(vec![3], "needs 24"), (vec![-2], "negative"), (vec![1 << 40; 2], "has 16 bytes")]
    {
        let initializer = vec![TensorProto { dims, ..integers("w", &[1, 2]) }];
        let outcome = import(GraphProto { initializer, ..on_vector(&["y = Gather x w"]) });
        assert_refused(outcome, &["initializer \"w\"", cause]);
    }
}

#[test]
fn external_data_must_be_whole_and_inside_the_folder() {
    let root = tempfile::tempdir().unwrap();
    let (folder, outside) = (root.path().join("model"), root.path().join("outside"));
    fs::create_dir(&folder).unwrap();
    for (path, length) in
        [(outside.clone(), 16), (folder.join("whole"), 16), (folder.join("short"), 15)]
    {
        fs::write(path, vec![0; length]).unwrap();
    }
    let with_data_at = |location: &str| {
        let external_data =
            vec![EntryProto { key: "location".into(), value: location.to_owned().into() }];
        let weights = TensorProto {
            data_location: 1,
            external_data,
            raw_data: None,
            ..integers("w", &[0, 0])
        };
        let graph = GraphProto { initializer: vec![weights], ..on_vector(&["y = Gather x w"]) };
        fs::write(folder.join("model.onnx"), model(graph).encode_to_vec()).unwrap();
        load(&folder.join("model.onnx"), &ImportOptions::default())
    };
    with_data_at("./whole").unwrap();
    assert_refused(with_data_at("absent"), &["initializer \"w\"", "absent", "cannot be read"]);
    assert_refused(with_data_at("short"), &["too short", "15 bytes"]);
    assert_refused(with_data_at("../outside"), &["outside the model's folder"]);
    assert_refused(with_data_at(outside.to_str().unwrap()), &["outside the model's folder"]);
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink(&outside, folder.join("link")).unwrap();
        assert_refused(with_data_at("link"), &["outside the model's folder"]);
    }
}

#[test]
fn nesting_has_a_limit() {
    let nested = |depth: usize| {
        let branch = |name: &str, graph| AttributeProto {
            name: name.into(),
            g: Some(Box::new(graph)),
            ..Default::default()
        };
        let leaf = graph(Vec::new(), &["y = Neg x"]);
        let wrap = |inner, _| {
            let attribute = vec![branch("then_branch", inner), branch("else_branch", leaf.clone())];
            GraphProto { node: vec![NodeProto { attribute, ..node("y = If c") }], ..leaf.clone() }
        };
        let input = vec![declared("x", FLOAT, &["4"]), declared("c", BOOL, &[])];
        import(GraphProto { input, ..(0..depth).fold(leaf.clone(), wrap) })
    };
    nested(30).unwrap();
    assert_refused(nested(31), &["limit of 30"]);
    assert_refused(nested(200), &["limit of 30"]);
}

#[test]
fn functions_cannot_recurse_or_explode() {
    let calling = |name: String, callee: String| FunctionProto {
        name,
        input: vec!["x".into()],
        output: vec!["y".into()],
        node: ["a = _ x", "b = _ a", "y = _ b"]
            .map(|text| node(&text.replace('_', &callee)))
            .into(),
        ..Default::default()
    };
    let with = |functions| {
        let model = ModelProto { functions, ..model(on_vector(&["y = f0 x"])) };
        parse(model.encode_to_vec(), &ImportOptions::default())
    };
    assert_refused(with(vec![calling("f0".into(), "f0".into())]), &["calls itself"]);
    let chain = (0..25).map(|level| calling(format!("f{level}"), format!("f{}", level + 1)));
    let last = calling("f25".into(), "Neg".into());
    assert_refused(with(chain.chain([last]).collect()), &["limit of 2000000 nodes"]);
}

#[test]
fn options_must_name_what_the_model_has() {
    let bytes = model(graph(vec![declared("x", FLOAT, &["n"])], &["y = Relu x"])).encode_to_vec();
    let dim_params = [("m".into(), crate::onnx::Extent::Fixed(2))].into();
    let options = ImportOptions { dim_params, ..ImportOptions::default() };
    assert_refused(parse(bytes, &options), &["\"m\"", "[\"n\"]"]);
}

#[test]
fn nodes_bind_to_the_highest_operator_set_and_need_one() {
    let import = |sets: &[(&str, i64)]| {
        let graph = graph(vec![declared("x", FLOAT, &["1", "2", "2"])], &["y = Softmax x"]);
        let set = |&(domain, version): &(&str, i64)| OperatorSetIdProto {
            domain: domain.into(),
            version,
        };
        let model = ModelProto { opset_import: sets.iter().map(set).collect(), ..model(graph) };
        parse(model.encode_to_vec(), &Default::default())
    };
    let (program, zeros) =
        (import(&[("ai.onnx", 13), ("", 11)]).unwrap(), Tensor::from_fn(&[1, 2, 2], |_| 0f32));
    let y = crate::exec::run_once(&program, crate::target::Target::Ref, &[zeros.unwrap()]).unwrap();
    assert_eq!(y[0].get(0).to_f64(), 0.5, "opset 11 takes both of the last axes");
    assert!(import(&[("com.microsoft", 1)]).unwrap_err().to_string().contains("no version"));
}

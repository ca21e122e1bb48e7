//! ONNX models as exporters write them: with external data, with functions, and with what the
//! engine lacks.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use opweave::{Config, Engine, ErrorKind, Graph, Predictor, Result, Tensor, Tensors};
use opweave_tests::onnx::*;
use tempfile::tempdir;

fn plan(path: &Path) -> Result<Predictor> {
    Engine::new(Config::default())?.predictor(Graph::load(path)?)
}

/// Runs a model whose input `x`, if it has one, is `[-2, 4]`.
fn run_in(folder: &impl AsRef<Path>, model: &Message) -> Result<Tensors> {
    let predictor = plan(&model.save(folder))?;
    predictor.run(predictor.inputs().iter().map(|_| ("x", vec![-2.0_f32, 4.0].into())))
}

fn run(model: &Message) -> Result<Tensors> {
    let folder = tempdir().unwrap();
    run_in(&folder, model)
}

fn floats(outputs: &Tensors) -> Vec<&[f32]> {
    outputs.iter().map(|(_, tensor)| tensor.data().unwrap()).collect()
}

#[track_caller]
fn assert_refused(result: Result<Tensors>, expected: &str) {
    let error = result.expect_err(expected);
    assert!(error.to_string().contains(expected), "`{error}` does not say `{expected}`");
}

/// A model that returns one tensor, named `w`.
fn returning(tensor: Message) -> Message {
    model(graph([], [tensor], [], "w"))
}

#[test]
fn large_tensors_are_read_wherever_and_however_they_are_stored() {
    let (count, bytes) = (700_001, counting(700_001));
    let empty = |name| tensor(name, F32, &[count]);
    let constant = |line| node(line).attr("value", attr::tensor(weights("", &[count])));
    let initializers = [
        weights("raw", &[count]).with(12, "a field after the elements"),
        empty("packed").with(4, bytes.clone()),
        empty("pieces").with(4, bytes[..4000].to_vec()).with(4, bytes[4000..].to_vec()),
    ];
    let nodes = [constant("node = Constant()"), node("called = my.F()")];
    let model = model(graph([], initializers, nodes, "raw,packed,pieces,node,called"));
    let outputs = run(&model.with(25, function("y = my.F()", [constant("y = Constant()")])));
    assert!(outputs.unwrap().iter().all(|(_, tensor)| tensor.bytes().unwrap() == bytes));

    let flags = run(&returning(tensor("w", 9, &[2000]).with(9, vec![7_u8; 2000]))).unwrap();
    assert_eq!(flags["w"].bytes().unwrap(), [1; 2000]);
    let mistyped = returning(tensor("w", 6, &[1000]).with(4, counting(1000)));
    assert_refused(run(&mistyped), "its elements are f32, not i32");
}

#[test]
fn external_data_is_read_from_its_offset_and_shared_by_tied_weights() {
    let folder = tempdir().unwrap();
    fs::create_dir(folder.path().join("data")).unwrap();
    fs::write(folder.path().join("data/w.bin"), counting(6)).unwrap();
    symlink("data/w.bin", folder.path().join("link")).unwrap();
    let initializers = [
        external("a", &[2], "location=./data/w.bin"),
        external("b", &[3], "location=data/w.bin offset=12 length=12"),
        external("tied", &[3, 1], "offset=12 location=link"),
    ];
    let inner = attr::tensor(external("", &[], "location=link offset=8"));
    let nodes = [node("c = Constant()").attr("value", inner)];
    let outputs = run_in(&folder, &model(graph([], initializers, nodes, "a,b,tied,c"))).unwrap();
    let found = floats(&outputs);
    assert_eq!(found, [&[0.0, 1.0][..], &[3.0, 4.0, 5.0], &[3.0, 4.0, 5.0], &[2.0]]);
    assert_eq!((found[1].as_ptr(), outputs["tied"].shape()), (found[2].as_ptr(), &[3, 1][..]));
}

#[test]
fn external_data_stays_in_the_folder_and_in_its_file() {
    let root = tempdir().unwrap();
    let (folder, outside) = (root.path().join("model"), root.path().join("model.bin"));
    fs::create_dir_all(folder.join("sub")).unwrap();
    for file in [&outside, &folder.join("w.bin")] {
        fs::write(file, counting(4)).unwrap();
    }
    symlink("../model.bin", folder.join("link")).unwrap();
    symlink("..", folder.join("up")).unwrap();
    for (size, entries, expected) in [
        (4, &*format!("location={}", outside.display()), "must be a relative path"),
        (4, "location=../model.bin", "`w`: external data `../model.bin`: it must be a relative"),
        (4, "location=sub/../../model.bin", "must be a relative path"),
        (4, "location=link", "a link leads out"),
        (4, "location=up/model.bin", "a link leads out"),
        (4, "location=sub", "not a regular file"),
        (4, "location=absent.bin", "`absent.bin`: No such file"),
        (4, "offset=0", "has no location"),
        (4, "location=w.bin offset=-4", "`-4` cannot be its offset"),
        (4, "location=w.bin length=12", "takes 16 bytes, not 12"),
        (4, "location=w.bin offset=4", "16 bytes from byte 4 on do not fit the file, which has 16"),
        (4, "location=w.bin offset=18446744073709551615", "do not fit the file"),
        (1 << 40, "location=w.bin", "do not fit the file"),
    ] {
        assert_refused(run_in(&folder, &returning(external("w", &[size], entries))), expected);
    }
    let overlapping =
        [external("w", &[4], "location=w.bin"), external("v", &[3], "location=w.bin offset=4")];
    assert_refused(run_in(&folder, &model(graph([], overlapping, [], "w"))), "the tensors overlap");
}

#[test]
fn a_snapshot_of_the_hubs_cache_may_link_to_its_own_blobs_only() {
    let cache = tempdir().unwrap();
    let folder = cache.path().join("models--me--a/snapshots/1234/onnx");
    fs::create_dir_all(&folder).unwrap();
    for repository in ["a", "b"] {
        let blobs = cache.path().join(format!("models--me--{repository}/blobs"));
        fs::create_dir_all(&blobs).unwrap();
        fs::write(blobs.join("etag"), counting(2)).unwrap();
        symlink(blobs.join("etag"), folder.join(repository)).unwrap();
    }
    let run = |entries| run_in(&folder, &returning(external("w", &[2], entries)));
    assert_eq!(floats(&run("location=a").unwrap()), [[0.0, 1.0]]);
    assert_refused(run("location=b"), "a link leads out");
}

fn calling<const N: usize>(nodes: [Message; N], outputs: &str, functions: Vec<Message>) -> Message {
    model(graph([value("x", F32, "2")], [], nodes, outputs)).with_all(25, functions)
}

#[test]
fn functions_nest_and_take_attributes_from_their_calls_or_their_defaults() {
    let leaky = node("y = LeakyRelu(x)").attr("alpha", attr::reference("slope"));
    let inner = function("y = my.Leaky(x)", [leaky]).with(11, attr::float(0.5).with(1, "slope"));
    let body = [
        node("t = my.Leaky(x)").attr("slope", attr::reference("a")),
        node("k = Constant()").attr("value_float", attr::reference("times")),
        node("y = Mul(t,k)"),
    ];
    // The calls have one name, and the graph has a `t` of its own.
    let call = |line| node(line).with(3, "call").attr("times", attr::float(10.0));
    let nodes = [call("t = my.Outer(x)").attr("a", attr::float(3.0)), call("y = my.Outer(t)")];
    let model = calling(nodes, "t,y", vec![function("y = my.Outer(x)", body), inner]);
    assert_eq!(floats(&run(&model).unwrap()), [[-60.0, 40.0], [-300.0, 400.0]]);
}

#[test]
fn a_call_chooses_an_overload_and_each_has_its_own_opsets() {
    // Only before opset 11 does Clip have attributes.
    let old = function("y = my.F(x)", [node("y = Clip(x)").attr("max", attr::float(1.0))]);
    let functions = vec![
        function("y = my.F(x)", [node("y = Neg(x)")]),
        old.with(13, "old").with(9, opset("", 10)),
    ];
    let model =
        calling([node("a = my.F(x)"), node("b = my.F(x)").with(8, "old")], "a,b", functions);
    assert_eq!(floats(&run(&model).unwrap()), [[2.0, -4.0], [-2.0, 1.0]]);
}

#[test]
fn a_call_may_omit_inputs_and_outputs_and_a_function_may_repeat_them() {
    let body = [node("clipped = Clip(x,low,high)"), node("negated = Neg(clipped)")];
    let clip = function("clipped,negated,x,negated = my.F(x,low,high)", body);
    let zero = node("zero = Constant()").attr("value_float", attr::float(0.0));
    let nodes = [zero, node("a = my.F(x,zero)"), node(",,b,c = my.F(x,,zero)")];
    let outputs = run(&calling(nodes, "a,b,c", vec![clip])).unwrap();
    assert_eq!(floats(&outputs), [[0.0, 4.0], [-2.0, 4.0], [2.0, 0.0]]);
}

#[test]
fn what_is_wrong_with_a_function_is_named() {
    let f = |line| function("y = my.F(a)", [node(line)]);
    let g = function("y = my.G(a)", [node("y = my.F(a)")]);
    let stray = node("y = Elu(x)").attr("alpha", attr::reference("a"));
    for (call, functions, expected) in [
        (node("y = my.F(x)"), vec![f("y = my.G(a)"), g], "function `F` calls itself"),
        (node("y = my.F(x)"), vec![f("y = Neg(a)"); 2], "function `F` is defined twice"),
        (node("y = my.F(x,x)"), vec![f("y = Neg(a)")], "node `y` has 2 inputs, but `F` has 1"),
        (node("y,z = my.F(x)"), vec![f("y = Neg(a)")], "has 2 outputs"),
        (node("y = my.F()"), vec![f("y = Neg(a)")], "node `y/y` (Neg): input `X` is missing"),
        (node("y = my.F(x)"), vec![f("y = Neg(x)")], "is named `x of call 1`"),
        (stray, vec![], "node `y`: attribute `alpha` refers to a function's"),
    ] {
        assert_refused(run(&calling([call], "y", functions)), expected);
    }
}

#[test]
fn one_refusal_names_all_that_is_not_supported() {
    let body = |line| attr::graph(graph([], [], [node(line)], "z"));
    let inner = node("z = Loop(x)").attr("body", body("z = my.InLoop(x)"));
    let branches = node("a = If(x)").attr("then_branch", attr::graph(graph([], [], [inner], "z")));
    let nodes = [
        branches.attr("else_branch", body("z = Oracle(x)")),
        node("b = my.Called(a)"),
        node("y = Search(b,w,s)").attr("body", body("z = Deep(x)")),
    ];
    let opaque = Message::default().with(2, Message::default().with(7, Message::default()));
    let inputs = [value("x", F32, "2"), opaque.with(1, "s")];
    let functions =
        [("InLoop", "y = Alpha(x)"), ("Called", "y = Beta(x)"), ("Unused", "y = Gamma(x)")]
            .map(|(name, line)| function(&format!("y = my.{name}(x)"), [node(line)]));
    let model = model(graph(inputs, [tensor("w", 14, &[0])], nodes, "y")).with_all(25, functions);
    let error = run(&model).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert_eq!(
        error.to_string(),
        "unknown operators `Alpha`, `Beta`, `Deep`, `Oracle`, `Search`; \
         initializer `w`: element type complex64 is not supported; \
         input `s`: opaque values are not supported"
    );
}

#[test]
fn a_predictor_tells_its_outputs() {
    let nodes = [node("y = MatMul(x,w)"), node("at = NonZero(y)")];
    let model = model(graph([value("x", F32, "batch,2")], [weights("w", &[2, 3])], nodes, "y,at"));
    let predictor = plan(&model.save(tempdir().as_ref().unwrap())).unwrap();
    let outputs = predictor.outputs().iter().map(|output| format!("{}: {output}", output.name));
    assert_eq!(outputs.collect::<Vec<_>>(), ["y: f32 [batch, 3]", "at: i64 [2, ?]"]);
}

fn adding(inputs: [Message; 2], initializers: Vec<Message>, outputs: &str) -> Message {
    model(graph(inputs, initializers, [node("y = Add(x,w)")], outputs))
}

#[test]
fn sizes_of_one_name_may_differ() {
    let inputs = ["x", "w"].map(|name| value(name, F32, "sequence"));
    let nodes = [
        node("y = Concat(x,w)").attr("axis", attr::int(0)),
        node("n = Shape(w)"),
        node("z = Reshape(x,n)"),
    ];
    let folder = tempdir().unwrap();
    let run = |outputs| {
        let model = model(graph(inputs.clone(), [], nodes.clone(), outputs));
        plan(&model.save(&folder))?.run([("x", vec![1_f32].into()), ("w", vec![2_f32, 3.0].into())])
    };
    assert_eq!(floats(&run("y").unwrap()), [[1.0, 2.0, 3.0]]);
    assert_refused(run("z"), "cannot reshape [1] to [2]");
}

#[test]
fn an_input_with_an_initializer_is_optional() {
    let (folder, inputs) = (tempdir().unwrap(), ["x", "w"].map(|name| value(name, F32, "2")));
    let path = adding(inputs, vec![weights("w", &[2])], "y").with(1, 4).save(&folder);
    let (x, w) = (("x", vec![10_f32, 10.0].into()), ("w", vec![5_f32, 6.0].into()));
    let predictor = plan(&path).unwrap();
    assert_eq!(predictor.inputs().len(), 1);
    for _ in 0..2 {
        assert_eq!(floats(&predictor.run([x.clone()]).unwrap()), [[10.0, 11.0]]);
        assert_eq!(floats(&predictor.clone().run([x.clone(), w.clone()]).unwrap()), [[15.0, 16.0]]);
    }
    assert_refused(predictor.run([x.clone(), ("w", vec![1_f32].into())]), "must be f32 [2]");

    let pipeline = folder.path().join("pipeline.toml");
    let node = format!("{{ model = {path:?}, inputs = {{ x = 'x', w = 'x' }} }}");
    fs::write(
        &pipeline,
        format!("version = 1\ninputs.x.type = 'f32'\noutputs.y = 'm'\nnodes.m = {node}"),
    )
    .unwrap();
    assert_eq!(floats(&plan(&pipeline).unwrap().run([x]).unwrap()), [[20.0, 20.0]]);
}

#[test]
fn an_output_may_be_listed_twice() {
    let inputs = ["x", "w"].map(|name| value(name, F32, "2"));
    assert_eq!(
        floats(&run(&adding(inputs, vec![weights("w", &[2])], "y,y")).unwrap()),
        [[-2.0, 5.0]]
    );
}

#[test]
fn an_opset_that_is_too_new_is_refused() {
    let graph = graph([value("x", F32, "2")], [], [node("y = Relu(x)")], "y");
    let run = |version| run(&Message::default().with(7, graph.clone()).with(8, opset("", version)));
    assert_eq!(floats(&run(29).unwrap()), [[0.0, 4.0]]);
    assert_refused(run(30), "opset 30, which is too new");
}

#[test]
fn sparse_constants_are_made_dense() {
    let with = |indices: Message, shape: &[i64]| {
        let values = tensor("w", F32, &[2]).with_all(4, [5_f32, 7.0]);
        let sparse =
            Message::default().with(1, values).with(2, indices).with_all(3, shape.to_vec());
        run(&model(graph([], [], [], "w").with(15, sparse)))
    };
    let dense = Tensor::new(&[2, 2], vec![0_f32, 5.0, 7.0, 0.0]).unwrap();
    assert_eq!(with(integers("", &[1, 2]), &[2, 2]).unwrap()["w"], dense);
    assert_eq!(
        with(tensor("", I64, &[2, 2]).with_all(7, [0, 1, 1, 0]), &[2, 2]).unwrap()["w"],
        dense
    );
    assert_refused(with(integers("", &[1, 4]), &[2, 2]), "the index [4] is out of range");
    assert_refused(with(integers("", &[1]), &[2, 2]), "do not suit its values");
    assert_refused(with(integers("", &[1, 2]), &[1 << 40]), "the limit of 2 GiB");
}

#[test]
fn a_function_cannot_multiply_an_attribute_through_a_subgraph() {
    let uses =
        (0..10_000).map(|at| node(&format!("z{at} = Neg(x)")).attr("list", attr::reference("a")));
    let branches = node("y = If(x)").attr("then_branch", attr::graph(graph([], [], uses, "z0")));
    let call = node("y = my.F(x)").attr("a", attr::ints(&[0; 100_000]));
    let model = calling([call], "y", vec![function("y = my.F(x)", [branches])]);
    assert_refused(run(&model), "limit of 1 GiB");
}

#[test]
fn a_model_that_onnx_runtime_laid_out_for_one_processor_is_told_apart() {
    let error = run(&calling([node("y = com.microsoft.nchwc.ReorderInput(x)")], "y", vec![]));
    assert!(error.unwrap_err().message().contains("use the original model"));
}

//! Small files that are made to ask for much.

use std::fs;
use std::path::Path;

use opweave::{Config, Engine, Graph, Result};
use opweave_tests::counting::resident;
use opweave_tests::onnx::*;

use crate::fuzz::try_data;
use crate::samples::{NPY_HEADERS, npy, safetensors};
use crate::{MOST_BYTES, engine, survive, try_graph};

/// Writes the files, and checks how the last one is refused.
#[track_caller]
fn assert_refused(files: &[(String, Vec<u8>)], expected: &str) {
    let (engine, folder) = (engine(), tempfile::tempdir().unwrap());
    files.iter().for_each(|(name, content)| fs::write(folder.path().join(name), content).unwrap());
    let name = &files[files.len() - 1].0;
    let is_graph = name.ends_with(".onnx") || name.ends_with(".toml");
    let read: fn(&Engine, &Path) -> Result<()> = if is_graph { try_graph } else { try_data };
    let error = survive(expected, || read(&engine, &folder.path().join(name))).expect_err(expected);
    assert!(error.to_string().contains(expected), "`{error:.500}` does not say `{expected}`");
}

#[track_caller]
fn assert_model_refused(model: Message, expected: &str) {
    assert_refused(&[("model.onnx".into(), model.encode())], expected);
}

/// A model from `x` to `y`.
fn plain(initializers: Vec<Message>, nodes: Vec<Message>) -> Message {
    model(graph([value("x", F32, "2")], initializers, nodes, "y"))
}

/// A model that calls the last of a tower of functions, each of which calls the one before.
fn tower(height: usize, calls: usize, bottom: Message) -> Message {
    let level = |at: usize| {
        let call = |n| node(&format!("v{} = my.F{}(v{n})", n + 1, at - 1));
        function(&format!("v{calls} = my.F{at}(v0)"), (0..calls).map(call))
    };
    let model = plain(vec![], vec![node(&format!("y = my.F{}(x)", height - 1))]);
    model.with(25, function("y = my.F0(x)", [bottom])).with_all(25, (1..height).map(level))
}

#[test]
fn functions_cannot_nest_or_multiply_without_bound() {
    let (neg, folder) = (node("y = Neg(x)"), tempfile::tempdir().unwrap());
    survive("256 levels", || try_graph(&engine(), &tower(256, 1, neg.clone()).save(&folder)))
        .unwrap();
    assert_model_refused(tower(257, 1, neg.clone()), "deeper than the limit of 256");
    assert_model_refused(tower(10_000, 1, neg.clone()), "deeper than the limit of 256");
    assert_model_refused(tower(100, 2, neg.clone()), "limit of 1000000 nodes");
    let long_list = neg.attr("list", attr::ints(&[0; 10_000]));
    assert_model_refused(tower(15, 2, long_list), "limit of 1 GiB");
}

#[test]
fn subgraphs_cannot_nest_without_bound() {
    // From the inside out: a graph's node, its attribute, and the graph in that.
    let (mut prefixes, mut length) = (Vec::new(), 0);
    let fields = [
        (6, attr::int(0).with(20, 5).with(1, "g")),
        (5, node("y = If(x)")),
        (1, Message::default()),
    ];
    for (number, others) in fields.iter().cycle().take(3 * 20_000) {
        prefixes.push([others.encode(), header(*number, length)].concat());
        length += prefixes[prefixes.len() - 1].len();
    }
    prefixes.extend([header(7, length), plain(vec![], vec![]).encode()]);
    prefixes.reverse();
    assert_refused(
        &[("model.onnx".into(), prefixes.concat())],
        "subgraphs nest deeper than the limit of 64",
    );
}

#[test]
fn sizes_indices_and_names_are_not_trusted() {
    let huge = [header(7, 1 << 40), vec![0; 2000]].concat();
    assert_refused(&[("model.onnx".into(), huge)], "damaged or cut short");
    let short = tensor("y", F32, &[1 << 40]).with(9, counting(1000));
    assert_model_refused(plain(vec![short], vec![]), "bytes, not 4000");
    let cycle = vec![node("y = Add(x,z)"), node("z = Neg(y)")];
    assert_model_refused(plain(vec![], cycle), "depends on itself");
    let gather = vec![node("y = Gather(x,at)")];
    assert_model_refused(plain(vec![integers("at", &[i64::MIN])], gather), "out of range");
    let long = |part: &str| part.repeat(1 << 20);
    assert_model_refused(
        plain(vec![], vec![node(&format!("y = {}(x)", long("A")))]),
        "unknown operator",
    );
    assert_model_refused(plain(vec![], vec![node(&format!("y = Neg({})", long(".")))]), "is named");
    let unknown = (0..5000).map(|at| node(&format!("y{at} = Unknown{at}(x)")));
    assert_model_refused(plain(vec![], unknown.collect()), "and 4000 more");
}

#[test]
fn huge_or_slow_constants_are_left_to_the_run() {
    let filled = |shape: &[i64], rest: Vec<Message>| {
        plain(
            vec![integers("shape", shape)],
            [vec![node("c = ConstantOfShape(shape)")], rest].concat(),
        )
    };
    let doubling = (0..40)
        .map(|at| node(&format!("c{} = Concat(c{at},c{at})", at + 1)).attr("axis", attr::int(0)));
    let doubling = [vec![node("c0 = Neg(c)")], doubling.collect(), vec![node("y = Neg(c40)")]];
    let window = attr::ints(&[1000, 1000]);
    let (roomy, folder) = (Engine::new(Config::default()).unwrap(), tempfile::tempdir().unwrap());
    for model in [
        filled(&[1 << 29], vec![node("y = Neg(c)")]),
        filled(&[1 << 50], vec![node("y = Neg(c)")]),
        filled(&[2], doubling.concat()),
        filled(
            &[1, 1, 1000, 1000],
            vec![node("y = Conv(c,c)").attr("pads", attr::ints(&[999; 4]))],
        ),
        filled(&[1, 1, 2100, 2100], vec![node("y = MaxPool(c)").attr("kernel_shape", window)]),
    ] {
        let plan = || {
            let before = resident();
            let predictor = roomy.predictor(Graph::load(model.save(&folder))?)?;
            assert!(predictor.placement().any(|(node, _)| node == "y"), "it was folded");
            assert!(resident() < before + 3 * MOST_BYTES);
            Ok(())
        };
        survive("planning", plan).unwrap();
    }
    assert_model_refused(filled(&[1 << 50], vec![node("y = Neg(c)")]), "OPWEAVE_MEMORY_LIMIT");
}

#[test]
fn pipelines_cannot_nest_or_multiply_without_bound() {
    let file = |name: &str, rest: String| {
        let head = "version = 1\noutputs.y = 'x'\ninputs.x.type = 'f32'\n";
        (format!("{name}.toml"), format!("{head}{rest}").into_bytes())
    };
    let lines =
        |count, line: &dyn Fn(usize) -> String| (0..count).map(line).collect::<Vec<_>>().join("\n");
    let wide = lines(200, &|at| {
        format!("nodes.n{at} = {{ op = 'Split', inputs = ['x'], outputs = 65536 }}")
    });
    assert_refused(&[file("a", wide)], "limit of 1 GiB");
    let constants = lines(4000, &|at| format!("constants.c{at} = {{ type = 'u8', value = 0 }}"));
    let uses = lines(4000, &|at| format!("nodes.n{at} = {{ model = 'a.toml', inputs = ['x'] }}"));
    assert_refused(&[file("a", constants), file("b", uses)], "limit of 1 GiB");
    for deep in ["[".repeat(100_000), "{a=".repeat(100_000)] {
        assert_refused(&[file("a", format!("constants.c.value = {deep}"))], "line 4");
    }

    let array =
        npy("{'descr': '<f4', 'fortran_order': False, 'shape': (250000,)}", &counting(250_000));
    let copies =
        lines(100, &|at| format!("constants.c{at}.file = 'c.npy'")) + "\nnodes.n.op = 'Last'";
    assert_refused(&[("c.npy".into(), array), file("a", copies)], "unknown operator `Last`");
}

#[test]
fn arrays_and_records_are_not_trusted() {
    let array = |descr: &str, shape: &str| {
        npy(&format!("{{'descr': '{descr}', 'fortran_order': True, 'shape': {shape}}}"), &[])
    };
    let entry =
        r#"{"x":{"dtype":"F32","shape":[1099511627776,2],"data_offsets":[0,8796093022208]}}"#;
    for (name, content) in [
        ("x.npy", array("<f4", "(1099511627776, 2)")),
        ("x.npy", array("<f4", "(4294967296, 4294967296, 2)")),
        ("x.npy", array("<U0", "(1099511627776, 2)")),
        ("x.npy", array("<U1099511627776", "(1, 2)")),
        ("x.npy", array("<f4", &"(".repeat(60))),
        ("x.npy", array("<f4", &"[".repeat(9000))),
        ("x.npy", [b"\x93NUMPY\x02\0\xff\xff\xff\x7f", NPY_HEADERS[0].as_bytes()].concat()),
        ("x.safetensors", safetensors(entry, &[])),
        ("x.safetensors", safetensors(&"{\"x\":".repeat(100_000), &[])),
        ("x.safetensors", vec![0xff; 16]),
        ("x.jsonl", format!("{{\"x\":{}", "[".repeat(100_000)).into()),
        ("x.csv", format!("x0,x1\n\"{}", "1,2\n".repeat(100_000)).into()),
        ("x.csv", format!("x0,x1\n1,2\n{}", "1,".repeat(100_000)).into()),
    ] {
        assert_refused(&[(name.into(), content)], name);
    }
}

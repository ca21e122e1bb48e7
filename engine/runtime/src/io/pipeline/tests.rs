//! Pipeline files, through `Graph::load`.

use tempfile::{TempDir, tempdir};

use super::*;
use crate::base::ErrorKind;
use crate::graph::Attr;
use crate::graph::extent::DEEPEST;
use crate::io::testing::{assert_refused, write};
use crate::tensor::{Tensor, f16};

/// Two lines, so that what follows starts on line 3.
const HEAD: &str = "version = 1\noutputs = {}\n";

fn load_text(text: &str) -> Result<Graph> {
    let folder = tempdir().unwrap();
    Graph::load(write(&folder, "p.toml", text))
}

fn constant(table: &str) -> Result<Tensor> {
    Ok(load_text(&format!("{HEAD}constants.c = {{ {table} }}"))?.constants.remove(0).1)
}

/// Files `0.toml` to `{last}.toml`, each but the last using the next `uses` times.
fn chain(last: usize, uses: usize) -> TempDir {
    let folder = tempdir().unwrap();
    for level in 0..last {
        let node = |node| format!("nodes.n{node}.model = '{}.toml'\n", level + 1);
        let nodes: String = (0..uses).map(node).collect();
        write(&folder, &format!("{level}.toml"), format!("{HEAD}{nodes}"));
    }
    write(&folder, &format!("{last}.toml"), HEAD);
    folder
}

#[test]
fn a_pipeline_keeps_the_order_of_its_file() {
    let graph = load_text(
        r#"
        version = 1
        outputs = { z = "second", a = "first.1" }
        inputs.y = { type = "string", shape = ["batch", 3, "?"] }
        inputs.x = { type = "f32" }

        [nodes.second]
        op = "my.ops.Thing"
        inputs = { b = "y", a = "x" }

        [nodes.first]
        op = "Split"
        inputs = ["x", ""]
        opset = 13
        outputs = 2

        [nodes.last]
        op = "Relu"

        [nodes.second.attrs]
        on = true
        "#,
    )
    .unwrap();
    let inputs = graph.inputs.iter().map(|input| format!("{}: {input}", input.name));
    assert!(inputs.eq(["y: string [batch, 3, ?]", "x: f32 of any shape"]));
    assert_eq!(graph.outputs, [("z".into(), "second".into()), ("a".into(), "first.1".into())]);

    let [second, first, _] = &graph.nodes[..] else { panic!("{graph:?}") };
    assert!(graph.nodes.iter().map(|node| &node.name).eq(["second", "first", "last"]));
    assert!(matches!(&second.body, Body::Operator { domain, .. } if domain == "my.ops"));
    assert_eq!(second.inputs, [(Some("b".into()), "y".into()), (Some("a".into()), "x".into())]);
    assert_eq!(first.inputs, [(None, "x".into()), (None, String::new())]);
    assert!(matches!((first.opset, &first.outputs), (Some(13), Outputs::Count(2))));
}

#[test]
fn attributes_take_every_form_and_paths_are_relative_to_their_file() {
    let folder = tempdir().unwrap();
    write(&folder, "words.bin", b"\xff\0");
    let attrs = "a = true, b = -1, c = 0.5, d = 'é', e = [1, 2], \
                 f = { file = '../words.bin' }, g = { type = 'u8', value = [7] }";
    write(
        &folder,
        "sub/inner.toml",
        format!("{HEAD}nodes.n = {{ op = 'A', attrs = {{ {attrs} }} }}"),
    );
    let outer = write(&folder, "outer.toml", format!("{HEAD}nodes.m.model = 'sub/inner.toml'"));

    let Body::Graph(inner) = Graph::load(outer).unwrap().nodes.remove(0).body else { panic!() };
    let (file, tensor) = (b"\xff\0"[..].into(), Tensor::from(vec![7_u8]).into());
    let expected: [Attr; 7] =
        [true.into(), (-1).into(), 0.5.into(), "é".into(), [1, 2].into(), file, tensor];
    assert!(inner.nodes[0].attrs.values().eq(&expected));
}

#[test]
fn constants_take_their_shape_from_nesting_or_from_shape() {
    let matrix = Tensor::new(&[2, 2], vec![1.0_f32, 2.5, 3.0, 4.0]).unwrap();
    for (table, expected) in [
        ("type = 'f32', value = [[1, 2.5], [3, 4]]", matrix.clone()),
        ("type = 'f32', shape = [2, 2], value = [1, 2.5, 3, 4]", matrix),
        ("type = 'f16', value = -inf", Tensor::scalar(f16::NEG_INFINITY)),
        ("type = 'bool', shape = [1], value = true", vec![true].into()),
        ("type = 'i64', value = [[], []]", Tensor::new::<i64>(&[2, 0], vec![]).unwrap()),
        ("type = 'string', value = 'a'", Tensor::from_strings(&[], &["a"]).unwrap()),
    ] {
        assert_eq!(constant(table).unwrap(), expected);
    }
    for (table, expected) in [
        ("type = 'u8', value = 256", "line 3: constant `c`: element 0, 256, does not fit u8"),
        ("type = 'i32', value = [1, 1.5]", "element 1 is float, not i32"),
        ("type = 'i32', value = [1, [2]]", "element 1 is array, not i32"),
        ("type = 'i32', value = [[1], [2, 3]]", "differ in length"),
        ("type = 'i32', shape = [2, 1], value = [[1, 2]]", "has the shape [1, 2], not [2, 1]"),
        ("type = 'i32', shape = [1000000000000], value = 0", "has the shape []"),
        ("type = 'i32', file = 'a.npy'", "either `file` alone"),
        ("file = 'missing.npy'", "missing.npy: No such file"),
        ("file = '.'", "not a regular file"),
    ] {
        assert_refused(constant(table), expected);
    }
}

#[test]
#[cfg(feature = "tensor-files")]
fn constants_come_from_tensor_files() {
    let folder = tempdir().unwrap();
    let (a, b) = (Tensor::scalar(1.0_f64), Tensor::scalar(2_u8));
    let file = crate::io::OutputFile::create(folder.path().join("w.npz")).unwrap();
    file.write([("a", &a), ("b", &b)]).unwrap();
    let text = format!("{HEAD}[constants]\nb.file = 'w.npz'\na.file = 'w.npz'");
    let graph = Graph::load(write(&folder, "p.toml", text)).unwrap();
    assert_eq!(graph.constants, [("b".into(), b), ("a".into(), a)]);
}

#[test]
fn mistakes_are_named_with_their_line() {
    let nested = format!("nodes.n = {{ op = 'A', attrs.a = {} }}", "[".repeat(100_000));
    for (text, expected) in [
        ("plugins = ['libevil.so']", "p.toml: line 3: unknown field `plugins`"),
        ("[nodes.n]\nop = 'A'\ninput = []", "line 5: unknown field `input`"),
        ("[nodes.n]\nop = 'A'\ninputs = 'x'", "line 5: invalid type: string \"x\", expected an"),
        ("[nodes.n]\nop = 'A", "line 4: "),
        ("\n[nodes.n]", "line 4: node `n`: give either `op` or `model`"),
        ("nodes.n = { op = 'A', model = 'a.onnx' }", "give either `op` or `model`"),
        ("nodes.n = { model = 'a.onnx', opset = 1 }", "go with `op`"),
        ("nodes.n = { op = 'A', opset = 0 }", "at least 1"),
        ("nodes.n = { op = 'A', outputs = 1000000000000 }", "at most 65536"),
        ("[nodes.n]\nmodel = 'libevil.so'", "must end in .onnx or .toml"),
        ("[nodes.n]\nop = 'A'\nattrs.a = [[1]]", "line 5: attribute `a`: arrays cannot nest"),
        ("[nodes.n]\nop = 'A'\nattrs.a.path = 'x'", "line 5: attribute `a`: unknown field `path`"),
        ("[nodes.n]\nop = 'A'\nattrs.a = 2020-01-01", "in quotes"),
        (
            "inputs.x = { type = 'float32' }",
            "line 3: unknown type `float32`, expected one of `f16`",
        ),
        ("inputs.x = ['f32', [1]]", "line 3: invalid type: sequence, expected a table"),
        ("inputs.x = { type = 'f32', shape = [-1] }", "\"?\" for any size"),
        ("inputs.x = { type = 'f32', shape = ['3'] }", "\"?\" for any size"),
        (&nested, "line 3: "),
    ] {
        assert_refused(load_text(&format!("{HEAD}{text}")), expected);
    }
    assert_refused(load_text("version = 1"), "p.toml: missing field `outputs`");
}

#[test]
fn the_version_is_checked_first() {
    assert_refused(load_text("outputs = {}"), "must start with `version = 1`");
    assert_refused(load_text("version = '1'"), "line 1: `version` must be the integer 1");
    let newer = load_text("novelty = true\nversion = 2");
    assert_eq!(newer.as_ref().unwrap_err().kind(), ErrorKind::Unsupported);
    assert_refused(newer, "line 2: this pipeline has version 2, and needs a newer opweave");
}

#[test]
fn a_cycle_is_refused_however_it_is_spelled() {
    let folder = tempdir().unwrap();
    write(&folder, "sub/b.toml", format!("{HEAD}nodes.n.model = '../a.toml'"));
    let first = write(&folder, "a.toml", format!("{HEAD}nodes.n.model = 'sub/b.toml'"));
    assert_refused(Graph::load(first), "sub/../a.toml would contain itself");
}

#[test]
fn nesting_is_limited_also_through_a_model_read_before() {
    let folder = chain(DEEPEST + 1, 1);
    assert!(Graph::load(folder.path().join("1.toml")).is_ok());
    assert_refused(Graph::load(folder.path().join("0.toml")), "deeper than the limit of 256");
    let nodes = "nodes.short.model = '200.toml'\nnodes.long.model = '1.toml'";
    let both = write(&folder, "both.toml", format!("{HEAD}{nodes}"));
    assert_refused(Graph::load(both), "deeper than the limit of 256");
}

#[test]
fn doubling_at_each_level_is_refused_without_being_written_out() {
    assert_refused(Graph::load(chain(100, 2).path().join("0.toml")), "limit of 1000000 nodes");
}

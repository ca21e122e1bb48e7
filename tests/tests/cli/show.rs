//! `opweave show`.

use std::fs;
use std::os::unix::fs::symlink;

use opweave_tests::onnx::*;
use opweave_tests::plugin;
use tempfile::tempdir;

use crate::opweave;

/// Shows a model, with further arguments.
fn show(model: &Message, arguments: &str) -> (i32, String, String) {
    let folder = tempdir().unwrap();
    model.save(&folder);
    opweave(folder.path(), &format!("show model.onnx{arguments}"))
}

fn success(text: &str) -> (i32, String, String) {
    (0, text.into(), String::new())
}

#[test]
fn a_model_shows_its_ports_operators_and_weights() {
    let nodes = ["a = Relu(x)", "b = MatMul(a,w)", "y = Relu(b)"].map(node);
    let model = model(graph([value("x", F32, "batch,16")], [weights("w", &[16, 32])], nodes, "y"));
    let expected = "inputs:\n  x  f32 [batch, 16]\noutputs:\n  y  f32 [batch, 32]\n\
                    operators:\n  Relu    2\n  MatMul  1\nweights: 2.00 KiB\n";
    assert_eq!(show(&model, ""), success(expected));
}

#[test]
fn a_model_that_cannot_run_shows_all_that_can_be_known() {
    let branch = attr::graph(graph([], [], [node("z = Oracle(x)")], "z"));
    let nodes =
        [node("a = Neg(x)"), node("b = Search(a,q)").attr("body", branch), node("c = Neg(b)")];
    let inputs = [value("x", F32, "2"), value("q", 14, "2")];
    let model = model(graph(inputs, [], nodes, "a,b").with(12, value("c", F32, "n")));
    let expected = "\
inputs:
  x  f32 [2]
  q  unknown type
outputs:
  a  f32 [2]
  b  unknown type
  c  f32 [n]
operators:
  Neg     2
  Oracle  1
  Search  1
weights: 0 B
missing operators:
  `Oracle`
  `Search`
not supported:
  input `q`: element type complex64 is not supported
";
    assert_eq!(show(&model, ""), success(expected));
}

#[test]
fn a_pipeline_counts_each_use_of_a_model_and_lacks_a_plugin_until_it_is_named() {
    let folder = tempdir().unwrap();
    model(graph([value("x", F32, "2")], [weights("w", &[2])], [node("y = Add(x,w)")], "y"))
        .save(&folder);
    let pipeline = "version = 1\noutputs.y = 'c.0'\ninputs.x = { type = 'f32', shape = [2] }\n\
                    nodes.a = { model = 'model.onnx', inputs = ['x'] }\n\
                    nodes.b = { model = 'model.onnx', inputs = ['a.y'] }\n\
                    nodes.c = { op = 'probe.Identity', inputs = ['b'] }";
    fs::write(folder.path().join("p.toml"), pipeline).unwrap();
    let counts = "operators:\n  Add             2\n  probe.Identity  1\nweights: 8 B\n";
    let missing =
        "missing operators:\n  `probe.Identity` (no loaded plugin has the domain `probe`)\n";

    let (_, without, _) = opweave(folder.path(), "show p.toml");
    assert!(without.ends_with(&format!("y  unknown type\n{counts}{missing}")), "{without}");
    let line = format!("show p.toml --plugin {}", plugin("probe").display());
    let (_, with, _) = opweave(folder.path(), &line);
    assert!(with.contains("y  f32") && with.ends_with(counts), "{with}");
}

#[test]
fn a_drawing_has_every_edge_and_the_users_text_stays_text() {
    let name = "\"]; x -> y \\N &lt;\n\x1b[2J";
    let nodes = [node("a = Add(x,w)").with(3, name), node("y = my.Op\x07(a,,x)")];
    let model = model(graph([value("x", F32, "2")], [weights("w", &[2])], nodes, "y"));
    let expected = r#"digraph {
  node [shape=box]
  input0 [label="x\nf32 [2]", shape=ellipse]
  node0 [label="Add\n\"]; x -> y \\N &amp;lt;\\n\\u{1b}[2J\nw: f32 [2]"]
  input0 -> node0
  node1 [label="my.Op\\u{7}\ny", color=red]
  node0 -> node1
  input0 -> node1
  output0 [label="y", shape=ellipse, style=bold]
  node1 -> output0
}
"#;
    assert_eq!(show(&model, " --dot"), success(expected));
    let (_, text, _) = show(&model, "");
    assert!(text.contains("my.Op\\u{7}") && !text.contains('\x07'), "{text}");
}

#[test]
fn a_model_that_is_wrong_is_an_error() {
    let model =
        model(graph([value("x", F32, "2")], [weights("w", &[3])], [node("y = Add(x,w)")], "y"));
    let (status, stdout, stderr) = show(&model, "");
    assert_eq!((status, &*stdout), (2, ""));
    assert!(stderr.starts_with("error: model.onnx: node `y` (Add): "), "{stderr}");
}

#[test]
fn a_hub_model_finds_its_external_data_beside_it() {
    let (cache, commit) = (tempdir().unwrap(), "ab".repeat(20));
    let repository = cache.path().join("models--me--m");
    let snapshot = repository.join("snapshots").join(&commit).join("onnx");
    for folder in [&snapshot, &repository.join("blobs"), &repository.join("refs")] {
        fs::create_dir_all(folder).unwrap();
    }
    fs::write(repository.join("refs/main"), &commit).unwrap();
    fs::write(repository.join("blobs/data"), counting(256)).unwrap();
    model(graph([], [external("w", &[256], "location=w.bin")], [], "w")).save(&snapshot);
    let show =
        || opweave(cache.path(), "HF_HUB_OFFLINE=1 HF_HUB_CACHE=. show hf://me/m/onnx/model.onnx");

    let (status, _, stderr) = show();
    assert!(status == 2 && stderr.contains("external data `w.bin`: not in ."), "{stderr}");
    symlink("../../../blobs/data", snapshot.join("w.bin")).unwrap();
    assert_eq!(show(), success("outputs:\n  w  f32 [256]\nweights: 1.00 KiB\n"));
}

//! Files that could be misread, and what the command says of them.

use std::fs;
use std::path::Path;
use std::process::Command;

use opweave_tests::{built, onnx, plugin, root};
use tempfile::{TempDir, tempdir};

use crate::opweave;

/// A folder with `text.toml` and `number.toml`, which pass their input on, and these files.
fn folder(files: &[(&str, &[u8])]) -> TempDir {
    let folder = tempdir().unwrap();
    for (name, dtype) in [("text", "string"), ("number", "f32")] {
        let input = format!("inputs.{name} = {{ type = '{dtype}', shape = ['n'] }}");
        let text = format!("version = 1\n{input}\noutputs.{name} = '{name}'");
        fs::write(folder.path().join(format!("{name}.toml")), text).unwrap();
    }
    fs::create_dir(folder.path().join("parts")).unwrap();
    files.iter().for_each(|(name, bytes)| fs::write(folder.path().join(name), bytes).unwrap());
    folder
}

#[track_caller]
fn assert_refused(folder: &Path, line: &str, expected: &str) {
    let (status, _, said) = opweave(folder, line);
    assert!(status != 0 && said.contains(expected), "`{line}` gave {status}: {said}");
}

/// The JSON Lines that a run writes.
fn written(folder: &Path, line: &str) -> String {
    let (status, _, said) = opweave(folder, &format!("{line} --output out.jsonl"));
    assert_eq!(status, 0, "{said}");
    fs::read_to_string(folder.join("out.jsonl")).unwrap()
}

#[test]
fn numbers_that_are_not_finite_read_back() {
    let folder = folder(&[("in.csv", b"number\nnan\ninf\n-inf\n")]);
    let first = written(folder.path(), "run number.toml --data in.csv");
    let expected = ["NaN", "Infinity", "-Infinity"].map(|it| format!("{{\"number\":\"{it}\"}}\n"));
    assert_eq!(first, expected.concat());
    fs::write(folder.path().join("again.jsonl"), &first).unwrap();
    assert_eq!(written(folder.path(), "run number.toml --data again.jsonl"), first);
}

#[test]
fn the_column_of_an_optional_input_is_not_ignored() {
    let folder = folder(&[("both.csv", b"x,w\n1,10\n2,20\n"), ("one.csv", b"x\n1\n2\n")]);
    let inputs = ["x", "w"].map(|name| onnx::value(name, onnx::F32, "2"));
    let graph = onnx::graph(inputs, [onnx::weights("w", &[2])], [onnx::node("y = Add(x,w)")], "y");
    let model = onnx::model(graph).with(1, 4).save(&folder);
    let (folder, model) = (folder.path(), model.display());
    let sums = |data| written(folder, &format!("run {model} --data {data}")).replace('\n', "");
    assert_eq!(sums("one.csv"), r#"{"y":1.0}{"y":3.0}"#);
    assert_eq!(sums("both.csv --column w=w"), r#"{"y":11.0}{"y":22.0}"#);
    assert_refused(folder, &format!("run {model} --data both.csv"), "with `--column w=w`");
    assert!(opweave(folder, &format!("show {model}")).1.contains("optional inputs:\n  w  f32 [2]"));
}

#[test]
fn a_data_set_is_not_taken_for_plain_text() {
    let row: &[u8] = b"{\"text\": \"a\"}\n";
    let folder =
        folder(&[("parts/1.jsonl", row), ("parts/2.jsonl", row), ("rows.CSV", b"text\na\n")]);
    let folder = folder.path();
    assert_refused(folder, "run text.toml --data parts", "`1.jsonl` may be one record or many");
    assert_refused(
        folder,
        "run text.toml --data parts --encoding latin1",
        "has no format or encoding",
    );
    assert_eq!(
        written(folder, "run text.toml --data parts --column text=content").lines().count(),
        2
    );
    assert_refused(folder, "run text.toml --input text=rows.CSV", "`--data`");
}

#[test]
fn another_encoding_is_asked_for_by_name() {
    let folder = folder(&[("excel.csv", b"text\r\ncaf\xe9 \x80\r\n")]);
    let (folder, line) = (folder.path(), "run text.toml --data excel.csv");
    assert_refused(folder, line, "`--encoding`");
    assert_eq!(
        written(folder, &format!("{line} --encoding Windows-1252")),
        "{\"text\":\"café €\"}\n"
    );
    assert_refused(folder, &format!("{line} --encoding ansi"), "`ansi` is not a WHATWG encoding");
}

#[test]
fn the_hint_for_a_missing_column_does_not_guess() {
    let folder = folder(&[("rows.csv", b"id,body\n1,a\n")]);
    assert_refused(folder.path(), "run text.toml --data rows.csv", "`--column text=COLUMN`");
}

#[test]
fn a_file_s_name_is_not_taken_for_its_content() {
    let tokenizer = r#"{"model": {"type": "WordLevel", "unk_token": "?", "vocab": {"?": 1}}}"#;
    let folder = folder(&[("words", tokenizer.as_bytes()), ("in.txt", b"a")]);
    let line = format!("run p.toml --plugin {} --input text=in.txt", plugin("text").display());
    let pipeline = |value: &str| {
        let node = format!("{{ op = 'text.Tokenize', inputs = ['x'], attrs.tokenizer = {value} }}");
        let text =
            format!("version = 1\ninputs.text.type = 'string'\noutputs.y = 'n'\nnodes.n = {node}");
        fs::write(folder.path().join("p.toml"), text.replace("'x'", "'text'")).unwrap();
    };
    for name in ["words", "missing.json"] {
        pipeline(&format!("'{name}'"));
        assert_refused(folder.path(), &line, &format!("tokenizer = {{ file = \"{name}\" }}"));
    }
    for value in ["{ file = 'words' }".into(), format!("'{tokenizer}'")] {
        pipeline(&value);
        assert_eq!(written(folder.path(), &line), "{\"y\":[1]}\n");
    }
}

#[test]
fn a_full_disk_gives_one_message() {
    let folder = folder(&[("in.txt", &b"a line of text\n".repeat(2000))]);
    let script =
        "trap '' XFSZ; ulimit -f 8; exec \"$0\" run text.toml --input text=in.txt --output out.npz";
    let mut shell = Command::new("sh");
    shell.args(["-c", script]).arg(built("opweave")).env("OPWEAVE_LOG", "error");
    let output = shell.current_dir(folder.path()).output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(
        !output.status.success() && said.starts_with("error: ") && said.lines().count() == 1,
        "{said}"
    );
    assert!(said.contains("too large") && !folder.path().join("out.npz").exists(), "{said}");
}

#[test]
fn operators_are_listed_by_plugin_or_by_name() {
    let names = |line: &str| {
        let (_, text, _) = opweave(Path::new("."), &format!("ops {line}"));
        let heads = text.lines().filter_map(|line| line.split_once(" (")).map(|it| it.0.to_owned());
        heads.filter(|head| !head.starts_with(' ')).collect::<Vec<_>>()
    };
    let text = format!("--plugin {}", plugin("text").display());
    let operators = ["DecoderInputs", "Detokenize", "MeanPool", "PickToken", "Tokenize"];
    assert_eq!(names(&text), operators.map(|name| format!("text.{name}")));
    assert!(names(&format!("{text} --all")).len() > 100);
    assert_eq!(names(&format!("einsum meanpool {text}")), ["Einsum", "text.MeanPool"]);
    assert_refused(Path::new("."), "ops nothing", "no operator has `nothing`");
    let (_, listing, _) = opweave(Path::new("."), &format!("ops tokenize {text}"));
    assert!(listing.contains("compute pool"), "{listing}");
}

#[test]
fn an_instruction_set_is_refused_if_it_is_unknown_or_of_another_processor() {
    let foreign = if cfg!(target_arch = "aarch64") { "avx2" } else { "neon" };
    for name in ["sse", foreign] {
        let (status, _, stderr) = opweave(root(), &format!("OPWEAVE_SIMD={name} env"));
        assert!(status != 0 && stderr.contains("avx2 on x86-64, or neon on"), "{stderr}");
    }
    let folder = folder(&[("x.txt", b"a")]);
    let line = "OPWEAVE_SIMD=scalar OPWEAVE_LOG=debug run text.toml --input text=x.txt";
    let (status, _, stderr) = opweave(folder.path(), line);
    assert!(status == 0 && stderr.contains("the instruction set scalar"), "{stderr}");
}

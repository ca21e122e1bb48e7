//! Sequences, maps, none and narrow types, in the files that the command reads and writes.

use std::fs;

use opweave::{DType, Graph, Tensor};
use tempfile::{TempDir, tempdir};

use crate::opweave;

const ROWS: &str = "sequence of map from string to f32";

/// A folder with a pipeline that passes on an input `x`.
struct Echo(TempDir);

impl Echo {
    fn of(input: &str) -> Self {
        let echo = Self(tempdir().unwrap());
        let node = "nodes.y = { op = 'Identity', inputs = ['x'] }";
        echo.write(
            "g.toml",
            &format!("version = 1\ninputs.x.type = '{input}'\noutputs.x = 'y'\n{node}"),
        );
        echo
    }

    fn write(&self, name: &str, text: &str) -> &Self {
        fs::write(self.0.path().join(name), text).unwrap();
        self
    }

    #[track_caller]
    fn prints(&self, line: &str) -> String {
        let (status, stdout, stderr) = opweave(self.0.path(), line);
        assert_eq!(status, 0, "{stderr}");
        stdout
    }

    /// The output as JSON Lines, with spaces between the values.
    #[track_caller]
    fn gives(&self, options: &str) -> String {
        self.prints(&format!("run g.toml {options} --output out.jsonl"));
        let text = fs::read_to_string(self.0.path().join("out.jsonl")).unwrap();
        let values = text.lines().map(|line| &line[r#"{"x":"#.len()..line.len() - 1]);
        values.collect::<Vec<_>>().join(" ")
    }

    #[track_caller]
    fn refuses(&self, options: &str, part: &str) {
        let (status, _, stderr) = opweave(self.0.path(), &format!("run g.toml {options}"));
        assert!(matches!(status, 1 | 2) && stderr.contains(part), "{status}: {stderr}");
    }

    fn array(&self, file: &str, name: &str) -> Tensor {
        let graph = Graph::new().input_of_any_shape(name, DType::Bool);
        Tensor::load(self.0.path().join(file), &graph.inputs()[0]).unwrap()
    }
}

#[test]
fn every_kind_of_value_survives_every_format() {
    for (input, json, lines) in [
        ("sequence of f32", "[[1, 2], [], 3,\n [[4]]]", "[1.0,2.0] [] 3.0 [[4.0]]"),
        ("sequence of i4", "[[-8, 7]]", "[-8,7]"),
        ("sequence of f32", "[]", ""),
        ("map from i64 to f64", r#"{"7": 0.5, "-1": NaN}"#, r#"{"7":0.5,"-1":"NaN"}"#),
        ("map from i64 to i64", "{}", "{}"),
        ("sequence of map from i64 to f32", r#"[{"1": 2}, {"1": 3}]"#, r#"{"1":2.0} {"1":3.0}"#),
        ("optional sequence of f32", "null", "null"),
        ("optional f8e4m3fn", "[0.3, -448]", "0.3125 -448.0"),
        ("optional f4e2m1", "[-0.5, 5.1]", "-0.5 6.0"),
        ("optional u2", "3", "3"),
    ] {
        let echo = Echo::of(input);
        assert_eq!(echo.write("x.json", json).gives("--input x=x.json"), lines);
        for file in ["x.npz", "x.safetensors"] {
            echo.prints(&format!("run g.toml --input x=x.json --output {file}"));
            assert_eq!(echo.gives(&format!("--input x={file}")), lines, "{input} in {file}");
        }
    }
}

#[test]
fn containers_are_printed_and_shown() {
    let printed =
        |input, json| Echo::of(input).write("x.json", json).prints("run g.toml --input x=x.json");
    assert_eq!(
        printed(ROWS, r#"[{"a": 0.25, "b": 0.75}, {}]"#),
        "     x: sequence [2]\n[0]  {a: 0.2500, b: 0.7500}\n[1]  {}\n"
    );
    assert!(printed("sequence of i4", "[[-1, 2]]").ends_with("[0]  i4 [2]: -1 2\n"));
    assert!(printed("map from i64 to string", r#"{"1": "a"}"#).ends_with("[0]  1: a\n"));
    assert_eq!(Echo::of("optional f32").prints("run g.toml"), "x: none\n");
    assert!(Echo::of(ROWS).prints("show g.toml").contains(&format!("x  {ROWS}\n")));
}

#[test]
fn a_record_is_one_item_of_a_sequence() {
    let echo = Echo::of("sequence of i64");
    echo.write("d.jsonl", "[1, 2]\n[3]\n4\n");
    assert_eq!(echo.gives("--data d.jsonl --batch 2"), "[1,2] [3] 4");
    echo.prints("run g.toml --data d.jsonl --batch 2 --output x.npz");
    assert_eq!(echo.array("x.npz", "x.2"), Tensor::scalar(4_i64));
    assert!(echo.prints("bench g.toml --data d.jsonl --duration 0.01").contains("Identity"));

    let echo = Echo::of(ROWS);
    echo.write("d.csv", "a,b\n1,2\n3,4\n5,6\n");
    echo.prints("run g.toml --data d.csv --batch 2 --output x.npz");
    assert_eq!(echo.array("x.npz", "x.keys"), Tensor::from_strings(&[2], &["a", "b"]).unwrap());
    assert_eq!(echo.array("x.npz", "x").data::<f32>().unwrap(), [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
    assert!(
        echo.prints("run g.toml --data d.csv --batch 2").ends_with("[2]  {a: 5.0000, b: 6.0000}\n")
    );
}

#[test]
fn a_record_is_a_whole_map() {
    let echo = Echo::of("map from string to i64");
    let sparse = r#"{"a":1,"b":2} {"b":3}"#;
    for (file, text, options, lines) in [
        ("d.csv", "a,b\n1,2\n,3\n", "", sparse),
        ("d.csv", "id,a,b\nu,1,2\nv,,3\n", " --column x=a..b", sparse),
        ("d.csv", "id,a\nu,1\n", " --column x=a", r#"{"a":1}"#),
        ("d.tsv", "id\tx\nu\t{\"a\": 1, \"b\": 2}\nv\t{\"b\": 3}\n", "", sparse),
        ("d.jsonl", "{\"a\": 1, \"b\": 2}\n{\"b\": 3}", "", sparse),
        ("d.jsonl", "{}\n{\"x0\": 3}", "", r#"{} {"x0":3}"#),
        (
            "d.jsonl",
            "{\"id\": \"u\", \"x\": {\"a\": 1, \"b\": 2}}\n{\"x\": {\"b\": 3}}",
            "",
            sparse,
        ),
    ] {
        assert_eq!(echo.write(file, text).gives(&format!("--data {file}{options}")), lines);
    }
    echo.refuses("--data d.jsonl --batch 2", "--batch must be 1");
    echo.refuses("--data d.jsonl --output x.npz", "its maps differ in their keys");
    echo.write("d.csv", "a,a\n1,2\n").refuses("--data d.csv", "key `a` is there twice");
    echo.write("d.csv", "a,b\n1,2\n2,oops\n").refuses("--data d.csv", "line 3: column `b`");
    echo.write("d.csv", "1,2\n3,4\n").refuses("--data d.csv", "takes its keys from the header");
}

#[test]
fn a_classifier_of_maps_writes_a_line_for_each_record() {
    let echo = Echo::of("f32");
    let pipeline = "version = 1\ninputs.x.type = 'map from string to f32'\noutputs.x = 'zip'
        nodes.row = { op = 'ai.onnx.ml.DictVectorizer', inputs = ['x'], attrs.string_vocabulary = ['a', 'b'] }
        nodes.zip = { op = 'ai.onnx.ml.ZipMap', inputs = ['row'], attrs.classlabels_int64s = [7, 9] }";
    echo.write("g.toml", pipeline).write("d.csv", "b,a\n1,2\n,3\n");
    assert_eq!(echo.gives("--data d.csv --clones 2"), r#"{"7":2.0,"9":1.0} {"7":3.0,"9":0.0}"#);
    assert!(echo.prints("bench g.toml --data d.csv --duration 0.01").contains("ZipMap"));
}

#[test]
fn what_does_not_fit_is_refused() {
    let refuses =
        |input, json, part| Echo::of(input).write("x.json", json).refuses("--input x=x.json", part);
    refuses("sequence of f32", "{}", "expected a list");
    refuses("sequence of u4", "[1, 16]", "item 1: 16 does not fit u4");
    refuses("optional f8e4m3fn", "500", "does not fit f8e4m3fn");
    refuses("map from i64 to f32", r#"{"a": 1}"#, "as a map's key: `a` is not a number");
    refuses("map from i64 to f32", r#"{"1": [1]}"#, "cannot be a list");
    Echo::of(ROWS).write("x.txt", "a").refuses("--input x=x.txt", "needs a .json, .npz or");
    let echo = Echo::of(ROWS);
    echo.write("x.json", r#"[{"a": 1}]"#)
        .refuses("--input x=x.json --output y.safetensors", "cannot hold string");
}

//! Single runs, `ops` and `env`.

use std::fs;
use std::process::Command;

use opweave::{OutputFile, Tensor};
use opweave_tests::{built, plugin, root};
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use crate::opweave;

/// A folder with the search example, both light plugins, and a few small files.
pub(crate) fn folder() -> TempDir {
    let folder = tempdir().unwrap();
    let link =
        |from, name: &str| std::os::unix::fs::symlink(from, folder.path().join(name)).unwrap();
    for name in ["pipeline.toml", "query.txt", "lines.txt"] {
        link(root().join("plugins/examples/search").join(name), name);
    }
    ["probe", "search"].into_iter().for_each(|name| link(plugin(name), &format!("{name}.so")));
    for operator in ["Identity", "Fail", "Panic", "Slep"] {
        let attrs = if operator == "Identity" { "" } else { "message = 'oh no'" };
        let pipeline = format!(
            "version = 1\noutputs.y = 'n'\ninputs.x = {{ type = 'f32', shape = [2] }}\n\
             nodes.n = {{ op = 'probe.{operator}', inputs = ['x'], attrs = {{ {attrs} }} }}"
        );
        fs::write(folder.path().join(format!("{operator}.toml")), pipeline).unwrap();
    }
    let tensors = [
        ("two", vec![1.5_f32, 2.5].into()),
        ("three", vec![0.0_f32; 3].into()),
        ("bools", Tensor::from(vec![true; 2])),
    ];
    for (name, tensor) in &tensors {
        let file = OutputFile::create(folder.path().join(format!("{name}.npz"))).unwrap();
        file.write([("x", tensor)]).unwrap();
    }
    folder
}

#[test]
fn the_first_example_ranks_lines_against_a_query() {
    let folder = folder();
    let line =
        "run pipeline.toml --plugin search.so --input query=query.txt --input lines=lines.txt";
    let (status, stdout, _) = opweave(folder.path(), line);
    assert_eq!((status, stdout.lines().count()), (0, 4));
    assert!(
        stdout.lines().nth(1).unwrap().contains("How do I reset a forgotten password?"),
        "{stdout}"
    );
    assert_eq!(opweave(folder.path(), &format!("OPWEAVE_ENGINE_TYPE=naive {line}")).1, stdout);
    let readme = fs::read_to_string(root().join("README.md")).unwrap();
    assert!(readme.contains(&stdout), "the README must show this output:\n{stdout}");
}

#[test]
fn outputs_go_to_a_file_and_plugins_come_from_the_path() {
    let folder = folder();
    let (status, stdout, _) = opweave(
        folder.path(),
        "CUSTOM_OP_PATH=. run Identity.toml --input x=two.npz --output y.jsonl",
    );
    assert_eq!((status, &*stdout), (0, ""));
    assert_eq!(
        fs::read_to_string(folder.path().join("y.jsonl")).unwrap(),
        "{\"y\":1.5}\n{\"y\":2.5}\n"
    );
}

#[test]
fn each_failure_is_one_message_a_status_and_no_output_file() {
    let folder = folder();
    fs::write(folder.path().join("cut.so"), &fs::read(plugin("probe")).unwrap()[..5000]).unwrap();
    let files = || fs::read_dir(folder.path()).unwrap().count();
    let before = files();
    for (line, status, cause) in [
        ("run Identity.toml --plugin absent.so", 2, "cannot load plugin absent.so: No such file"),
        ("run Identity.toml --plugin cut.so", 2, "cannot load plugin cut.so: it is truncated"),
        ("run Identity.toml --plugin .", 2, "the folder has no Cargo.toml"),
        ("run Identity.toml", 2, "`probe.Identity` (no loaded plugin has the domain `probe`)"),
        (
            "run Slep.toml --plugin probe.so",
            2,
            "unknown operator `probe.Slep` (did you mean `probe.Sleep`?)",
        ),
        (
            "run Identity.toml --plugin probe.so --input x=1.5",
            2,
            "cannot read the file for input `x`: 1.5: No such",
        ),
        ("run absent.toml", 2, "absent.toml"),
        ("run Identity.toml --plugin probe.so", 2, "input `x` (f32 [2]) is missing"),
        ("run Identity.toml --plugin probe.so --input z=two.npz", 2, "no input `z`; it has `x`"),
        (
            "run Identity.toml --plugin probe.so --input x=bools.npz",
            2,
            "must be f32 [2], not bool [2]",
        ),
        (
            "run Identity.toml --plugin probe.so --input x=three.npz",
            2,
            "must be f32 [2], not f32 [3]",
        ),
        (
            "CUSTOM_OP_NUM_THREADS=0 run Identity.toml",
            2,
            "CUSTOM_OP_NUM_THREADS is \"0\", but must be a whole number from 1 to 4096",
        ),
        ("CUSTOM_OP_PATH=absent run Identity.toml", 2, "CUSTOM_OP_PATH: cannot load plugin absent"),
        (
            "run Fail.toml --plugin probe.so --input x=two.npz",
            1,
            "node `n` (probe.Fail, from plugin `probe`): oh no",
        ),
        (
            "run Panic.toml --plugin probe.so --input x=two.npz",
            1,
            "(probe.Panic, from plugin `probe`): panicked at plugins/",
        ),
    ] {
        let (found, stdout, stderr) = opweave(folder.path(), &format!("{line} --output y.npz"));
        assert!(stderr.starts_with("error: ") && stderr.contains(cause), "{line}: {stderr}");
        assert_eq!(
            (found, &*stdout, stderr.lines().count(), files()),
            (status, "", 1, before),
            "{line}: {stderr}"
        );
    }
}

#[test]
fn without_a_driver_the_cpu_works_and_cuda_says_why_not() {
    let folder = folder();
    // It hides any real one.
    fs::write(folder.path().join("libcuda.so.1"), "").unwrap();
    let line = "LD_LIBRARY_PATH=. run Identity.toml --plugin probe.so --input x=two.npz";
    assert_eq!(opweave(folder.path(), line).0, 0);
    let (status, _, stderr) = opweave(folder.path(), &format!("{line} --device cuda"));
    assert!(status != 0 && stderr.contains("no NVIDIA driver was found"), "{stderr}");
}

#[test]
fn env_shows_each_value_with_its_source_and_warns_of_near_misses() {
    let (status, stdout, stderr) =
        opweave(root(), "CUSTOM_OP_NUM_THREADS=4 MXNET_ENGINE_TYPE=NaiveEngine env --json");
    let settings: Vec<Value> = serde_json::from_str(&stdout).unwrap();
    assert_eq!(
        (status, &settings[0]["value"], &settings[0]["source"]),
        (0, &json!("4"), &json!("environment"))
    );
    assert_eq!(
        stderr,
        "warning: MXNET_ENGINE_TYPE is not a setting of opweave; did you mean OPWEAVE_ENGINE_TYPE?\n"
    );
    assert_eq!(opweave(root(), "OPWEAVE_LOG=off MXNET_ENGINE_TYPE=NaiveEngine env").2, "");
}

#[test]
fn ops_shows_what_a_plugin_says_of_itself() {
    let folder = folder();
    let operators: Vec<Value> =
        serde_json::from_str(&opweave(folder.path(), "ops --plugin probe.so --json").1).unwrap();
    let sleep = operators.iter().find(|operator| operator["name"] == "Sleep").unwrap();
    assert_eq!((&sleep["never_blocks"], &sleep["attrs"][0]["name"]), (&json!(false), &json!("ms")));
    let text = opweave(folder.path(), "ops --plugin probe.so").1;
    assert!(
        text.contains("probe.Sleep (plugin probe, opset 1 and later, cpu, custom-op pool)"),
        "{text}"
    );
}

#[test]
fn a_folder_that_is_no_plugin_is_refused_before_anything_is_built() {
    for folder in [".", "ops"] {
        let output = Command::new(built("opweave"))
            .args(["ops", "--plugin", folder])
            .current_dir(root())
            .output()
            .unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert!(stderr.contains("crate-type") && !stderr.contains("Compiling"), "{stderr}");
    }
}

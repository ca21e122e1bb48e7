//! Every example that is meant to work passes `opweave check`, and so does the manual's C.

use std::fs;
use std::path::Path;
use std::process::Command;

use opweave_tests::{built, plugin, root};

use crate::redis::{self, Server, endpoint};
use crate::{folder, nms, opweave};

/// Each of that many operators must be checked, without a fault or a warning.
fn assert_passes(library: &Path, arguments: &str, operators: usize) {
    let report = opweave(root(), "check", library, arguments);
    let sum = format!("{operators} ok, 0 with warnings, 0 not checked, 0 with faults");
    assert!(report.contains(&sum), "{report:#?}");
}

#[test]
fn the_rust_examples_pass() {
    let examples =
        [("experts", 1), ("image", 3), ("search", 2), ("snake", 2), ("speech", 3), ("text", 5)];
    for (example, operators) in examples {
        assert_passes(&plugin(example), "", operators);
    }
    let all = fs::read_dir(folder("")).unwrap().count();
    assert_eq!(
        all,
        examples.len() + ["generate", "lookup", "nms", "probe"].len(),
        "an example is not checked"
    );
}

#[test]
fn probe_passes_but_for_its_crash_and_its_hang() {
    let mut check = Command::new(built("opweave"));
    let output = check.args(["check", "--timeout=2"]).arg(plugin("probe")).output().unwrap();
    let report = String::from_utf8(output.stdout).unwrap();
    let sum = "6 ok, 0 with warnings, 0 not checked, 2 with faults";
    for words in ["probe.Crash: it crashes", "probe.Hang: it hangs", sum] {
        assert!(report.contains(words), "{report}");
    }
}

#[test]
fn lookup_passes_with_a_server() {
    let Some(server) = redis::is_installed().then(Server::start) else { return };
    assert_passes(&plugin("lookup"), &format!("--option endpoint={}", endpoint(server.port)), 2);
}

#[test]
fn nms_passes() {
    let scratch = tempfile::tempdir().unwrap();
    assert_passes(&nms::make(scratch.path()), "", 1);
}

#[test]
fn the_c_in_the_manual_passes() {
    let manual = fs::read_to_string(root().join("docs/plugins.md")).unwrap();
    let blocks: Vec<_> = manual.split("```").filter_map(|part| part.strip_prefix("c\n")).collect();
    let [code] = blocks[..] else { panic!("the manual has {} blocks of C", blocks.len()) };
    let scratch = tempfile::tempdir().unwrap();
    fs::write(scratch.path().join("plugin.c"), code).unwrap();
    let mut cc = Command::new("cc");
    cc.args("-std=c99 -pedantic -Wall -Werror -shared -fPIC plugin.c -o libdemo.so -I".split(' '));
    cc.arg(root().join("plugins/abi/include")).current_dir(&scratch);
    assert!(cc.status().expect("cc runs").success());
    assert_passes(&scratch.path().join("libdemo.so"), "", 1);
}

//! C programs on libopweave. `C_RUNNER` names a command to run them under, such as Valgrind.

use std::fs;
use std::path::Path;
use std::process::Command;

use opweave_tests::{built, compile, root};

const BOTH_MODES: &[&str] = &["threaded", "naive"];

/// Builds a program of `tests/fixtures/embed` as a user would, and runs it in a folder of its own.
fn check(name: &str, modes: &[&str], arguments: &[&str], prepare: impl Fn(&Path)) {
    let (build, library) = (tempfile::tempdir().unwrap(), built("libopweave.so"));
    let (program, libraries) = (build.path().join(name), library.parent().unwrap());
    let mut cc = Command::new("cc");
    cc.args("-std=c99 -pedantic -Wall -Wextra -Werror -g -pthread".split(' '));
    cc.args(["-Iengine/capi/include", "-Itests/fixtures/embed"]);
    cc.arg(format!("tests/fixtures/embed/{name}.c"))
        .arg("-L")
        .arg(libraries)
        .args(["-lopweave", "-ldl"]);
    assert!(cc.arg("-o").arg(&program).current_dir(root()).status().unwrap().success());

    let runner = std::env::var("C_RUNNER").unwrap_or_default();
    for mode in modes {
        let folder = tempfile::tempdir().unwrap();
        prepare(folder.path());
        let mut run = Command::new("timeout");
        run.arg("300").args(runner.split_whitespace()).arg(&program).args(arguments);
        run.env("LD_LIBRARY_PATH", libraries).env("OPWEAVE_ENGINE_TYPE", mode);
        // A misspelt setting, which only a log callback may hear of.
        let output = run.env("OPWEAVE_ENGINE", "1").current_dir(&folder).output().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.success() && errors.is_empty(),
            "{mode}, {}: {errors}",
            output.status
        );
        assert_eq!(output.stdout, b"ok\n");
    }
}

#[test]
fn operations_keep_their_order() {
    check("scheduler", BOTH_MODES, &[], |_| ());
}

#[test]
fn tensors_cross_without_copies() {
    check("tensors", BOTH_MODES, &[], |_| ());
}

#[test]
fn tensors_stay_on_a_gpu() {
    check("gpu", BOTH_MODES, &[], |folder| {
        std::os::unix::fs::symlink(built("libopweave_cuda_sim.so"), folder.join("driver.so"))
            .unwrap();
    });
}

#[test]
fn containers_and_narrow_types_cross() {
    check("containers", BOTH_MODES, &[], |_| ());
}

#[test]
fn runs_call_back_stop_and_log() {
    check("runs", BOTH_MODES, &[], |_| ());
}

#[test]
fn an_engine_ends_by_itself_where_nobody_can_wait_for_it() {
    check("runs", &["threaded"], &["unjoined"], |_| ());
}

#[test]
fn plugins_load_and_are_replaced() {
    check("plugins", BOTH_MODES, &[], |folder| {
        compile("tally", folder.join("tally.so"), &[]);
        compile("plain", folder.join("plain.so"), &[]);
        compile("versioned", folder.join("1.so"), &["-DVERSION=1"]);
        compile("versioned", folder.join("2.so"), &["-DVERSION=2"]);
    });
}

#[test]
fn a_program_is_the_worker_of_its_isolated_plugin() {
    check("isolated", BOTH_MODES, &[], |folder| {
        fs::copy(built("libopweave_probe.so"), folder.join("probe.so")).unwrap();
    });
}

#[test]
fn the_header_only_adds_to_the_first_version() {
    check("frozen", &["threaded"], &[], |_| ());
}

#[test]
fn every_function_survives_nulls() {
    let read = |path| fs::read_to_string(root().join(path)).unwrap();
    let (header, program) =
        (read("engine/capi/include/opweave.h"), read("tests/fixtures/embed/nulls.c"));
    let heads = header.lines().filter_map(|line| line.split_once('(')?.0.rsplit([' ', '*']).next());
    let functions: Vec<_> = heads.filter(|name| name.starts_with("opweave_")).collect();
    assert!(functions.contains(&"opweave_predictor_run"));
    for function in functions {
        assert!(program.contains(&format!("{function}(")), "nulls.c does not call {function}");
    }
    check("nulls", &["threaded"], &[], |_| ());
}

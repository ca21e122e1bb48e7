//! `opweave check`, and plugin options.

use opweave_tests::{built, compile, plugin};
use tempfile::tempdir;

use crate::opweave;

#[test]
fn each_planted_fault_is_named_under_its_operator() {
    let folder = tempdir().unwrap();
    compile("faults", folder.path().join("faults.so"), &[]);
    let (status, stdout, _) = opweave(folder.path(), "check faults.so --timeout 1.5");
    assert_eq!(status, 1, "{stdout}");
    for (operator, label, finding) in [
        ("Sound", "ok", " cases"),
        ("Crash", "FAULT", "it crashes, with signal: 6 (SIGABRT)"),
        ("Exit", "FAULT", "it ends the process, with exit status: 0"),
        ("Hang", "FAULT", "it hangs: it has not returned after 1.5s"),
        ("HangInCreate", "FAULT", "it hangs (x: f32 [3, 3])"),
        ("WritePastEnd", "FAULT", "it writes past the end of output `y`"),
        ("WriteBeforeStart", "FAULT", "it writes before the start of output `y`"),
        ("WritePastScratch", "FAULT", "it writes past the end of a block of 10 bytes"),
        ("WritePastBlock", "FAULT", "it writes past the end of a block of 12 bytes"),
        ("WriteInput", "FAULT", "it writes to input `x`, which is read-only"),
        (
            "LeaveTail",
            "FAULT",
            "leaves 1 of the 9 elements of output `y` unwritten, from element 8",
        ),
        ("LeaveUnset", "FAULT", "it did not set output `y`"),
        ("Accumulate", "FAULT", "output `y` depends on memory that was never written"),
        ("InferShape", "FAULT", "it infers f32 [3], but output `y` is f32 [0]"),
        ("InferType", "FAULT", "it infers f64 [3, 3], but output `y` is f32 [3, 3]"),
        (
            "InferOtherAxis",
            "FAULT",
            "infers f32 [3, 3] for unknown sizes, but output `y` is f32 [3, 4]",
        ),
        ("Drift", "FAULT", "it is declared pure, but output `y` changes between runs"),
        ("Race", "FAULT", "its results change under concurrent calls"),
        ("ReuseWrongly", "FAULT", "when it may reuse its inputs"),
        ("CrashOnEmpty", "FAULT", "(x: f32 [0, 0])"),
        ("SkipScalar", "FAULT", "unwritten, from element 0 (x: f32 [])"),
        ("LoseToken", "FAULT", "its token is not completed"),
        ("Sleep", "warning", "it promises never to block, but spends"),
        ("WrongExample", "FAULT", "output `y` has 4 at element 1, not 5 (example 1)"),
        ("KeepFirstSize", "FAULT", "it writes past the end of output `y`"),
        ("Coin", "ok", " cases"),
        ("RefuseAll", "warning", "it refuses every made-up call, so give it an example: no"),
    ] {
        let start = format!("{label:8} faults.{operator}: ");
        let is_it = |line: &str| line.starts_with(&start) && line.contains(finding);
        assert!(stdout.lines().any(is_it), "no {start}{finding} in:\n{stdout}");
    }
    assert!(
        stdout.ends_with("\n2 ok, 1 with warnings, 1 not checked, 23 with faults\n"),
        "{stdout}"
    );
}

#[test]
fn slips_in_safe_code_are_found_and_shown_with_their_inputs() {
    let folder = tempdir().unwrap();
    std::os::unix::fs::symlink(built("libslips.so"), folder.path().join("slips.so")).unwrap();
    let (status, stdout, _) = opweave(folder.path(), "check slips.so");
    assert_eq!(status, 1, "{stdout}");
    for (operator, label, finding, input) in [
        ("Cut", "FAULT", "it mishandles multi-byte characters: panicked at", "aéé"),
        ("CutBytes", "FAULT", "output `starts` is not UTF-8", "éé"),
        ("Carry", "FAULT", "it carries something from one row of a batch to the next", " = ["),
        ("Cumulate", "ok", " cases", ""),
        ("Centre", "ok", " cases", ""),
        ("Share", "FAULT", "an empty or blank string: output `shares` has NaN", "\"\""),
        ("Leak", "FAULT", "it leaks about 102", "x: f32"),
        ("Drip", "FAULT", "it leaks about 8 KiB", "x: f32"),
        ("Gather", "warning", "index out of bounds", "-1"),
        ("Square", "FAULT", "its backward operator `SquareGrad` gives", " = ["),
        ("SquareGrad", "ok", " cases", ""),
    ] {
        let start = format!("{label:8} slips.{operator}: ");
        let is_it =
            |line: &str| line.starts_with(&start) && line.contains(finding) && line.contains(input);
        assert!(stdout.lines().any(is_it), "no {start}{finding} in:\n{stdout}");
    }
}

#[test]
fn a_files_needs_are_listed_and_one_that_does_not_load_is_explained() {
    let folder = tempdir().unwrap();
    compile("openmp", folder.path().join("openmp.so"), &["-fopenmp"]);
    let (_, stdout, _) = opweave(folder.path(), "check openmp.so");
    let needs = stdout.lines().next().unwrap();
    assert!(
        needs.starts_with("openmp.so needs libgomp.so.1, ") && needs.contains(", glibc 2."),
        "{needs}"
    );

    compile("faults", folder.path().join("crash.so"), &["-DCRASH_IN_INIT"]);
    compile("plain", folder.path().join("unresolved.so"), &["-DUNRESOLVED"]);
    for (file, expected, message) in [
        ("crash.so", 1, "(while loading)"),
        ("unresolved.so", 2, "absent_function"),
        ("absent.so", 2, "absent.so: No such file"),
    ] {
        let (status, _, stderr) = opweave(folder.path(), &format!("check {file}"));
        assert!(status == expected && stderr.contains(message), "{file}: {status}: {stderr}");
    }
}

#[test]
fn options_go_to_the_plugin_before_them() {
    let folder = tempdir().unwrap();
    for name in ["unruly", "probe"] {
        std::os::unix::fs::symlink(plugin(name), folder.path().join(name)).unwrap();
    }
    for (line, expected, message) in [
        ("ops --plugin probe --plugin unruly --option panic=set-up", 2, "in set-up"),
        ("ops --plugin probe --option panic=set-up --plugin unruly", 2, "it has no option `panic`"),
        ("ops --option panic=run --plugin unruly", 2, "must come after the --plugin"),
        ("CUSTOM_OP_PATH=unruly ops --plugin unruly --option panic=run", 0, "unruly.Tour"),
        ("check unruly --option panic=run", 1, "FAULT    unruly.Tour: it panicked at "),
    ] {
        let (status, stdout, stderr) = opweave(folder.path(), line);
        let printed = stdout + &stderr;
        assert!(status == expected && printed.contains(message), "{line}: {status}: {printed}");
    }
}

//! Bulk jobs: ids, bad records, and going on after a kill.

use std::fmt::Write;
use std::fs;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use opweave_tests::{compile, plugin};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{command, opweave};

/// A folder with `pick.toml`, which gives ten times `x`, and fails unless that is from 0 to 9.
fn folder(files: &[(&str, &[u8])]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let pick = "version = 1\noutputs.y = 'y'\ninputs.x = { type = 'i64', shape = ['batch'] }\n\
        constants.tens = { type = 'i64', value = [0, 10, 20, 30, 40, 50, 60, 70, 80, 90] }\n\
        nodes.y = { op = 'Gather', inputs = ['tens', 'x'] }";
    let echo =
        "version = 1\noutputs.y = 'text'\ninputs.text = { type = 'string', shape = ['batch'] }";
    let same = "version = 1\noutputs.z = 'x'\ninputs.x = { type = 'i64', shape = ['batch'] }";
    let graphs = [("pick.toml", pick), ("echo.toml", echo), ("same.toml", same)];
    for (name, content) in graphs.map(|(name, it)| (name, it.as_bytes())).iter().chain(files) {
        fs::write(folder.path().join(name), content).unwrap();
    }
    std::os::unix::fs::symlink(plugin("probe"), folder.path().join("probe.so")).unwrap();
    folder
}

fn objects(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// The rows of a job that must succeed.
#[track_caller]
fn rows(folder: &Path, line: &str) -> Value {
    let (status, stdout, stderr) = opweave(folder, &format!("run {line} --output -"));
    assert_eq!(status, 0, "{stderr}");
    objects(&stdout).into()
}

fn rejects(folder: &Path) -> Vec<Value> {
    objects(&fs::read_to_string(folder.join("bad.jsonl")).unwrap())
}

#[track_caller]
fn assert_fails(folder: &Path, line: &str, expected: i32, words: &str) {
    let (status, _, stderr) = opweave(folder, &format!("run {line}"));
    assert!(status == expected && stderr.contains(words), "{line}: {status}: {stderr}");
}

#[test]
fn every_kind_of_bad_record_is_set_aside_with_its_place_its_id_and_its_cause() {
    let csv = b"id,x\na,\n007,1\nb,one\nc\nd,1,2\ne,\"1\"2\nf\xe9,1\ng,77\nh,\0\n008,2\n";
    let jsonl =
        b"{oops\n{\"id\":\"i\"}\n{\"id\":\"009\",\"x\":3}\n{\"id\":\"j\",\"x\":null}\n{\"x\":4}\n";
    let folder = folder(&[("a.csv", csv), ("b.jsonl", jsonl)]);
    for mode in ["threaded", "naive"] {
        let line = "run pick.toml --data a.csv b.jsonl --keep id --rejects bad.jsonl --clones 2";
        let line = format!("OPWEAVE_ENGINE_TYPE={mode} {line} --batch 3 --output out.parquet");
        let (status, _, stderr) = opweave(folder.path(), &line);
        assert!(
            status == 0 && stderr.contains("4 written and 11 rejected, to bad.jsonl"),
            "{stderr}"
        );
        let found = rejects(folder.path());
        let expected = [
            (2, json!("a"), "column `x`: the value is missing"),
            (4, json!("b"), "column `x`: `one` is not a number"),
            (5, json!("c"), "the row has only 1"),
            (6, json!("d"), "the row has 3 cells"),
            (7, json!("e"), "column 2: there is text after the closing quote"),
            (8, json!("f\u{fffd}"), "not valid UTF-8"),
            (9, json!("g"), "node `y` (Gather): "),
            (10, json!("h"), ""),
            (1, json!(null), "not valid JSON"),
            (2, json!("i"), "key `x`: the object lacks it"),
            (4, json!("j"), "key `x`: the value is missing"),
        ];
        assert_eq!(found.len(), expected.len());
        for (found, (line, id, cause)) in found.iter().zip(expected) {
            let has_cause = found["error"].as_str().unwrap().starts_with(cause);
            assert!(found["line"] == line && found["kept"]["id"] == id && has_cause, "{found}");
        }
        assert_eq!(
            (&found[1]["text"], &found[6]["inputs"]),
            (&json!("b,one"), &json!({ "x": 77 }))
        );
        assert_eq!(
            rows(folder.path(), "same.toml --data out.parquet --column x=y --keep id"),
            json!([{ "id": "007", "z": 10 }, { "id": "008", "z": 20 }, { "id": "009", "z": 30 }, { "id": null, "z": 40 }])
        );
    }
}

#[test]
fn without_rejects_it_stops_at_the_record_and_a_folder_goes_on_from_there() {
    let folder = folder(&[("a.csv", b"x\n1\n2\n77\n3\n\n4\n"), ("all.csv", b"x\n77\n88\n")]);
    let job = "pick.toml --data a.csv --output out/";
    assert_fails(folder.path(), job, 1, "a.csv: line 4: node `y` (Gather)");
    assert_fails(folder.path(), job, 1, "add `--rejects FILE.jsonl`; the rows so far are saved");
    let (status, _, stderr) = opweave(folder.path(), &format!("run {job} --rejects bad.jsonl"));
    assert!(
        status == 0 && stderr.contains("after 2 in earlier runs; 4 written and 2 rej"),
        "{stderr}"
    );
    let parts = "--data out/part-000000.parquet out/part-000001.parquet --column x=y";
    assert_eq!(
        rows(folder.path(), &format!("same.toml {parts}")),
        json!([{ "z": 10 }, { "z": 20 }, { "z": 30 }, { "z": 40 }])
    );
    assert_fails(
        folder.path(),
        "pick.toml --data all.csv --rejects bad.jsonl",
        2,
        "every record is bad",
    );
    assert_eq!(rejects(folder.path()).len(), 2);
}

#[test]
fn a_folder_refuses_a_job_that_is_not_its_own() {
    let folder = folder(&[("a.csv", b"id,x\n1,1\n2,\n"), ("other.jsonl", b"precious")]);
    let (path, job) =
        (|name: &str| folder.path().join(name), "--data a.csv --output out/ --rejects bad.jsonl");
    assert_eq!(opweave(folder.path(), &format!("run pick.toml {job}")).0, 0);
    assert_eq!(
        opweave(folder.path(), &format!("run pick.toml {}", job.replace("bad", "other"))).0,
        0
    );
    let refuses = |line: &str, words| assert_fails(folder.path(), line, 2, words);
    refuses(&format!("same.toml {job}"), "another graph");
    refuses(&format!("pick.toml {job} --keep id"), "other columns");
    assert_eq!(fs::read(path("other.jsonl")).unwrap(), b"precious");
    let lock = fs::File::open(path("out")).unwrap();
    lock.lock().unwrap();
    refuses(&format!("pick.toml {job}"), "another job is writing there");
    lock.unlock().unwrap();
    let (status, _, stderr) = opweave(folder.path(), &format!("run pick.toml {job} --batch 7"));
    assert!(status == 0 && stderr.starts_with("ran 0 records"), "{stderr}");
    assert_eq!(rejects(folder.path()).len(), 1);
    fs::write(path("a.csv"), "id,x\n1,2\n2,\n").unwrap();
    refuses(&format!("pick.toml {job}"), "other data");
    fs::rename(path("out/part-000000.parquet"), path("out/part-000001.parquet")).unwrap();
    refuses(&format!("pick.toml {job}"), "part-000000.parquet is missing");
}

#[test]
fn mistakes_in_a_job_are_named_before_it_runs() {
    let folder = folder(&[("a.csv", b"id,x,y\n1,1,1\n"), ("b.jsonl", b"{\"id\":2,\"x\":1}")]);
    fs::hard_link(folder.path().join("a.csv"), folder.path().join("link.jsonl")).unwrap();
    for (line, words) in [
        ("--data a.csv --keep name", "there is no column `name`; there are `id`, `x`, `y`"),
        ("--data b.jsonl --keep name", "there is no key `name`; there are `id`, `x`"),
        ("--data a.csv --keep y", "the graph has an output of that name"),
        ("--data a.csv --keep id,id", "kept twice"),
        ("--data a.csv b.jsonl --keep id", "b.jsonl: `id` is i64, but string in a.csv"),
        ("--data a.csv absent.csv", "absent.csv"),
        ("--data a.csv b.jsonl --rejects b.jsonl", "b.jsonl is read by this run"),
        ("--data a.csv --rejects bad.csv", "JSON Lines"),
        ("--data a.csv --rejects link.jsonl --output -", "a.csv is read by this job"),
        ("--data a.csv --rejects out/bad.jsonl --output out/", "cannot go into the folder"),
        ("--data a.csv --rejects o.jsonl --output ./o.jsonl", "cannot be the same file"),
        ("--text x=1", "--text gives only strings"),
    ] {
        assert_fails(folder.path(), &format!("pick.toml {line}"), 2, words);
    }
    assert_eq!(
        rows(folder.path(), "--data a.csv b.jsonl pick.toml"),
        json!([{ "y": 10 }, { "y": 10 }])
    );
}

#[test]
fn json_keys_may_be_nested_and_kept_values_stay_as_they_are() {
    let jsonl =
        br#"{"id": 12345678901234567890123, "p": 3, "a": {"b": {"c": "one"}, "tags": [1, {}]}}
        {"id": "two", "p": 3.5, "a": {"b.c": "two", "tags": null}}"#;
    let folder = folder(&[("a.jsonl", jsonl), ("a.txt", b"one\n\nthree")]);
    let job = "run echo.toml --data a.jsonl --column text=a.b.c --keep id,p,a.tags --output";
    let lines = [
        r#"{"id":12345678901234567890123,"p":3,"a.tags":[1, {}],"y":"one"}"#,
        r#"{"id":"two","p":3.5,"a.tags":null,"y":"two"}"#,
    ];
    assert!(opweave(folder.path(), &format!("{job} -")).1.lines().eq(lines));
    assert_eq!(opweave(folder.path(), &format!("{job} out.parquet")).0, 0);
    assert_eq!(
        rows(folder.path(), "echo.toml --data out.parquet --column text=id --keep p,a.tags"),
        json!([{ "p": 3.0, "a.tags": "[1, {}]", "y": "12345678901234567890123" }, { "p": 3.5, "a.tags": null, "y": "two" }])
    );
    assert_eq!(
        rows(folder.path(), "echo.toml --data a.txt --keep line")[2],
        json!({ "line": 3, "y": "three" })
    );
    assert_eq!(rows(folder.path(), "echo.toml --text text=a=b"), json!([{ "y": "a=b" }]));
}

#[test]
fn a_batch_with_effects_is_not_run_twice_and_a_failure_that_may_pass_rejects_nothing() {
    let graph = |nodes: &str| {
        format!(
            "version = 1\noutputs.y = 'y'\ninputs.x = {{ type = 'f32', shape = ['batch'] }}\n{nodes}"
        )
    };
    let crash =
        "nodes.y = { op = 'probe.Crash', inputs = ['z'] }\nnodes.z = { inputs = ['x'], op = ";
    let folder = folder(&[
        ("a.csv", b"x\n-1\n2\n"),
        ("fail.toml", graph("nodes.y = { op = 'probe.Fail', inputs = ['x'] }").as_bytes()),
        ("pure.toml", graph(&format!("{crash}'Identity' }}")).as_bytes()),
        ("effect.toml", graph(&format!("{crash}'probe.Identity' }}")).as_bytes()),
        ("tally.toml", graph("nodes.y = { op = 'tally.Tally', inputs = ['x'] }").as_bytes()),
        ("b.csv", b"x\n1\nbad\n"),
    ]);
    let job = "--plugin probe.so --isolate --data a.csv --rejects bad.jsonl";
    assert_fails(folder.path(), &format!("fail.toml {job} --batch 1"), 1, "as requested");
    assert_fails(folder.path(), &format!("effect.toml {job}"), 1, "use `--batch 1`");
    for line in ["pure.toml", "effect.toml --batch 1"] {
        assert_eq!(rows(folder.path(), &format!("{line} {job}")), json!([{ "y": 2.0 }]));
        assert!(rejects(folder.path())[0]["error"].as_str().unwrap().contains("SIGSEGV"));
    }
    compile("tally", folder.path().join("tally.so"), &[]);
    let job = "tally.toml --plugin tally.so --data b.csv --output out/";
    assert_fails(folder.path(), job, 2, "b.csv: line 3");
    assert_fails(folder.path(), job, 2, "has lost its ordered state");
}

#[test]
fn a_job_that_is_killed_again_and_again_ends_with_each_record_once() {
    let records = std::env::var("JOB_RECORDS").map_or(160_000, |it| it.parse().unwrap());
    let x = |id: u64| match id.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 54 {
        0 => "".into(),
        1 => "77".into(),
        _ => (id % 10).to_string(),
    };
    let file = |ids: std::ops::Range<u64>| {
        ids.fold("id,x\n".to_owned(), |mut all, id| {
            _ = writeln!(all, "{id},{}", x(id));
            all
        })
    };
    let [a, b] = [0..records / 3, records / 3..records].map(file);
    let folder = folder(&[("a.csv", a.as_bytes()), ("b.csv", b.as_bytes())]);
    let job =
        "run pick.toml --data a.csv b.csv --keep id --rejects bad.jsonl --output out/ --batch 256";
    let parts = || {
        let all = fs::read_dir(folder.path().join("out")).into_iter().flatten();
        let mut all: Vec<_> = all.map(|it| it.unwrap().path().display().to_string()).collect();
        all.sort();
        all
    };
    let size = || fs::metadata(folder.path().join("bad.jsonl")).map_or(0, |it| it.len());
    let mut kills = 0;
    for turn in 0..10_u64 {
        let (before, mut child) = (
            (parts().len(), size()),
            command(folder.path(), job).stderr(Stdio::null()).spawn().unwrap(),
        );
        // Some die as they start, some with rejects that no part covers, and some just after a part.
        let may_die = || {
            [true, size() > before.1, true, size() > before.1, parts().len() > before.0]
                [turn as usize % 5]
        };
        while child.try_wait().unwrap().is_none() && !may_die() {
            std::thread::sleep(Duration::from_millis(1));
        }
        std::thread::sleep(Duration::from_millis(turn * 37 % 23));
        child.kill().unwrap();
        kills += usize::from(!child.wait().unwrap().success());
    }
    let (status, _, summary) = opweave(folder.path(), job);
    let (bad, good): (Vec<_>, Vec<_>) = (0..records).partition(|&id| x(id).len() != 1);
    let counts = format!("{} written and {} rejected", good.len(), bad.len());
    assert!(status == 0 && kills >= 5 && summary.contains(&counts), "{kills}: {summary}");
    let line = format!(
        "run same.toml --data {} --column x=y --keep id --output - --batch 999",
        parts().join(" ")
    );
    let expected = good.iter().map(|id| format!(r#"{{"id":"{id}","z":{}}}"#, id % 10 * 10));
    assert!(opweave(folder.path(), &line).1.lines().eq(expected));
    let ids = rejects(folder.path()).into_iter().map(|it| it["kept"]["id"].clone());
    assert!(ids.eq(bad.iter().map(|id| json!(id.to_string()))));
}

#[test]
fn no_other_key_stands_in_for_one_that_is_missing() {
    let jsonl = br#"{"id": "a", "lang": "en"}
        {"id": "b", "_id": "m", "lang": "de", "text": "hallo"}
        {"_id": "n", "text": "salut"}"#;
    let folder = folder(&[("a.jsonl", jsonl), ("a.csv", b"id,title\n1,a\n")]);
    assert_eq!(
        rows(folder.path(), "echo.toml --data a.jsonl --keep id --rejects bad.jsonl"),
        json!([{ "id": "b", "y": "hallo" }, { "id": null, "y": "salut" }])
    );
    assert_fails(
        folder.path(),
        "echo.toml --data a.csv --keep title",
        2,
        "no column is named `text`",
    );
    assert_fails(folder.path(), "echo.toml --data a.csv --keep id", 0, "so it takes `title`");
}

#[test]
fn a_job_resumes_only_with_its_own_rejects_and_sets_no_hang_of_this_process_aside() {
    let hang = "version = 1\noutputs.y = 'y'\ninputs.x = { type = 'f32', shape = ['batch'] }\n\
        nodes.y = { op = 'probe.Hang', inputs = ['x'] }";
    let folder = folder(&[
        ("a.csv", b"x\nbad\n1\n-1\n2\n"),
        ("g.toml", hang.as_bytes()),
        ("other.jsonl", b"precious"),
    ]);
    let job = "run g.toml --plugin probe.so --data a.csv --batch 1 --output out/ --rejects";
    let (status, _, stderr) =
        opweave(folder.path(), &format!("CUSTOM_OP_TIMEOUT_MS=300 {job} bad.jsonl"));
    assert!(status == 1 && stderr.contains("no record is set aside"), "{stderr}");
    assert_fails(folder.path(), &format!("{} other.jsonl", &job[4..]), 2, "name the same file");
    assert_eq!(fs::read(folder.path().join("other.jsonl")).unwrap(), b"precious");
    let (_, _, stderr) =
        opweave(folder.path(), &format!("CUSTOM_OP_TIMEOUT_MS=300 {job} bad.jsonl --isolate"));
    assert!(stderr.contains("2 written and 2 rejected"), "{stderr}");
}

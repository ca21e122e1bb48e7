//! What is left of workers, in the host's process and after it.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;
use std::{env, fs, thread};

use opweave::{Config, ErrorKind, LoadOptions};
use opweave_tests::{built, isolate, plugin, with};

use crate::{assert_fails, kill, plain, run, single, until};

const IN_CHILD: &str = "ISOLATION_TEST_IN_CHILD";

/// This program, for one test of this module.
fn alone(test: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", "--nocapture", &format!("processes::{test}")]).env(IN_CHILD, "1");
    command
}

fn count(folder: &str) -> usize {
    fs::read_dir(folder).unwrap().count()
}

/// A field of a process's `stat` file, counted from its state.
fn stat(pid: u32, field: usize) -> Option<String> {
    let text = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    Some(text.rsplit_once(") ")?.1.split(' ').nth(field)?.into())
}

pub(crate) fn children() -> Vec<u32> {
    let all = fs::read_dir("/proc").unwrap().flatten();
    let all = all.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    all.filter(|&pid| stat(pid, 1) == Some(std::process::id().to_string())).collect()
}

fn resident_bytes() -> usize {
    stat(std::process::id(), 21).unwrap().parse::<usize>().unwrap() * 4096
}

fn assert_passes_alone(test: &str) {
    let output = alone(test).output().unwrap();
    let [printed, errors] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(printed.contains("1 passed"), "{printed}{errors}");
}

#[test]
fn a_restart_keeps_the_folder_and_the_environment_of_the_loading() {
    if env::var_os(IN_CHILD).is_none() {
        return assert_passes_alone(
            "a_restart_keeps_the_folder_and_the_environment_of_the_loading",
        );
    }
    crate::isolated(
        |_| {},
        |engine| {
            let place = || run(&plain(engine, "rogue.Place"), 0.0).unwrap_err().to_string();
            let before = place();
            env::set_current_dir("/").unwrap();
            // SAFETY: no other test runs in this process, and the engine is idle.
            unsafe { env::set_var("ROGUE", "changed") };
            assert_fails(run(&plain(engine, "rogue.Chain"), -1.0), ErrorKind::Crashed, "SIGABRT");
            assert_eq!(place(), before);
        },
    );
}

#[test]
fn the_memory_limit_covers_child_processes_and_counts_what_they_share_once() {
    crate::isolated(
        |config| config.custom_op_memory_limit = 70 << 20,
        |engine| {
            let fork = plain(engine, "rogue.ForkAndHoard");
            assert_eq!(run(&fork, 1.0).unwrap(), 1.0);
            assert_fails(run(&fork, -1.0), ErrorKind::OutOfMemory, "MiB, more than");
        },
    );
}

#[test]
fn in_ten_thousand_runs_only_the_guilty_fail_and_nothing_leaks() {
    if env::var_os(IN_CHILD).is_none() {
        return assert_passes_alone("in_ten_thousand_runs_only_the_guilty_fail_and_nothing_leaks");
    }
    let configure = |config: &mut Config| {
        isolate(config);
        config.custom_op_timeout = Duration::from_millis(600);
        config.custom_op_idle_timeout = Duration::from_millis(50);
    };
    let use_of_system = || (count("/proc/self/task"), count("/proc/self/fd"), children().len());
    plugin("probe");
    let without_engine = use_of_system();
    with(configure, move |engine| {
        let crash = |how: &str| single(engine, "probe.Crash", |node| node.attr("how", how));
        let cases = [
            (crash("segv"), ErrorKind::Crashed, "SIGSEGV"),
            (crash("abort"), ErrorKind::Crashed, "SIGABRT"),
            (crash("exit"), ErrorKind::Crashed, "exited with status 3"),
            (plain(engine, "probe.Hang"), ErrorKind::Deadline, "CUSTOM_OP_TIMEOUT_MS"),
        ];
        let runs = |count: usize, period: usize| {
            let next = AtomicUsize::new(1);
            let caller = || {
                for number in std::iter::repeat_with(|| next.fetch_add(1, Relaxed))
                    .take_while(|&it| it <= count)
                {
                    let (predictor, kind, cause) = &cases[(number + number / period) % 4];
                    if number % period != 0 {
                        assert_eq!(run(predictor, number as f32).unwrap(), number as f32);
                        continue;
                    }
                    let error = run(predictor, -1.0).unwrap_err();
                    assert_eq!((error.node(), error.plugin()), (Some("n"), Some("probe")));
                    assert_fails(Err::<(), _>(error), *kind, cause);
                }
            };
            thread::scope(|scope| (0..8).for_each(|_| drop(scope.spawn(caller))));
            assert_eq!(run(&cases[0].0, 1.0).unwrap(), 1.0);
            let lanes =
                || fs::read_to_string("/proc/self/maps").unwrap().matches("opweave-lane").count();
            until(|| engine.scheduler().stats().custom_op_threads == 0 && lanes() <= 1);
        };
        runs(500, 100);
        let (before, memory) = (use_of_system(), resident_bytes());
        runs(10_000, 100);
        // One idle lane may be there or not.
        until(
            || matches!(use_of_system(), (threads, files, 1) if threads <= before.0 && files <= before.1 + 1),
        );
        assert!(resident_bytes() < memory + (4 << 20), "{memory}, then {}", resident_bytes());
        assert!(engine.scheduler().stats().worker_restarts >= 25);
    });
    assert!(children().is_empty());
    assert_eq!(use_of_system().1, without_engine.1);
}

#[test]
fn a_killed_host_leaves_no_worker_and_no_file() {
    if env::var_os(IN_CHILD).is_some() {
        return with(isolate, |engine| {
            let mut how = LoadOptions::default();
            how.replaceable = true;
            // The thread that has started a worker may end long before it.
            // SAFETY: it is isolated.
            let load = || unsafe { engine.load_plugin_as(env::var(IN_CHILD).unwrap(), &how) };
            thread::scope(|scope| scope.spawn(load).join()).unwrap().unwrap();
            let pid = run(&plain(engine, "rogue.Pid"), 0.0).unwrap();
            let helper = run(&plain(engine, "rogue.Spawn"), 0.0).unwrap() as u32;
            kill(pid as u32, libc::SIGSTOP);
            let hang = plain(engine, "probe.Hang");
            let hung = crate::start(&hang, -1.0);
            assert_eq!(engine.scheduler().stats().worker_restarts, 0);
            println!("\nworkers {:?}", [children(), vec![helper]].concat());
            _ = hung.wait();
        });
    }
    let folder = tempfile::tempdir().unwrap();
    let library = folder.path().join("rogue.so");
    fs::copy(built("librogue.so"), &library).unwrap();
    let mut host = alone("a_killed_host_leaves_no_worker_and_no_file");
    let host = host.env(IN_CHILD, &library).env("TMPDIR", folder.path()).current_dir(&folder);
    let mut host = host.stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(host.stdout.take().unwrap()).lines().map(Result::unwrap);
    let workers = lines.find_map(|line| serde_json::from_str(line.strip_prefix("workers ")?).ok());
    host.kill().unwrap();
    host.wait().unwrap();
    let workers: [u32; 3] = workers.unwrap();
    let is_gone = |&pid: &u32| stat(pid, 0).is_none_or(|state| state == "Z");
    let waits = (0..30_000).take_while(|_| !workers.iter().all(is_gone));
    waits.for_each(|_| thread::sleep(Duration::from_millis(1)));
    assert!(workers.iter().all(is_gone));
    assert_eq!(count(folder.path().to_str().unwrap()), 1);
}

//! Crashes, reloads and the end, under load.

use std::io::{self, Read};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;
use std::{fs, thread};

use opweave_tests::compile;

use super::{INFER, LARGE, Reply, Server, binary_request, folder_with, single, until};

const CLIENTS: usize = 6;

/// Does `act` while clients keep sending numbers of their own. Each must get an answer that passes
/// `check`, until the server says that it closes the connection. `act` can wait for more of those.
fn under_load(server: &Server, check: impl Fn(f32, Reply) + Sync, act: impl FnOnce(&dyn Fn())) {
    struct Stop<'s>(&'s AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, SeqCst);
        }
    }
    let (is_over, sent) = (AtomicBool::new(false), AtomicUsize::new(0));
    let work = |mut client: super::Client| {
        while !is_over.load(SeqCst) {
            let x = sent.fetch_add(1, SeqCst) as f32;
            let reply = client.offer(x).receive().expect("the request is not lost");
            let is_last = reply.head.contains("connection: close");
            check(x, reply);
            if is_last {
                return;
            }
        }
    };
    let more = || {
        let goal = sent.load(SeqCst) + 5 * CLIENTS;
        until(|| sent.load(SeqCst) > goal);
    };
    thread::scope(|scope| {
        let _stop = Stop(&is_over);
        for client in [(); CLIENTS].map(|()| server.connect()) {
            scope.spawn(|| work(client));
        }
        more();
        act(&more);
    });
}

fn is_echo(x: f32, reply: Reply) {
    assert_eq!(reply.y(), x);
}

#[test]
fn a_crash_of_a_plugin_fails_only_the_request_that_caused_it() {
    let server = Server::start(&single("probe.Crash", ""), "serve g.toml --plugin probe.so");
    under_load(&server, is_echo, |more| {
        for _ in 0..3 {
            server.infer(-1.0).assert_refused(500, "SIGSEGV");
            more();
        }
    });
    assert!(server.metric("worker_restarts_total") >= 3.0);
    assert_eq!(server.ask("GET /v2/health/ready", "").status, 200);
}

#[test]
fn a_crash_in_a_batch_fails_only_the_request_that_caused_it() {
    // The operator looks at its first element only.
    let graph = "version = 1\noutputs.y = 'y'\ninputs.x = { type = 'f32', shape = ['batch'] }\n[nodes]\n\
        least = { op = 'ReduceMin', inputs = ['x'] }\n\
        seen = { op = 'probe.Crash', inputs = ['least'] }\n\
        y = { op = 'Max', inputs = ['x', 'seen'] }";
    let server =
        Server::start(graph, "serve g.toml --plugin probe.so --max-batch 8 --concurrency 1");
    under_load(&server, is_echo, |more| {
        for _ in 0..3 {
            server.infer(-1.0).assert_refused(500, "SIGSEGV");
            more();
        }
    });
    assert!(server.metric("batch_rows_total") > server.metric("batches_total"));
}

#[test]
fn a_reload_drops_no_request_and_a_failed_one_keeps_the_old_graph_and_plugin() {
    let folder = folder_with(&single("versioned.Version", ""));
    let (graph, library) = (folder.path().join("g.toml"), folder.path().join("v.so"));
    let install = |flags: &[&str]| compile("versioned", library.clone(), flags);
    install(&["-DVERSION=1"]);
    let server = Server::start_in(folder, "serve g.toml --plugin v.so");
    let reload = |words: &str| {
        let before = server.log().matches(words).count();
        server.signal(libc::SIGHUP);
        until(|| server.log().matches(words).count() > before);
        server.infer(5.0).y()
    };
    let is_of_a_version = |x: f32, reply: Reply| assert!([1.0, 2.0, -x].contains(&reply.y()));
    under_load(&server, is_of_a_version, |more| {
        install(&["-DVERSION=2"]);
        assert_eq!(reload("reloaded"), 2.0);
        more();
        install(&["-DVERSION=3", "-DBROKEN"]);
        assert_eq!(reload("cannot reload"), 2.0);
        install(&["-DVERSION=3"]);
        fs::write(&graph, "nonsense").unwrap();
        assert_eq!(reload("cannot reload"), 2.0);
        fs::write(&graph, single("Neg", "")).unwrap();
        assert_eq!(reload("reloaded"), -5.0);
        more();
    });
}

#[test]
fn sigterm_answers_what_runs_and_what_waits_and_then_ends_cleanly() {
    let line = "serve g.toml --plugin probe.so --concurrency 2";
    let mut server = Server::start(&single("probe.Sleep", "ms = 10"), line);
    let mut idle = server.connect();
    under_load(&server, is_echo, |_| {
        until(|| server.metric("queued_requests") > 0.0);
        server.signal(libc::SIGTERM);
        assert!(idle.receive().is_none());
    });
    assert!(server.child.wait().unwrap().success(), "{}", server.log());
    assert_eq!(fs::read_dir(server.folder.path()).unwrap().count(), 3, "a hidden copy is left");
}

#[test]
fn while_it_drains_it_is_not_ready_and_a_second_signal_ends_it() {
    let line = "serve g.toml --plugin probe.so --timeout 9999";
    let mut server = Server::start(&single("probe.Sleep", "ms = 9_999_000"), line);
    let [mut waiting, mut probe] = [(); 2].map(|()| server.connect());
    waiting.offer(1.0);
    until(|| server.metric("running_batches") == 1.0);
    server.signal(libc::SIGTERM);
    until(|| probe.send("GET /v2/health/ready", "").receive().unwrap().status == 503);
    server.signal(libc::SIGTERM);
    assert_eq!(server.child.wait().unwrap().code(), Some(1));
}

#[test]
fn it_is_not_ready_while_a_worker_cannot_start() {
    let folder = folder_with(&single("probe.Crash", ""));
    let [worker, is_broken] = ["worker", "broken"].map(|name| folder.path().join(name));
    let real = opweave_tests::built("opweave");
    let script = format!("#!/bin/sh\n[ -e broken ] && exit 9\nexec {real:?} \"$@\"\n");
    // Another process writes it, so that no thread of this one can hold it open while it starts.
    let write = ["-c", r#"printf %s "$0" >"$1" && chmod +x "$1""#, &script];
    assert!(std::process::Command::new("sh").args(write).arg(&worker).status().unwrap().success());
    let line = format!("CUSTOM_OP_WORKER={} serve g.toml --plugin probe.so", worker.display());
    let server = Server::start_in(folder, &line);
    let statuses = || {
        ["health/live", "health/ready", "models/g/ready"]
            .map(|it| server.ask(&format!("GET /v2/{it}"), "").status)
    };
    assert_eq!(statuses(), [200; 3]);
    fs::write(&is_broken, "").unwrap();
    assert!(server.infer(-1.0).status >= 500);
    until(|| statuses() == [200, 503, 503]);
    fs::remove_file(is_broken).unwrap();
    until(|| statuses() == [200; 3]);
    assert_eq!(server.infer(1.0).y(), 1.0);
}

#[test]
fn draining_waits_for_a_client_that_is_still_reading() {
    let server = Server::start(LARGE, "serve g.toml");
    let mut client = server.connect();
    client.send(INFER, binary_request());
    until(|| server.metric("requests_total") == 1.0);
    server.signal(libc::SIGTERM);
    // Longer in all than an idle client is given.
    let read = |_| {
        thread::sleep(Duration::from_secs(1));
        io::copy(&mut (&mut client.0).take(2_300_000), &mut io::sink()).unwrap()
    };
    let first: u64 = (0..7).map(read).sum();
    assert!(first + io::copy(&mut client.0, &mut io::sink()).unwrap() > 24_000_000);
}

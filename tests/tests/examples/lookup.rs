use std::time::{Duration, Instant};

use opweave::{
    Config, DType, Engine, EngineType, ErrorKind, Graph, Node, PendingRun, Predictor, Result,
    RunOptions, Tensors,
};
use opweave_tests::{here_and_isolated, plugin, with};

use crate::redis::{self, PASSWORD, Relay, Server, endpoint};
use crate::{assert_error, folder, predictor, run_pipeline, strings, wait_for_calls_to_end};

const BLOCKING: &str = "lookup.Fetch";
const LATER: &str = "lookup.FetchAsync";
/// Longer than a test may take, so that only something else can end a wait.
const DAY_MS: i64 = 86_400_000;

/// Runs a test of each operator, with an engine and a server of its own.
fn each(configure: fn(&mut Config), operators: &[&'static str], test: fn(&Engine, &str, Server)) {
    for &operator in if redis::is_installed() { operators } else { &[] } {
        with(configure, move |engine| test(engine, operator, Server::start()));
    }
}

fn both(test: fn(&Engine, &str, Server)) {
    each(|_| (), &[BLOCKING, LATER], test);
}

fn load(engine: &Engine, endpoint: &str) -> Result<()> {
    // SAFETY: our own plugin, which nothing overwrites in place.
    unsafe { engine.load_plugin_with(plugin("lookup"), &[("endpoint", endpoint)]) }
}

fn graph(operator: &str, timeout_ms: i64) -> Graph {
    let node = Node::new("n", operator).inputs(["keys"]).attr("width", 2).attr("prefix", "user:");
    let graph = Graph::new().input("keys", DType::String, ["n"]);
    graph
        .node(node.attr("timeout_ms", timeout_ms))
        .output("vectors", "n")
        .output("found", "n.found")
}

fn connect(engine: &Engine, operator: &str, port: u16) -> Predictor {
    load(engine, &endpoint(port)).unwrap();
    engine.predictor(graph(operator, DAY_MS)).unwrap()
}

fn start(predictor: &Predictor, keys: &[&str]) -> PendingRun {
    predictor.run_async([("keys", strings(keys))], &RunOptions::default())
}

fn fetch(predictor: &Predictor, keys: &[&str]) -> Result<Tensors> {
    start(predictor, keys).wait()
}

#[track_caller]
fn assert_finds_bo(predictor: &Predictor) {
    assert_eq!(fetch(predictor, &["bo"]).unwrap()["vectors"].data::<f32>().unwrap(), [-1.0, 2.0]);
}

#[test]
fn the_pipeline_scores_each_pair() {
    let Some(server) = redis::is_installed().then(Server::start) else { return };
    let arguments = format!("--option endpoint={} --data pairs.csv", endpoint(server.port));
    assert_eq!(
        run_pipeline(&folder("lookup"), &plugin("lookup"), &arguments),
        [
            "[0] ada tea 2.5000 true",
            "[1] ada jam 0.0000 true",
            "[2] bo jam -2.5000 true",
            "[3] bo kite 0.0000 false"
        ]
    );
}

#[test]
fn keys_may_be_missing_repeated_or_none_and_values_wrong() {
    let modes = [|config: &mut Config| config.engine_type = EngineType::Naive, |_: &mut Config| ()];
    for mode in modes {
        each(mode, &[BLOCKING, LATER], |engine, operator, server| {
            let predictor = connect(engine, operator, server.port);
            let outputs = fetch(&predictor, &["ada", "cy", "ada"]).unwrap();
            assert_eq!(outputs["vectors"].data::<f32>().unwrap(), [1.0, 0.5, 0.0, 0.0, 1.0, 0.5]);
            assert_eq!(outputs["found"].data::<bool>().unwrap(), [true, false, true]);
            assert_eq!(fetch(&predictor, &[]).unwrap()["vectors"].shape(), [0, 2]);
            assert_eq!(
                fetch(&predictor, &["cy"]).unwrap()["found"].data::<bool>().unwrap(),
                [false]
            );

            server.send("SET user:cy short");
            let error = fetch(&predictor, &["bo", "cy"]).unwrap_err();
            assert_error(&error, ErrorKind::InvalidInput, "`cy` has 5 bytes, but 2 floats take 8");
            assert_finds_bo(&predictor);
        });
    }
}

#[test]
fn without_an_endpoint_a_call_names_the_option() {
    here_and_isolated(|engine| {
        for operator in [BLOCKING, LATER] {
            let predictor = predictor(engine, "lookup", graph(operator, DAY_MS)).unwrap();
            let error = fetch(&predictor, &["ada"]).unwrap_err();
            assert_error(&error, ErrorKind::Unavailable, "option `endpoint`");
        }
    });
}

#[test]
fn no_message_has_the_password() {
    here_and_isolated(|engine| {
        let error = load(engine, &format!("redis://:{PASSWORD}@127.0.0.1:port")).unwrap_err();
        assert_error(&error, ErrorKind::InvalidInput, "option `endpoint` must be like");
        assert!(!format!("{error} {error:?}").contains(PASSWORD));
    });
    both(|engine, operator, server| {
        let predictor = connect(engine, operator, server.port);
        server.send("CONFIG SET requirepass another");
        let error = fetch(&predictor, &["ada"]).unwrap_err();
        assert_error(&error, ErrorKind::Unavailable, "WRONGPASS");
        assert!(!format!("{error} {error:?}").contains(PASSWORD));
    });
}

/// Runs that many look-ups, none of which is answered until all are waiting, and then one more.
fn overlap(engine: &Engine, operator: &str, server: &Server, count: usize) -> Relay {
    let relay = Relay::to(server, count);
    let predictor = connect(engine, operator, relay.port);
    let users = [("ada", 1.0), ("bo", -1.0)].into_iter().cycle().take(count);
    let runs: Vec<_> = users.map(|(key, first)| (start(&predictor, &[key]), first)).collect();
    for (run, first) in runs {
        assert_eq!(run.wait().unwrap()["vectors"].data::<f32>().unwrap()[0], first);
    }
    assert_finds_bo(&predictor);
    relay
}

#[test]
fn blocking_calls_overlap_on_connections_that_are_kept() {
    each(
        |_| (),
        &[BLOCKING],
        |engine, operator, server| {
            assert_eq!(overlap(engine, operator, &server, 8).connections(), 8);
        },
    );
}

#[test]
fn async_calls_overlap_on_one_thread_and_one_connection() {
    each(
        |config| config.custom_op_threads = 1,
        &[LATER],
        |engine, operator, server| {
            assert_eq!(overlap(engine, operator, &server, 100).connections(), 1);
        },
    );
}

#[test]
fn a_server_that_dies_midway_gives_an_error() {
    both(|engine, operator, server| {
        let relay = Relay::to(&server, 2);
        let predictor = connect(engine, operator, relay.port);
        let (run, port) = (start(&predictor, &["ada"]), server.port);
        relay.wait_for(1);
        drop(server);
        assert_error(&run.wait().unwrap_err(), ErrorKind::Unavailable, "cannot use Redis");
        let _back = Server::on(port).unwrap();
        assert_finds_bo(&predictor);
    });
}

#[test]
fn a_restart_fails_only_the_calls_made_meanwhile() {
    both(|engine, operator, server| {
        let (port, predictor) = (server.port, connect(engine, operator, server.port));
        assert_finds_bo(&predictor);
        drop(server);
        let server = Server::on(port).unwrap();
        assert_finds_bo(&predictor);
        drop(server);
        assert_error(&fetch(&predictor, &["bo"]).unwrap_err(), ErrorKind::Unavailable, "refused");
        let _back = Server::on(port).unwrap();
        assert_finds_bo(&predictor);
    });
}

#[test]
fn a_silent_server_times_out_and_its_late_answer_is_never_used() {
    both(|engine, operator, server| {
        load(engine, &endpoint(server.port)).unwrap();
        let predictor = engine.predictor(graph(operator, 500)).unwrap();
        // A busy machine may need longer than the time-out.
        let bo = || std::iter::repeat_with(|| fetch(&predictor, &["bo"])).find_map(Result::ok);
        let before = bo();
        server.freeze(true);
        // First on the connection that was kept, then while making a new one.
        for _ in 0..2 {
            let error = fetch(&predictor, &["ada"]).unwrap_err();
            assert_error(&error, ErrorKind::Unavailable, "no answer within 500ms");
        }
        server.freeze(false);
        assert_eq!(bo(), before);
    });
}

#[test]
fn a_connection_that_gave_no_answer_is_replaced() {
    both(|engine, operator, server| {
        let relay = Relay::to(&server, usize::MAX);
        load(engine, &endpoint(relay.port)).unwrap();
        let predictor = engine.predictor(graph(operator, 100)).unwrap();
        while relay.connections() < 3 {
            assert_eq!(fetch(&predictor, &["ada"]).unwrap_err().kind(), ErrorKind::Unavailable);
        }
    });
}

#[test]
fn the_deadline_ends_a_call() {
    both(|engine, operator, server| {
        let relay = Relay::to(&server, usize::MAX);
        let (predictor, mut options) =
            (connect(engine, operator, relay.port), RunOptions::default());
        options.deadline = Some(Instant::now() + Duration::from_millis(500));
        let error = predictor.run_with([("keys", strings(&["ada"]))], &options).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Deadline);
        wait_for_calls_to_end(engine);
    });
}

#[test]
fn cancelling_ends_an_async_call() {
    each(
        |_| (),
        &[LATER],
        |engine, operator, server| {
            let relay = Relay::to(&server, usize::MAX);
            let run = start(&connect(engine, operator, relay.port), &["ada"]);
            relay.wait_for(1);
            run.canceller().cancel();
            assert_eq!(run.wait().unwrap_err().kind(), ErrorKind::Cancelled);
            wait_for_calls_to_end(engine);
        },
    );
}

//! One contract for every host of the plugin ABI: what passes under the SDK's test host passes in the
//! engine and in a worker process, and what it refuses they refuse, with the same kind of error.

#[path = "../fixtures/contract/cases.rs"]
mod cases;

use opweave::{Config, DType, Engine, EngineType, Graph, Node, Tensor};
use opweave_plugin::{Error, Plugin, Result, testing};
use opweave_tests::{built, isolate};

type SetUp<'a> = &'a dyn Fn(&mut Plugin) -> Result<()>;
type Found = std::result::Result<[Vec<f32>; 2], (i32, String)>;

/// `host` gets each case's number and its set-up.
fn holds_in(host: impl Fn(usize, SetUp<'_>) -> Found) {
    let mut count = 0;
    cases::each(&mut |place, set_up, expected| {
        let found = host(count, set_up);
        let agrees = match (&found, expected) {
            (Ok(found), Ok(expected)) => *found == expected,
            (Err((kind, message)), Err(expected)) => {
                *kind == expected.0 as i32 && message.contains(expected.1)
            }
            _ => false,
        };
        assert!(agrees, "the case at {place} gives {found:?}, not {expected:?}");
        count += 1;
    });
    assert!(count > 30);
}

fn in_engine(config: Config, load: impl FnOnce(&Engine) -> opweave::Result<()>) -> Found {
    let attempt = || {
        let engine = Engine::new(config)?;
        load(&engine)?;
        let graph = Graph::new().input("x", DType::F32, ["n"]);
        let predictor = engine
            .predictor(graph.node(Node::new("y", "test.It").inputs(["x"])).output("y", "y"))?;
        let run = || {
            let outputs = predictor.run([("x", Tensor::from(vec![1_f32, 2.0]))])?;
            outputs["y"].data::<f32>().map(<[_]>::to_vec)
        };
        Ok([run()?, run()?])
    };
    attempt().map_err(|error: opweave::Error| (error.kind() as i32, error.to_string()))
}

#[test]
fn it_holds_in_the_test_host() {
    holds_in(|_, set_up| {
        let attempt = || {
            let mut node = testing::plugin(set_up, &[])?.node("test.It");
            let mut run = || {
                Result::<_>::Ok(node.run([[1_f32, 2.0].into()])?[0].view().data::<f32>()?.to_vec())
            };
            Ok([run()?, run()?])
        };
        attempt().map_err(|error: Error| (error.kind() as i32, error.to_string()))
    });
}

#[test]
fn it_holds_in_the_engine() {
    holds_in(|_, set_up| in_engine(Config::default(), |engine| engine.register("test", set_up)));
}

#[test]
fn it_holds_in_a_worker_process() {
    for (engine_type, cap) in [(EngineType::Threaded, 1), (EngineType::Naive, 16)] {
        let mut config = Config::default();
        (config.engine_type, config.custom_op_threads) = (engine_type, cap);
        isolate(&mut config);
        holds_in(|number, _| {
            let options = [("case", &*number.to_string())];
            // SAFETY: the cases keep the rules of the ABI, or break those that the host checks.
            let load =
                |it: &Engine| unsafe { it.load_plugin_with(built("libcontract.so"), &options) };
            in_engine(config.clone(), load)
        });
    }
}

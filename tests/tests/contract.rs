//! One contract for both hosts of the plugin ABI: what passes under the SDK's test host passes in
//! the engine, and what it refuses the engine refuses, with the same kind of error.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use opweave::{Config, DType, Engine, Graph, Node, Tensor};
use opweave_plugin::{
    Attr, Call, Device, Dim, Error, ErrorKind, Operator, Plugin, Port, Result, Sharing,
    StatefulKernel, testing,
};

/// The outputs of two runs on `[1, 2]`, or the first error's kind and a part of its message.
type Outcome<'a> = std::result::Result<[&'a [f32]; 2], (ErrorKind, &'a str)>;
type Found = std::result::Result<[Vec<f32>; 2], (i32, String)>;

fn in_test_host(set_up: &dyn Fn(&mut Plugin) -> Result<()>) -> Found {
    let attempt = || {
        let mut node = testing::plugin(set_up, &[])?.node("test.It");
        let mut run =
            || Result::<_>::Ok(node.run([[1_f32, 2.0].into()])?[0].view().data::<f32>()?.to_vec());
        Ok([run()?, run()?])
    };
    attempt().map_err(|error: Error| (error.kind() as i32, error.to_string()))
}

fn in_engine(set_up: &dyn Fn(&mut Plugin) -> Result<()>) -> Found {
    let attempt = || {
        let engine = Engine::new(Config::default())?;
        engine.register("test", set_up)?;
        let graph = Graph::new().input("x", DType::F32, ["n"]);
        let predictor = engine
            .predictor(graph.node(Node::new("y", "test.It").inputs(["x"])).output("y", "y"))?;
        let run = || {
            opweave::Result::<_>::Ok(
                predictor.run([("x", Tensor::from(vec![1_f32, 2.0]))])?["y"]
                    .data::<f32>()?
                    .to_vec(),
            )
        };
        Ok([run()?, run()?])
    };
    attempt().map_err(|error: opweave::Error| (error.kind() as i32, error.to_string()))
}

/// `test.It` can call `test.Twice`, which never blocks, and `test.Blocks`.
#[track_caller]
fn holds(operator: impl Fn() -> Operator, expected: Outcome<'_>) {
    let set_up = |plugin: &mut Plugin| {
        let twice = |call: &Call| scaled(call, 2.0);
        plugin.add(unary("Twice").never_blocks().cpu(move |_| Ok(twice)))?;
        plugin.add(unary("Blocks").cpu(move |_| Ok(twice)))?;
        plugin.add(operator())
    };
    for (host, found) in [("test host", in_test_host(&set_up)), ("engine", in_engine(&set_up))] {
        let agrees = match (&found, expected) {
            (Ok(found), Ok(expected)) => *found == expected,
            (Err((kind, message)), Err(expected)) => {
                *kind == expected.0 as i32 && message.contains(expected.1)
            }
            _ => false,
        };
        assert!(agrees, "the {host} gives {found:?}, not {expected:?}");
    }
}

fn unary(name: &str) -> Operator {
    Operator::new("test", name)
        .input(Port::new("x"))
        .output(Port::new("y").types(&[DType::F32]).view())
}

/// The operator under test, with this kernel.
fn it(kernel: fn(&Call) -> Result<()>) -> impl Fn() -> Operator {
    move || unary("It").cpu(move |_| Ok(kernel))
}

fn give(call: &Call, values: &[f32]) -> Result<()> {
    call.output(0, &[values.len()]).map(|y| y.copy_from_slice(values))
}

fn scaled(call: &Call, factor: f32) -> Result<()> {
    give(call, &call.input(0)?.data::<f32>()?.iter().map(|x| x * factor).collect::<Vec<_>>())
}

fn both(values: &[f32]) -> Outcome<'_> {
    Ok([values; 2])
}

#[test]
fn outputs_are_set_once_as_declared() {
    holds(it(|call| scaled(call, 3.0)), both(&[3.0, 6.0]));
    holds(it(|_| Ok(())), Err((ErrorKind::Misuse, "did not set output `y`")));
    holds(it(|call| give(call, &[]).and(give(call, &[]))), Err((ErrorKind::Misuse, "twice")));
    holds(it(|call| call.output::<f32>(1, &[]).map(drop)), Err((ErrorKind::Misuse, "no output 1")));
    holds(it(|call| call.output::<u8>(0, &[]).map(drop)), Err((ErrorKind::Misuse, "must be f32")));
}

#[test]
fn inputs_and_attributes_are_checked() {
    let forward = |_: &opweave_plugin::Node| Ok(|call: &Call| call.forward(0, 0));
    let taking =
        |port: Port| Operator::new("test", "It").input(port).output(Port::new("y")).cpu(forward);
    holds(
        || taking(Port::new("x").types(&[DType::I64])),
        Err((ErrorKind::InvalidInput, "must be i64")),
    );
    holds(|| taking(Port::new("x").rank(2)), Err((ErrorKind::InvalidInput, "must have rank 2")));
    let with = |attr: Attr| {
        unary("It").attr(attr).cpu(|node| {
            let factor = node.attr("factor")?;
            Ok(move |call: &Call| scaled(call, factor))
        })
    };
    holds(|| with(Attr::new::<f32>("factor").default(4)), both(&[4.0, 8.0]));
    holds(|| with(Attr::new::<f32>("factor")), Err((ErrorKind::InvalidInput, "must be set")));
}

#[test]
fn bad_descriptions_are_refused() {
    let good = it(|call| call.forward(0, 0));
    holds(|| good().input(Port::new("x")), Err((ErrorKind::InvalidInput, "declared twice")));
    holds(|| unary("It"), Err((ErrorKind::InvalidInput, "no kernel")));
    holds(|| good().opsets(5..5), Err((ErrorKind::InvalidInput, "no opset")));
}

#[test]
fn inference_must_be_true() {
    let inferring = |size: usize| {
        it(|call| scaled(call, 1.0))()
            .infer(move |node| node.infer_output(0, None, Some(&[Dim::from(size)])))
    };
    holds(|| inferring(2), both(&[1.0, 2.0]));
    holds(|| inferring(3), Err((ErrorKind::Misuse, "is f32 [2], but was inferred as")));
}

#[test]
fn errors_and_panics_keep_their_kind() {
    holds(
        it(|_| Err(Error::new(ErrorKind::Unavailable, "down"))),
        Err((ErrorKind::Unavailable, "down")),
    );
    holds(it(|_| panic!("oops")), Err((ErrorKind::Panic, "oops")));
}

#[test]
fn values_views_and_scratch_memory_serve() {
    holds(it(|call| call.set_output(0, &call.value(0)?.view(1, &[1])?)), both(&[2.0]));
    holds(
        it(|call| call.value(0)?.view(2, &[1]).map(drop)),
        Err((ErrorKind::InvalidInput, "view")),
    );
    holds(it(|call| call.set_output(0, &call.new_value(&[1], &[7_f32])?)), both(&[7.0]));
    holds(
        it(|call| give(call, &[call.scratch::<u8>(9)?.as_ptr().addr() as f32 % 64.0])),
        both(&[0.0]),
    );
}

#[test]
fn blocks_outlive_the_constructor() {
    let packing = || {
        unary("It").cpu(|node| {
            let block = node.shared_block(0, "fives", 2, |block| {
                block.fill(5_f32);
                Ok(())
            })?;
            Ok(move |call: &Call| give(call, &block))
        })
    };
    holds(packing, both(&[5.0, 5.0]));
}

#[test]
fn parallel_for_runs_every_index_or_gives_its_failure() {
    let sum = it(|call| {
        let sum = AtomicUsize::new(0);
        call.parallel_for(10, |index| {
            sum.fetch_add(index, Relaxed);
            Ok(())
        })?;
        give(call, &[sum.into_inner() as f32])
    });
    holds(sum, both(&[45.0]));
    holds(
        it(|call| call.parallel_for(3, |_| Err(Error::invalid("no")))),
        Err((ErrorKind::InvalidInput, "no")),
    );
}

#[test]
fn nested_calls_keep_their_rules() {
    fn through(call: &Call, operator: &str) -> Result<()> {
        call.set_output(0, &call.invoke(operator).input(&call.value(0)?).start()?.wait()?[0])
    }
    holds(it(|call| through(call, "test.Blocks")), both(&[2.0, 4.0]));
    holds(|| it(|call| through(call, "test.Twice"))().never_blocks(), both(&[2.0, 4.0]));
    holds(
        || it(|call| through(call, "test.Blocks"))().never_blocks(),
        Err((ErrorKind::Misuse, "never to block")),
    );
    holds(it(|call| through(call, "test.Absent")), Err((ErrorKind::Unsupported, "test.Absent")));
}

#[test]
fn finishing_later_must_be_declared_and_completed() {
    let later = it(|call| {
        let completion = call.finish_later()?;
        std::thread::spawn(move || completion.finish(|call| scaled(call, 5.0)));
        Ok(())
    });
    holds(|| later().finishes_later(), both(&[5.0, 10.0]));
    holds(&later, Err((ErrorKind::Misuse, "finishes later")));
    holds(
        || it(|call| call.finish_later().map(drop))().finishes_later(),
        Err((ErrorKind::Misuse, "dropped")),
    );
}

#[test]
fn state_lasts_between_runs() {
    struct Counts;

    impl StatefulKernel for Counts {
        type State = f32;
        const SHARING: Sharing = Sharing::Ordered;

        fn new_state(&self) -> Result<f32> {
            Ok(0.0)
        }

        fn run(&self, count: &mut f32, call: &Call) -> Result<()> {
            *count += 1.0;
            give(call, &[*count])
        }
    }

    let counts = || unary("It").stateful(Device::Cpu, |_| Ok(Counts));
    holds(counts, Ok([&[1.0], &[2.0]]));
    holds(|| counts().pure(), Err((ErrorKind::InvalidInput, "not pure")));
}

#[test]
fn a_first_run_is_known_by_its_seed_and_has_no_deadline() {
    let facts = it(|call| {
        let facts = [
            call.run_seed() == 0,
            call.time_left().is_some(),
            call.cancellation().check().is_err(),
        ];
        give(call, &facts.map(f32::from))
    });
    holds(facts, Ok([&[1.0, 0.0, 0.0], &[0.0; 3]]));
}

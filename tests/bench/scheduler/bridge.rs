//! What the C interface lacks, for `scoped.cpp` and `wide.cpp`: a top-level scope, and a graph of callbacks.

use std::ffi::c_int;
use std::sync::OnceLock;

use opweave::scheduler::{Scope, Use, Var};
use opweave::{Config, DType, Engine, Graph, Node, Predictor, Tensor};
use opweave_plugin::{Attr, Call, Operator, Port};

/// As in `workloads.hpp`.
#[repr(C)]
struct Ids {
    size: c_int,
    id: [c_int; 3],
}

type Callback = extern "C" fn(usize);

static SCOPE: OnceLock<(Engine, Scope, Vec<Var<()>>)> = OnceLock::new();
static WIDE: OnceLock<(Predictor, Tensor)> = OnceLock::new();

fn engine() -> Engine {
    Engine::new(Config::from_env().unwrap()).unwrap()
}

#[unsafe(no_mangle)]
extern "C" fn scope_new(variables: usize) {
    let engine = engine();
    let scope = engine.scheduler().scope();
    let variables = (0..variables).map(|_| scope.var(())).collect();
    SCOPE.get_or_init(|| (engine, scope, variables));
}

#[unsafe(no_mangle)]
extern "C" fn scope_push(reads: &Ids, writes: &Ids, call: Callback, argument: usize) {
    let (_, scope, variables) = SCOPE.get().unwrap();
    let nth = |ids: &Ids, at| (at < ids.size as usize).then(|| &variables[ids.id[at] as usize]);
    let reads = [0, 1, 2].map(|at| nth(reads, at).map(|it| Use::from(it.read())));
    let writes = [0, 1].map(|at| nth(writes, at).map(|it| Use::from(it.write())));
    let pushed = scope.op("", (reads, writes)).push(move |_, _| {
        call(argument);
        Ok(())
    });
    pushed.unwrap();
}

#[unsafe(no_mangle)]
extern "C" fn scope_wait() {
    SCOPE.get().unwrap().1.idle().wait().unwrap();
}

/// Makes a graph whose nodes all read its input, and each call `call` with their number.
#[unsafe(no_mangle)]
extern "C" fn wide_new(nodes: usize, call: Callback) {
    let operator = Operator::new("bench", "Call").never_blocks().input(Port::new("x"));
    let operator = operator.output(Port::new("y").view()).attr(Attr::new::<usize>("number"));
    let operator = operator.cpu(move |node| {
        let number = node.attr("number")?;
        Ok(move |run: &Call<'_>| {
            call(number);
            run.forward(0, 0)
        })
    });
    let engine = engine();
    engine.register("bench", |plugin| plugin.add(operator)).unwrap();
    let node = |at| Node::new(&format!("n{at}"), "bench.Call").inputs(["x"]).attr("number", at);
    let graph = Graph::new().input("x", DType::F32, [1]).output("y", "n0");
    let predictor = engine.predictor((0..nodes as i64).map(node).fold(graph, Graph::node));
    WIDE.get_or_init(|| (predictor.unwrap(), vec![0_f32].into()));
}

#[unsafe(no_mangle)]
extern "C" fn wide_run() {
    let (predictor, x) = WIDE.get().unwrap();
    predictor.run([("x", x.clone())]).unwrap();
}

//! The built-in operators, through the public API. The cases are data; see [`case`].

mod case;
mod cuda;
mod hostile;
mod manual;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use case::{Case, has_trait, traits};
use opweave::check::Event;
use opweave::{
    Config, DType, Dim, Element, Engine, EngineType, ErrorKind, Graph, Node, Predictor, Result,
    Tensor, bf16, f16,
};
use opweave_plugin::{Call, Operator, Port};

const STATED: &str = concat!(
    include_str!("container.txt"),
    include_str!("control.txt"),
    include_str!("detection.txt"),
    include_str!("elementwise.txt"),
    include_str!("fused.txt"),
    include_str!("generate.txt"),
    include_str!("linalg.txt"),
    include_str!("loss.txt"),
    include_str!("ml.txt"),
    include_str!("movement.txt"),
    include_str!("norm.txt"),
    include_str!("quantised.txt"),
    include_str!("random.txt"),
    include_str!("recurrent.txt"),
    include_str!("reduce.txt"),
    include_str!("signal.txt"),
    include_str!("spatial.txt"),
    include_str!("text.txt"),
    include_str!("transformer.txt"),
    include_str!("view.txt"),
);

fn stated_cases() -> Vec<Case> {
    case::parse(STATED).into_iter().filter(|case| is_chosen(&case.operator)).collect()
}

/// `ONLY=Relu,Abs` limits the stated cases to some operators, whatever their domains.
fn is_chosen(operator: &str) -> bool {
    let name = operator.rsplit('.').next();
    std::env::var("ONLY").map_or(true, |only| only.split(',').any(|it| Some(it) == name))
}

/// Larger cases, with what one CPU thread makes of them.
fn awkward_cases() -> Vec<Case> {
    let reference = engine(|config| config.engine_type = EngineType::Naive);
    with_results(&reference, case::parse(include_str!("awkward.txt")))
}

/// Has the cases that state no result expect that of `reference`.
fn with_results(reference: &Engine, mut cases: Vec<Case>) -> Vec<Case> {
    for case in cases.iter_mut().filter(|case| case.expected.is_none()) {
        case.expected = Some(Ok(run(reference, case, Feed::AnyShape).expect(&case.title).1));
    }
    cases
}

fn engine(configure: impl FnOnce(&mut Config)) -> Engine {
    let mut config = opweave_tests::config();
    config.cpu_threads = 3;
    // Only constant weights get this method, so its rounding would depend on the feed.
    config.skip_passes = vec!["winograd".into()];
    configure(&mut config);
    Engine::new(config).unwrap()
}

/// How a node gets its inputs, which decides what inference sees and which path a kernel takes.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Feed {
    AnyShape,
    KnownRank,
    KnownShape,
    /// All but the first are constants, which are read early or packed.
    Weights,
    /// The node is folded.
    Constants,
    /// The input at this position is a temporary, whose buffer the node may take over.
    Temporary(usize),
    /// The input at this position is a view of floats that starts one element into its buffer. Later
    /// ones are constants.
    Unaligned(usize),
}

const FEEDS: [Feed; 7] = {
    use Feed::*;
    [AnyShape, KnownRank, KnownShape, Weights, Constants, Temporary(0), Temporary(1)]
};

/// The graph of a case, and the inputs to run it on.
fn graph(case: &Case, feed: Feed) -> (Graph, Vec<(String, Tensor)>) {
    let (mut graph, mut sources, mut inputs) = (Graph::new(), vec![], vec![]);
    for (position, tensor) in case.inputs.iter().cloned().enumerate() {
        let Some(tensor) = tensor else {
            sources.push(String::new());
            continue;
        };
        let (name, dtype, shape) = (format!("input{position}"), tensor.dtype(), tensor.shape());
        sources.push(name.clone());
        let first_constant = match feed {
            Feed::Constants => 0,
            Feed::Weights => 1,
            Feed::Unaligned(at) => at + 1,
            _ => usize::MAX,
        };
        if position >= first_constant {
            graph = graph.constant(&name, tensor);
            continue;
        }
        if matches!(feed, Feed::Unaligned(at) if at == position) {
            let bytes = [&[0xff; 8][..dtype.size()], tensor.bytes().unwrap()].concat();
            let whole = Tensor::from_bytes(dtype, &[tensor.len() + 1], &bytes).unwrap();
            graph = rest_of(graph.input("whole", dtype, [whole.len()]), "whole", &name, shape);
            inputs.push(("whole".into(), whole));
            continue;
        }
        let unknown = |axis| Dim::from(format!("{name}_{axis}").as_str());
        graph = match feed {
            Feed::AnyShape => graph.input_of_any_shape(&name, dtype),
            Feed::KnownRank => graph.input(&name, dtype, (0..shape.len()).map(unknown)),
            _ => graph.input(&name, dtype, shape.iter().copied()),
        };
        if feed == Feed::Temporary(position) && DType::ALL[..12].contains(&dtype) {
            graph = graph.node(Node::new("copy", "Max").inputs([&name]));
            sources[position] = "copy".into();
        }
        inputs.push((name, tensor));
    }
    let results: Vec<_> = (0..case.num_outputs()).map(result).collect();
    graph = graph.node(case.node().inputs(sources));
    (results.iter().fold(graph, |graph, name| graph.output(name, name)), inputs)
}

/// Adds a view of all but the first element of a vector.
fn rest_of(graph: Graph, vector: &str, name: &str, shape: &[usize]) -> Graph {
    let shape: Vec<_> = shape.iter().map(|&size| size as i64).collect();
    let lists = [("start", vec![1]), ("end", vec![i64::MAX]), ("shape", shape)];
    (lists.into_iter().fold(graph, |graph, (name, list)| graph.constant(name, Tensor::from(list))))
        .node(Node::new("rest", "Slice").inputs([vector, "start", "end"]))
        .node(Node::new(name, "Reshape").inputs(["rest", "shape"]).attr("allowzero", true))
}

/// The name of one of the node's outputs.
fn result(index: usize) -> String {
    format!("node.{index}")
}

fn run(engine: &Engine, case: &Case, feed: Feed) -> Result<(Predictor, Vec<Tensor>)> {
    let (graph, inputs) = graph(case, feed);
    let predictor = engine.predictor(graph)?;
    let outputs = predictor.run(inputs)?;
    let results = (0..case.num_outputs()).map(|index| outputs[&*result(index)].clone());
    Ok((predictor, results.collect()))
}

/// The elements of a tensor of floats, and the relative error to allow them.
fn floats(tensor: &Tensor) -> Option<(Vec<f64>, f64)> {
    fn widen<T: Element + Into<f64>>(tensor: &Tensor, error: f64) -> Option<(Vec<f64>, f64)> {
        Some((tensor.data::<T>().ok()?.iter().map(|&x| x.into()).collect(), error))
    }
    (widen::<f32>(tensor, 2e-6).or_else(|| widen::<f64>(tensor, 1e-7)))
        .or_else(|| widen::<f16>(tensor, 1e-3))
        .or_else(|| widen::<bf16>(tensor, 1e-2))
}

fn difference(found: &[Tensor], expected: &[Tensor]) -> Option<String> {
    found.iter().zip(expected).find_map(|(found, expected)| mismatch(found, expected, 0.0))
}

/// Beyond its relative error, a float may be off by `slack`.
fn mismatch(found: &Tensor, expected: &Tensor, slack: f64) -> Option<String> {
    if (found.dtype(), found.shape()) != (expected.dtype(), expected.shape()) {
        return Some(format!("the result is {found}"));
    }
    if let Ok((found, expected)) = found.items().and_then(|found| Ok((found, expected.items()?))) {
        return difference(&found, &expected);
    }
    let Some(((found, error), (expected, _))) = floats(found).zip(floats(expected)) else {
        return (found != expected).then(|| format!("the result's bytes are {:?}", found.bytes()));
    };
    let is_near = |a: f64, b: f64| (a / b - 1.0).abs() <= error || (a - b).abs() <= slack;
    let agree = |a: f64, b: f64| a == b || is_near(a, b) || a.is_nan() && b.is_nan();
    let at = (0..found.len()).find(|&at| !agree(found[at], expected[at]))?;
    Some(format!("element {at} is {}, not {}", found[at], expected[at]))
}

/// Runs each case with each feed, and reports all that fail.
fn check(engine: &Engine, cases: &[Case], feeds: &[Feed]) {
    let failure = |case: &Case, feed| {
        let problem = match (run(engine, case, feed), case.expected.as_ref().unwrap()) {
            (Ok((_, found)), Ok(expected)) => difference(&found, expected)?,
            (Ok((_, found)), Err(_)) => format!("it gives {}", found[0]),
            (Err(error), Err(part)) if error.message().contains(part) => match error.kind() {
                ErrorKind::InvalidInput | ErrorKind::Unsupported => return None,
                kind => format!("the error's kind is {kind:?}"),
            },
            (Err(error), _) => error.to_string(),
        };
        Some(format!("{}\n    with {feed:?}: {problem}", case.title))
    };
    let failures = cases.iter().filter_map(|case| feeds.iter().find_map(|&f| failure(case, f)));
    let failures: Vec<_> = failures.collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn every_case_holds_however_it_is_fed() {
    let cases = stated_cases();
    check(&engine(|_| ()), &cases, &FEEDS);
    check(&engine(|config| config.engine_type = EngineType::Naive), &cases, &FEEDS);
}

#[test]
fn threads_packing_and_reuse_change_no_result() {
    check(&engine(|_| ()), &awkward_cases(), &FEEDS);
}

#[test]
fn threads_change_no_result_of_winograds_method() {
    let reference = engine(|config| config.engine_type = EngineType::Naive);
    let mut cases = awkward_cases();
    cases.retain(|case| case.title.starts_with("opweave.private.ChannelsLastConv pads=[1,1,1,1]"));
    assert_eq!(cases.len(), 2);
    for case in &mut cases {
        case.attrs.push(("winograd".into(), true.into()));
        let results = run(&reference, case, Feed::Weights).unwrap().1;
        assert_ne!(Some(Ok(results.clone())), case.expected, "the method was not used");
        case.expected = Some(Ok(results));
    }
    check(&engine(|_| ()), &cases, &[Feed::Weights]);
}

#[test]
fn every_version_of_every_operator_has_a_case() {
    let cases = stated_cases();
    for operator in engine(|_| ()).operators().iter().filter(|it| is_chosen(&it.name)) {
        let opsets = operator.first_opset..=operator.last_opset.unwrap_or(i64::MAX);
        let covers = |case: &Case| {
            case.operator == operator.to_string()
                && opsets.contains(&case.opset.unwrap_or(i64::MAX))
        };
        assert!(cases.iter().any(covers), "{} has no case in {opsets:?}", operator.name);
        let is_random = has_trait(&operator.to_string(), "random")
            || operator.name == "Dropout" && operator.first_opset >= 12;
        let only_computes = operator.pure != is_random && operator.never_blocks;
        assert_eq!(only_computes, operator.subgraphs().is_empty(), "{}", operator.name);
    }
}

/// The type and the sizes of a value, as far as they are known.
type Inferred = (Option<DType>, Option<Vec<Option<usize>>>);

/// An engine with the operator `test.Watch`, which tells what inference knows of its input.
struct Watcher {
    engine: Engine,
    seen: Arc<Mutex<Inferred>>,
}

impl Watcher {
    fn new(configure: impl FnOnce(&mut Config)) -> Self {
        let (engine, seen) = (engine(configure), Arc::<Mutex<Inferred>>::default());
        let report = seen.clone();
        let any =
            |name| Port::new(name).types(&[DType::ALL, DType::NARROW, DType::CONTAINERS].concat());
        let watch = Operator::new("test", "Watch").input(any("x")).output(any("y").view());
        let watch = watch.cpu(|_| Ok(|call: &Call<'_>| call.forward(0, 0))).infer(move |node| {
            let x = node.input(0)?;
            let sizes = x.shape().map(|shape| shape.iter().map(|dim| dim.size()).collect());
            *report.lock().unwrap() = (x.dtype(), sizes);
            Ok(())
        });
        engine.register("test", |plugin| plugin.add(watch)).unwrap();
        Self { engine, seen }
    }

    /// How inference differs from a case's outputs. With `complete` it must know all that it can.
    fn disagreement(
        &self,
        case: &Case,
        feed: Feed,
        outputs: &[Tensor],
        complete: bool,
    ) -> Option<String> {
        let sees_axes =
            feed == Feed::Weights || feed == Feed::KnownShape && !case.may_repeat_axes();
        let is_typed = !has_trait(&case.operator, "typed-by-items");
        let complete = complete && is_typed;
        let knows_rank = complete && sees_axes;
        let knows_sizes = complete && feed == Feed::Weights && !case.is_shaped_by_first_input();
        outputs.iter().enumerate().find_map(|(index, output)| {
            let watch = Node::new("watch", "test.Watch").inputs([result(index)]);
            if let Err(error) = self.engine.predictor(graph(case, feed).0.node(watch)) {
                return Some(format!("with {feed:?} inference fails: {error}"));
            }
            let (dtype, sizes) = std::mem::take(&mut *self.seen.lock().unwrap());
            let fits =
                |(size, &real): (&Option<usize>, _)| size.map_or(!knows_sizes, |it| it == real);
            let is_right = sizes.as_ref().map_or(!knows_rank, |sizes| {
                sizes.len() == output.shape().len() && sizes.iter().zip(output.shape()).all(fits)
            });
            (!is_right || dtype.map_or(is_typed, |dtype| dtype != output.dtype()))
                .then(|| format!("with {feed:?} inference gives {dtype:?} {sizes:?} for {output}"))
        })
    }
}

#[test]
fn inference_is_right_and_as_complete_as_can_be() {
    let watcher = Watcher::new(|_| ());
    for case in stated_cases() {
        let Some(Ok(expected)) = &case.expected else { continue };
        for feed in [Feed::AnyShape, Feed::KnownRank, Feed::KnownShape, Feed::Weights] {
            assert_eq!(watcher.disagreement(&case, feed, expected, true), None, "{}", case.title);
        }
    }
}

#[test]
fn only_errors_that_depend_on_elements_wait_for_a_run() {
    let engine = engine(|_| ());
    let needs_elements = ["division by zero", "is not a number", "index ", "in training"];
    for case in stated_cases() {
        let Some(Err(message)) = &case.expected else { continue };
        let feed = if case.is_shaped_by_first_input() { Feed::Constants } else { Feed::Weights };
        let is_planned = engine.predictor(graph(&case, feed).0).is_ok();
        let mut late = traits(&case.operator).filter_map(|it| it.strip_prefix("late="));
        let is_excused = needs_elements.iter().any(|part| message.contains(part))
            || late.any(|part| message.contains(&part.replace('_', " ")));
        assert_eq!(is_planned, is_excused, "{}", case.title);
    }
}

/// What `opweave check --built-in` does, in this process.
#[test]
#[ignore = "slow without optimisation, so CI runs the command's release build"]
fn self_check() {
    let engine = engine(|_| ());
    for info in engine.operators().iter().filter(|it| is_chosen(&it.name)) {
        let report = |event| assert!(matches!(event, Event::Calling(_)), "{info}: {event:?}");
        let calls = opweave::check::operator(&engine, info, Duration::from_secs(60), report);
        assert!(calls.unwrap() > 0, "{info} needs an example");
    }
}

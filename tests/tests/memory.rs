//! What models, clones and readers cost in memory and threads. An allocator counts the bytes, so
//! the tests take turns.

use std::collections::VecDeque;
use std::fs;
use std::io::{BufWriter, Write};
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;

use opweave::{DType, DataOptions, Dim, Engine, Graph, Node, OutputFile, Reader, Tensor, Tensors};
use opweave_tests::counting::{BUFFER, BUFFERS_MADE, Counting, left_by, peak_of, resident};
use opweave_tests::onnx;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn alone(test: fn(&Engine)) {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    opweave_tests::threaded(test);
}

/// The test harness allocates a little meanwhile.
const NOISE: usize = 64 << 10;

#[test]
fn clones_share_one_copy_of_the_weights_and_leave_nothing_behind() {
    alone(|engine| {
        // 200 MB: a table, and a matrix that is packed when the predictor is made.
        let weights = |shape: &[usize]| Tensor::new(shape, vec![0.5_f32; shape.iter().product()]);
        let graph = Graph::new()
            .input("id", DType::I64, ["batch"])
            .constant("table", weights(&[195_000, 256]).unwrap())
            .constant("matrix", weights(&[256, 512]).unwrap())
            .node(Node::new("row", "Gather").inputs(["table", "id"]))
            .node(Node::new("y", "MatMul").inputs(["row", "matrix"]));
        let predictor = engine.predictor(graph.output("y", "y")).unwrap();
        let clone_and_run = |_| {
            let clone = predictor.clone();
            let outputs = clone.run([("id", vec![7_i64].into())]).unwrap();
            assert_eq!(outputs["y"].data::<f32>().unwrap(), [64.0; 512]);
            clone
        };
        clone_and_run(0);
        let (before, mut clones) = (resident(), Vec::new());
        let forty = peak_of(|| clones.extend((0..40).map(clone_and_run)));
        assert!(resident() < before + 10 * 256 * 512 * 4, "the clones copied large blocks");
        assert!(forty < 256 * 512 * 4 / 2, "40 clones took {forty} bytes");
        assert!(left_by(|| (0..10_000).map(clone_and_run).for_each(drop)) < NOISE);
    });
}

#[test]
fn a_models_weights_are_held_once_and_go_back_to_the_system() {
    alone(|engine| {
        const WEIGHTS: usize = 8 * 1024 * 1024 * 4;
        let weights = (0..8).map(|at| onnx::weights(&format!("w{at}"), &[1024, 1024]));
        let nodes = (0..8).map(|at| onnx::node(&format!("x{} = MatMul(x{at},w{at})", at + 1)));
        let graph = onnx::graph([onnx::value("x0", onnx::F32, "1,1024")], weights, nodes, "x8");
        let folder = tempfile::tempdir().unwrap();
        let path = onnx::model(graph).save(&folder);

        let (before, mut predictor) = (resident(), None);
        let load = || predictor = Some(engine.predictor(Graph::load(path).unwrap()).unwrap());
        assert!(peak_of(load) < WEIGHTS / 16, "the file was read into a buffer");
        let loaded = resident();
        assert!(loaded < before + WEIGHTS * 5 / 4, "the originals of packed weights were kept");
        drop(predictor);
        assert!(resident() < loaded - WEIGHTS * 3 / 4);
    });
}

/// Batches of 16 KiB, whose records allocate no buffer.
fn batches(engine: &Engine) -> Reader {
    let record = |id| Ok(Tensors::from([("x", vec![id; 128].into())]));
    Reader::from_fn(engine, move || (0..800_i64).map(record)).batch(16)
}

fn first_id(batch: &Tensors) -> i64 {
    batch["x"].data().unwrap()[0]
}

#[test]
fn abandoned_prefetchers_give_back_their_threads_and_memory() {
    alone(|engine| {
        let abandon = |_| {
            let mut reader = batches(engine).prefetch().prefetch();
            assert_eq!(first_id(&reader.next().unwrap().unwrap()), 0);
        };
        abandon(0);
        assert!(left_by(|| (0..1000).for_each(abandon)) < NOISE);
        let name = |task: fs::DirEntry| fs::read_to_string(task.path().join("comm")).ok();
        // The system may still list a thread that has just been joined.
        let threads = fs::read_dir("/proc/self/task").unwrap().flatten().filter_map(name);
        assert!(threads.filter(|name| name.starts_with("opweave-reader")).count() <= 2);

        let mut reader = batches(engine).prefetch().prefetch();
        for taken in 0..20 {
            reader.by_ref().take(taken).for_each(drop);
            reader.reset().unwrap();
            assert!(
                reader.by_ref().map(|batch| first_id(&batch.unwrap())).eq((0..800).step_by(16))
            );
            reader.reset().unwrap();
        }
    });
}

#[test]
fn a_prefetcher_makes_only_its_cache_of_buffers() {
    alone(|engine| {
        let before = BUFFERS_MADE.load(Relaxed);
        assert_eq!(batches(engine).repeat(50).prefetch().count(), 2500);
        let made = BUFFERS_MADE.load(Relaxed) - before;
        assert!((1..=4).contains(&made), "{made} buffers");
    });
}

#[test]
fn holding_batches_costs_memory_only_while_they_are_held() {
    alone(|engine| {
        let (mut reader, mut kept) = (batches(engine).prefetch(), VecDeque::new());
        let peak = peak_of(|| {
            for _ in 0..50 {
                for batch in reader.by_ref() {
                    kept.truncate(9);
                    kept.push_front(batch.unwrap());
                }
                reader.reset().unwrap();
            }
        });
        assert!(peak < (10 + 4) * (16 << 10) + NOISE, "{peak} bytes");
        let left = left_by(|| drop(reader.by_ref().collect::<Vec<_>>()));
        assert!(left < 4 * (16 << 10) + NOISE, "{left} bytes");
    });
}

#[test]
fn streaming_a_file_takes_the_same_memory_and_buffers_for_ten_times_the_records() {
    alone(|engine| {
        let graph = Graph::new().input("x", DType::F32, [Dim::from("batch"), 8.into()]);
        let graph = graph.node(Node::new("y", "Neg").inputs(["x"])).output("y", "y");
        let (predictor, folder) = (engine.predictor(graph).unwrap(), tempfile::tempdir().unwrap());
        for (data, header, output) in
            [("in.csv", "x0,x1,x2,x3,x4,x5,x6,x7\n", "out.npz"), ("in.jsonl", "", "out.jsonl")]
        {
            let [_warm, few, many] = [5_000, 5_000, 50_000].map(|count| {
                let data = folder.path().join(data);
                let mut file = BufWriter::new(fs::File::create(&data).unwrap());
                let line = |n| {
                    if header.is_empty() {
                        format!("{{\"x\": [{n},1,2,3,4,5,6,7]}}")
                    } else {
                        format!("{n},1,2,3,4,5,6,7")
                    }
                };
                write!(file, "{header}").unwrap();
                (0..count).for_each(|n| writeln!(file, "{}", line(n % 1000)).unwrap());
                drop(file);
                let before = BUFFERS_MADE.load(Relaxed);
                let peak = peak_of(|| {
                    let reader =
                        Reader::open(engine, data, predictor.inputs(), &DataOptions::default());
                    let batches = reader.unwrap().batch(128).prefetch();
                    let mut file = OutputFile::create(folder.path().join(output)).unwrap();
                    for result in predictor.stream(batches, 2).unwrap() {
                        file.append(&result.unwrap().1).unwrap();
                    }
                    file.finish().unwrap();
                });
                (peak, BUFFERS_MADE.load(Relaxed) - before)
            });
            // Up to eight batches may be under way, each with an input and an output.
            assert!(
                many.0 < few.0 + 16 * BUFFER + NOISE && many.1 <= few.1 + 16,
                "{data}: {few:?}, then {many:?}"
            );
        }
    });
}

/// Negates vectors that grow to 48 MB, and returns the predictor.
fn after_growing_inputs(engine: &Engine) -> opweave::Predictor {
    let graph =
        Graph::new().input("x", DType::F32, ["n"]).node(Node::new("y", "Neg").inputs(["x"]));
    let predictor = engine.predictor(graph.output("y", "y")).unwrap();
    // Up to 32 MiB, glibc may keep the test's own vectors.
    for millions in 9..=12 {
        predictor.run([("x", vec![0_f32; millions * 1_000_000].into())]).unwrap();
    }
    predictor
}

#[test]
fn a_dropped_predictor_leaves_no_cache() {
    alone(|engine| {
        let before = resident();
        drop(after_growing_inputs(engine));
        assert!(resident() < before + (16 << 20), "{} MB stay", (resident() - before) >> 20);
    });
}

#[test]
fn an_idle_predictor_s_cache_shrinks() {
    alone(|engine| {
        let mut config = engine.config().clone();
        config.custom_op_idle_timeout = std::time::Duration::ZERO;
        let before = resident();
        let _predictor = after_growing_inputs(&Engine::new(config).unwrap());
        while resident() > before + (16 << 20) {
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
    });
}

#[test]
fn many_small_outputs_are_written_in_memory_in_proportion() {
    alone(|_| {
        let folder = tempfile::tempdir().unwrap();
        let outputs: Tensors = (0..2000).map(|at| (format!("y{at}"), vec![at].into())).collect();
        for name in ["many.npz", "many.safetensors"] {
            let peak = peak_of(|| {
                let mut file = OutputFile::create(folder.path().join(name)).unwrap();
                file.append(&outputs).and_then(|()| file.finish()).unwrap();
            });
            assert!(peak < 2000 * 2048, "{name} took {peak} bytes");
        }
    });
}

#[test]
fn a_long_loop_takes_no_memory_but_for_its_outputs() {
    alone(|engine| {
        for operator in ["Identity", "probe.Identity"] {
            let body = ["trip", "go", "sum"]
                .iter()
                .fold(Graph::new(), |it, name| it.input_of_any_shape(name, DType::I64));
            let body = body
                .node(Node::new("float", "Cast").inputs(["trip"]).attr("to", 1))
                .node(Node::new("same", operator).inputs(["float"]))
                .node(Node::new("term", "Cast").inputs(["same"]).attr("to", 7))
                .node(Node::new("next", "Add").inputs(["sum", "term"]));
            let body = body.output("go", "go").output("sum", "next").output("each", "next");
            let graph = Graph::new()
                .input_of_any_shape("trips", DType::I64)
                .constant("zero", Tensor::scalar(0_i64))
                .node(
                    Node::new("loop", "Loop").inputs(["trips", "", "zero"]).subgraph("body", body),
                );
            let predictor = engine.predictor(graph.output("sums", "loop.1")).unwrap();
            let run = |trips: i64| {
                let outputs = predictor.run([("trips", Tensor::scalar(trips))]).unwrap();
                assert_eq!(
                    outputs["sums"].data().unwrap().last(),
                    Some(&(trips * (trips - 1) / 2))
                );
            };
            run(10);
            let peak = peak_of(|| run(10_000));
            assert!(peak < 2 * 8 * 10_000 + NOISE, "with {operator} it took {peak} bytes");
        }
    });
}

#[test]
fn the_branches_of_an_if_share_one_packed_weight() {
    alone(|engine| {
        const WEIGHTS: usize = 2048 * 2048 * 4;
        let branch = || {
            let nodes = ["t = Transpose(w)", "b = MatMul(x,t)"].map(onnx::node);
            onnx::attr::graph(onnx::graph([], [], nodes, "b"))
        };
        let node =
            onnx::node("y = If(flag)").attr("then_branch", branch()).attr("else_branch", branch());
        let inputs = [onnx::value("x", onnx::F32, "1,2048"), onnx::value("flag", 9, "1")];
        let folder = tempfile::tempdir().unwrap();
        let graph = onnx::graph(inputs, [onnx::weights("w", &[2048, 2048])], [node], "y");
        let (path, before) = (onnx::model(graph).save(&folder), resident());
        let _predictor = engine.predictor(Graph::load(path).unwrap()).unwrap();
        assert!(resident() < before + WEIGHTS * 3 / 2);
    });
}

//! Damaged and hostile files. Each must work or get an error, soon and in little memory.
//!
//! `FUZZ_CASES` is how many damaged files of each format are tried, and `FUZZ_SEED` the first's seed.

mod damage;
mod fuzz;
mod made;
mod samples;

use std::io::{self, Write};
use std::path::Path;
use std::sync::{Mutex, mpsc};
use std::time::{Duration, Instant};
use std::{process, thread};

use opweave::{
    Config, DType, Dim, Engine, Error, ErrorKind, Graph, Input, Result, RunOptions, Tensor,
};
use opweave_tests::counting::{Counting, peak_of};

#[global_allocator]
static ALLOCATOR: Counting = Counting;

const MOST_BYTES: usize = 64 << 20;
/// Only to tell a hang from a slow machine.
const PATIENCE: Duration = Duration::from_secs(60);

fn engine() -> Engine {
    let mut config = Config::default();
    (config.cpu_threads, config.memory_limit) = (1, MOST_BYTES / 4);
    Engine::new(config).unwrap()
}

/// Does `work`, which must not panic, hang or take much memory, and returns its result.
fn survive(title: &str, work: impl FnOnce() -> Result<()> + Send) -> Result<()> {
    static TURN: Mutex<()> = Mutex::new(());
    let (_turn, mut outcome) = (TURN.lock(), None);
    let (running, ended) = mpsc::channel::<()>();
    let peak = peak_of(|| {
        thread::scope(|scope| {
            let worker = scope.spawn(move || {
                let _running = running;
                work().inspect_err(assert_is_refusal)
            });
            if ended.recv_timeout(PATIENCE) == Err(mpsc::RecvTimeoutError::Timeout) {
                // The harness would hold back what is printed, and wait for the worker.
                _ = writeln!(io::stderr(), "{title} hangs");
                process::exit(1);
            }
            outcome = worker.join().ok();
        });
    });
    assert!(peak < MOST_BYTES, "{title} takes {peak} bytes");
    outcome.unwrap_or_else(|| panic!("{title} panics"))
}

/// A panic that the engine caught is a bug too, and so is a built-in that breaks the ABI's rules.
fn assert_is_refusal(error: &Error) {
    assert!(!matches!(error.kind(), ErrorKind::Panic | ErrorKind::Misuse), "{error}");
}

/// Loads, describes, draws and plans a graph, and runs it if its inputs are small.
fn try_graph(engine: &Engine, path: &Path) -> Result<()> {
    let graph = Graph::load(path)?;
    let shown = engine.describe(&graph).and_then(|_| engine.draw(&graph));
    let predictor = engine.predictor(graph)?;
    shown.expect("what can be planned can be shown");
    let inputs = predictor.inputs().iter().map(|input| Some((input.name(), small_value(input)?)));
    let Some(inputs) = inputs.collect::<Option<Vec<_>>>() else { return Ok(()) };
    // Damage can make a loop endless.
    let mut options = RunOptions::default();
    options.deadline = Some(Instant::now() + Duration::from_secs(2));
    let outputs = predictor.run_with(inputs, &options)?;
    for (promised, (_, found)) in predictor.outputs().iter().zip(outputs.iter()) {
        let fits = |(dim, size): (&Dim, _)| !matches!(dim, Dim::Fixed(fixed) if fixed != size);
        let shape_fits = promised.shape.as_ref().is_none_or(|shape| {
            shape.len() == found.shape().len() && shape.iter().zip(found.shape()).all(fits)
        });
        let type_fits = promised.dtype.is_none_or(|dtype| dtype == found.dtype());
        assert!(shape_fits && type_fits, "{promised} was inferred for {found}");
    }
    Ok(())
}

fn small_value(input: &Input) -> Option<Tensor> {
    let size = |dim: &Dim| if let Dim::Fixed(size) = dim { *size } else { 2 };
    let shape: Vec<_> = input.shape().unwrap_or(&[Dim::Any]).iter().map(size).collect();
    let count = shape.iter().try_fold(1_usize, |count, &size| count.checked_mul(size));
    match (input.dtype(), count.filter(|&count| count <= 1 << 14)?) {
        (DType::String, count) => Tensor::from_strings(&shape, &vec!["1"; count]).ok(),
        (dtype, count) => Tensor::from_bytes(dtype, &shape, &vec![0; count * dtype.size()]).ok(),
    }
}

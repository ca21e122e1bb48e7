//! Times a model for a benchmark script: `timer MODEL INPUTS.npz OUTPUTS.npz`.
//!
//! It writes the outputs of one run and prints `ready`. It then answers each line of standard input
//! with a number:
//!
//! - `nodes`, `on-cpu`: how many nodes the plan has, and how many of them run on the CPU;
//! - `latency RUNS`: the median milliseconds of a run;
//! - `throughput RUNS CLONES`: milliseconds per run, when each clone makes that many on its own thread;
//! - `clones COUNT`: the mean microseconds that a clone takes, of that many, which it keeps.

use std::time::Instant;
use std::{env, io, thread};

use opweave::{Config, Device, Engine, Graph, OutputFile, Predictor, Tensor};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    if opweave::serve_if_worker() {
        return Ok(());
    }
    let arguments: Vec<_> = env::args().skip(1).collect();
    let [model, inputs, outputs] = &arguments[..] else {
        return Err("usage: timer MODEL INPUTS.npz OUTPUTS.npz".into());
    };
    let engine = Engine::new(Config::from_env()?)?;
    // SAFETY: whoever sets `CUSTOM_OP_PATH` vouches for its plugins.
    unsafe { engine.load_custom_op_path()? };
    let predictor = engine.predictor(Graph::load(model)?)?;
    let inputs =
        predictor.inputs().iter().map(|input| Ok((input.name(), Tensor::load(inputs, input)?)));
    let inputs = inputs.collect::<opweave::Result<Vec<_>>>()?;
    OutputFile::create(outputs)?.write(predictor.run(inputs.clone())?.iter())?;
    println!("ready");

    let median = |predictor: &Predictor, runs: usize| {
        let time = |_| {
            let start = Instant::now();
            predictor.run(inputs.clone()).expect("it ran before");
            start.elapsed()
        };
        let mut times: Vec<_> = (0..runs).map(time).collect();
        times.sort();
        times[runs / 2].as_secs_f64()
    };
    let mut kept = Vec::new();
    for line in io::stdin().lines() {
        let (line, start) = (line?, Instant::now());
        let answer = match line.split(' ').collect::<Vec<_>>()[..] {
            ["nodes"] => predictor.placement().count() as f64,
            ["on-cpu"] => predictor.placement().filter(|&(_, it)| it == Device::Cpu).count() as f64,
            ["latency", runs] => median(&predictor, runs.parse()?) * 1e3,
            ["throughput", runs, clones] => {
                let (runs, clones): (usize, usize) = (runs.parse()?, clones.parse()?);
                let work = || median(&predictor.clone(), runs);
                thread::scope(|scope| (0..clones).for_each(|_| _ = scope.spawn(work)));
                start.elapsed().as_secs_f64() * 1e3 / (runs * clones) as f64
            }
            ["clones", count] => {
                kept.extend(std::iter::repeat_n(&predictor, count.parse()?).cloned());
                start.elapsed().as_secs_f64() * 1e6 / count.parse::<f64>()?
            }
            _ => return Err(format!("unknown request: {line}").into()),
        };
        println!("{answer}");
    }
    Ok(())
}

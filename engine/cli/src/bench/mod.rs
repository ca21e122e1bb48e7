//! `opweave bench`.

mod print;

use std::time::Duration;

use clap::builder::Resettable;
use opweave::{BenchOptions, BenchReport, Config, Engine, OutputFile, Predictor, Tensors};

use crate::{Failure, check, data, log, run};

/// Of a data set, the batches that are kept in memory and timed.
const MOST_BATCHES: usize = 64;

#[derive(clap::Args)]
#[group(id = "benchmark")]
#[command(mut_arg("clones", |clones| clones.requires(Resettable::Reset)))]
pub(crate) struct Arguments {
    /// For how long runs are timed [default: 2]
    #[arg(long, value_name = "SECONDS", value_parser = check::seconds)]
    duration: Option<Duration>,
    /// Compares values of a setting, such as CUSTOM_OP_NUM_THREADS=1,4,16,64
    #[arg(long, value_name = "SETTING=VALUES", value_parser = sweep)]
    sweep: Option<(String, String)>,
    /// Prints JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    run: run::Arguments,
}

fn sweep(argument: &str) -> Result<(String, String), &'static str> {
    if argument.starts_with("OPWEAVE_SIMD=") {
        return Err(
            "that setting holds for a whole process, so run the command once for each value",
        );
    }
    run::name_and_value(argument).map_err(|_| "expected a setting, then =, then values with commas")
}

struct Measured {
    report: BenchReport,
    /// In all timed runs, if they come from a data set.
    records: Option<u64>,
    cap: usize,
}

/// Measures with one engine after another, on inputs that are read only once.
struct Session<'a> {
    arguments: &'a Arguments,
    output: Option<OutputFile>,
    batches: Vec<Tensors>,
}

pub(crate) fn bench(config: Config, arguments: &Arguments) -> Result<(), Failure> {
    let config = arguments.run.configure(config);
    if let Some((setting, values)) = &arguments.sweep {
        return compare(&config, setting, values, arguments);
    }
    arguments.run.check(&config)?;
    let measured = Session::new(arguments)?.measure(config)??;
    crate::print(&print::one(&measured, arguments.json))
}

/// A value that fails costs only its own row.
fn compare(base: &Config, setting: &str, list: &str, arguments: &Arguments) -> Result<(), Failure> {
    let values: Vec<_> = list.split(',').collect();
    let mut configs: Vec<Config> = vec![];
    for value in &values {
        let mut config = base.clone();
        match value.trim().is_empty() && base.settings().iter().any(|known| known.name == setting) {
            true => {}
            false => config.set(setting, value)?,
        }
        let place = |config: &Config| config.profile.as_deref().map(run::place);
        if config.profile.is_some() && configs.iter().any(|other| place(other) == place(&config)) {
            return Err(Failure::usage("a sweep cannot write one profile for several values"));
        }
        arguments.run.check(&config)?;
        configs.push(config);
    }

    let (mut session, mut rows) = (Session::new(arguments)?, vec![]);
    for (value, config) in values.into_iter().zip(configs) {
        if log::shows_notices() {
            log::line(format_args!("measuring {setting}={value}"));
        }
        rows.push((value, log::at_level(config.log, || session.measure(config))?));
    }
    if arguments.json || rows.iter().any(|(_, row)| row.is_ok()) {
        crate::print(&print::sweep(setting, &rows, arguments.json))?;
    }
    rows.into_iter().try_for_each(|(value, row)| {
        let with_value =
            |Failure(why, status)| Failure(format!("{setting}={value}: {why}"), status);
        row.map(drop).map_err(with_value)
    })
}

impl<'a> Session<'a> {
    fn new(arguments: &'a Arguments) -> Result<Self, Failure> {
        Ok(Self { arguments, output: arguments.run.create_output()?, batches: vec![] })
    }

    /// After the outer failure no other engine can be tried.
    fn measure(&mut self, config: Config) -> Result<Result<Measured, Failure>, Failure> {
        let (engine, predictor) = match self.arguments.run.plan(config) {
            Ok(planned) => planned,
            Err(failure) => return Ok(Err(failure)),
        };
        if self.batches.is_empty()
            && let Err(failure) = self.read(&engine, &predictor)
        {
            // The setting may be the cause, so the next engine starts over, if the inputs allow.
            if self.arguments.run.reads_of_standard_input() > 0 {
                return Err(failure);
            }
            *self = Self::new(self.arguments)?;
            return Ok(Err(failure));
        }
        Ok(self.time(&engine, &predictor))
    }

    /// Reads the batches. For an output file it also does all that `opweave run` would.
    fn read(&mut self, engine: &Engine, predictor: &Predictor) -> Result<(), Failure> {
        let (stream, inputs) = (&self.arguments.run.stream, self.arguments.run.load(predictor)?);
        let Some(path) = &stream.data else {
            self.batches.push(inputs.iter().cloned().collect());
            let Some(file) = self.output.take() else { return Ok(()) };
            let outputs = predictor.run(inputs).map_err(run::failure)?;
            return file.write(outputs.iter()).map_err(Failure::run);
        };
        // A prefetcher would copy them to the GPU once, and so spare each run its upload.
        let all = stream.open(path, (engine, predictor), inputs, false)?;
        if let Some(file) = self.output.take() {
            let keep = |batch: &opweave::Result<Tensors>| {
                let has_room = self.batches.len() < MOST_BATCHES;
                self.batches.extend(batch.iter().filter(|_| has_room).cloned());
            };
            stream.run(predictor, all.inspect(keep), Some(file))?;
        } else {
            self.batches =
                all.take(MOST_BATCHES).collect::<Result<_, _>>().map_err(run::failure)?;
        }
        match self.batches.is_empty() {
            true => Err(Failure::usage(format_args!("{} has no records", path.display()))),
            false => Ok(()),
        }
    }

    fn time(&self, engine: &Engine, predictor: &Predictor) -> Result<Measured, Failure> {
        let (stream, mut options) = (&self.arguments.run.stream, BenchOptions::default());
        options.clones = stream.clones();
        options.duration = self.arguments.duration.unwrap_or(options.duration);
        let report = predictor.bench(&self.batches, &options).map_err(run::failure)?;
        engine.write_profile().map_err(Failure::run)?;

        let records_of = |(batch, at): (_, u64)| {
            let turns = report.runs.saturating_sub(at).div_ceil(self.batches.len() as u64);
            turns * data::records_in(batch) as u64
        };
        let records = self.batches.iter().zip(0..).map(records_of).sum();
        let records = stream.data.is_some().then_some(records);
        Ok(Measured { report, records, cap: engine.config().custom_op_threads })
    }
}

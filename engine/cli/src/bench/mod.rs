//! `opweave bench`.

mod print;

use std::num::NonZero;
use std::time::Duration;

use clap::builder::Resettable;
use opweave::{BenchOptions, BenchReport, Config, Engine, Predictor, Tensors};

use crate::{Failure, check, data, log, run};

/// Of a data set, about how many batches are kept in memory and timed.
const MOST_BATCHES: usize = 64;

#[derive(clap::Args)]
#[group(id = "benchmark")]
#[command(mut_arg("clones", |clones| clones.requires(Resettable::Reset)))]
pub(crate) struct Arguments {
    /// For how long runs are timed [default: 2]
    #[arg(long, value_name = "SECONDS", value_parser = check::seconds)]
    duration: Option<Duration>,
    /// Compares values of a setting, such as CUSTOM_OP_NUM_THREADS=1,4,16,64, or of batch or clones
    #[arg(long, value_name = "SETTING=VALUES", value_parser = sweep)]
    sweep: Option<(String, String)>,
    /// What the table of times has a row for
    #[arg(long, value_enum, default_value_t, conflicts_with = "sweep")]
    by: By,
    /// Prints JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    run: run::Arguments,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum By {
    #[default]
    Operator,
    Node,
    /// Each model of a pipeline, and each of its other nodes
    Model,
}

/// One measurement.
#[derive(Clone)]
struct Trial {
    config: Config,
    /// In place of `--batch`.
    batch: Option<usize>,
    clones: usize,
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
    /// Whether the output, if there is one, has been written.
    has_written: bool,
    batches: Vec<Tensors>,
}

pub(crate) fn bench(config: Config, arguments: &Arguments) -> Result<(), Failure> {
    let config = arguments.run.configure(config);
    if arguments.run.output.as_ref().is_some_and(|it| it.as_os_str() == "-") {
        return Err(Failure::usage("the report goes to standard output, so the outputs cannot"));
    }
    let trial =
        Trial { config, batch: None, clones: arguments.run.stream.clones.map_or(1, NonZero::get) };
    if let Some((setting, values)) = &arguments.sweep {
        return compare(&trial, setting, values, arguments);
    }
    arguments.run.check(&trial.config)?;
    let measured = Session::new(arguments).measure(trial)??;
    crate::print(&print::one(&measured, arguments.by, arguments.json))
}

/// A value that fails costs only its own row.
fn compare(base: &Trial, setting: &str, list: &str, arguments: &Arguments) -> Result<(), Failure> {
    let values: Vec<_> = list.split(',').collect();
    let mut trials: Vec<Trial> = vec![];
    for value in &values {
        let Trial { mut config, mut batch, mut clones } = base.clone();
        let count = || {
            data::count(value)
                .map_err(|why| Failure::usage(format_args!("{setting}={value}: {why}")))
        };
        let has_files = arguments.run.stream.files().next().is_some()
            && arguments.run.reads_of_standard_input() == 0;
        match setting {
            "clones" => clones = count()?.get(),
            "batch" if has_files => batch = Some(count()?.get()),
            "batch" => {
                return Err(Failure::usage(
                    "a sweep of the batch needs --data, and no standard input",
                ));
            }
            _ if value.trim().is_empty()
                && config.settings().iter().any(|it| it.name == setting) => {}
            _ => config.set(setting, value)?,
        }
        let place = |config: &Config| config.profile.as_deref().map(run::place);
        if config.profile.is_some() && trials.iter().any(|it| place(&it.config) == place(&config)) {
            return Err(Failure::usage("a sweep cannot write one profile for several values"));
        }
        arguments.run.check(&config)?;
        trials.push(Trial { config, batch, clones });
    }

    let (mut session, mut rows) = (Session::new(arguments), vec![]);
    for (value, trial) in values.into_iter().zip(trials) {
        if log::shows_notices() {
            log::line(format_args!("measuring {setting}={value}"));
        }
        rows.push((value, log::at_level(trial.config.log, || session.measure(trial))?));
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
    fn new(arguments: &'a Arguments) -> Self {
        Self { arguments, has_written: false, batches: vec![] }
    }

    /// After the outer failure no other engine can be tried.
    fn measure(&mut self, trial: Trial) -> Result<Result<Measured, Failure>, Failure> {
        let (engine, predictor) = match self.arguments.run.plan(trial.config) {
            Ok(planned) => planned,
            Err(failure) => return Ok(Err(failure)),
        };
        if (self.batches.is_empty() || trial.batch.is_some())
            && let Err(failure) = self.read(&predictor, trial.batch)
        {
            // The setting may be the cause, so the next engine starts over, if the inputs allow.
            self.batches.clear();
            let may_start_over = self.arguments.run.reads_of_standard_input() == 0;
            return if may_start_over { Ok(Err(failure)) } else { Err(failure) };
        }
        Ok(self.time(&engine, &predictor, trial.clones))
    }

    /// Reads the batches. For an output file it also does all that `opweave run` would.
    fn read(&mut self, predictor: &Predictor, batch: Option<usize>) -> Result<(), Failure> {
        let (run, inputs) = (&self.arguments.run, self.arguments.run.load(predictor)?);
        let output = run.output.as_deref().filter(|_| !self.has_written);
        let Some(mut job) = run.stream.job(&inputs, output) else {
            self.batches = vec![inputs.iter().cloned().collect()];
            return output
                .map_or(Ok(()), |_| run.write(&predictor.run(inputs).map_err(run::failure)?));
        };
        job.batch = batch.or(job.batch);
        self.batches.clear();
        if output.is_some() {
            // Standard input cannot be read again for the sample.
            let is_piped = run.reads_of_standard_input() > 0;
            data::run(predictor, &job, |batch| {
                self.batches
                    .extend((is_piped && self.batches.len() < MOST_BATCHES).then(|| batch.clone()));
            })?;
            self.has_written = true;
        }
        if self.batches.is_empty() {
            self.batches = predictor.sample_job(&job, MOST_BATCHES).map_err(run::failure)?;
        }
        match self.batches.is_empty() {
            true => Err(Failure::usage(format_args!("{} has no records", job.data[0].display()))),
            false => Ok(()),
        }
    }

    fn time(
        &self,
        engine: &Engine,
        predictor: &Predictor,
        clones: usize,
    ) -> Result<Measured, Failure> {
        let (stream, mut options) = (&self.arguments.run.stream, BenchOptions::default());
        options.clones = clones;
        options.duration = self.arguments.duration.unwrap_or(options.duration);
        let report = predictor.bench(&self.batches, &options).map_err(run::failure)?;
        engine.write_profile().map_err(Failure::run)?;

        let records_of = |(batch, at): (_, u64)| {
            let turns = report.runs.saturating_sub(at).div_ceil(self.batches.len() as u64);
            turns * data::records_in(batch) as u64
        };
        let records = self.batches.iter().zip(0..).map(records_of).sum();
        let records = stream.files().next().map(|_| records);
        Ok(Measured { report, records, cap: engine.config().custom_op_threads })
    }
}

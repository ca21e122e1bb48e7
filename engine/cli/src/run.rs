//! `opweave run`.

use std::ops::Deref;
use std::path::{self, Path, PathBuf};
use std::time::{Duration, Instant};

use opweave::{Config, Device, Engine, Error, ErrorKind, Graph, OutputFile, Predictor, Tensor};

use crate::plugins::Plugins;
use crate::{Failure, data, log, summary};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// A .toml pipeline or an .onnx model; hf://OWNER/REPO/FILE works wherever a file does
    graph: PathBuf,
    #[command(flatten)]
    plugins: Plugins,
    /// Reads an input from .npy, .npz, .safetensors, lines of text or, for a sequence or a map,
    /// .json; - is standard input
    #[arg(long = "input", value_name = "NAME=FILE", value_parser = name_and_value::<PathBuf>)]
    inputs: Vec<(String, PathBuf)>,
    /// Writes the outputs to .npz, .safetensors or .jsonl, in place of printing a summary
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// cpu, cuda or cuda:N, in place of OPWEAVE_DEVICE
    #[arg(long)]
    device: Option<Device>,
    /// Writes a trace that Perfetto opens, in place of OPWEAVE_PROFILE
    #[arg(long, value_name = "FILE")]
    profile: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) stream: data::Arguments,
}

pub(crate) fn name_and_value<T: From<String>>(argument: &str) -> Result<(String, T), &'static str> {
    let parts =
        argument.split_once('=').filter(|(name, value)| !name.is_empty() && !value.is_empty());
    let parts = parts.map(|(name, value)| (name.into(), value.to_owned().into()));
    parts.ok_or("expected an input's name, then =, then a value")
}

/// Tells wrong inputs from a run that failed.
pub(crate) fn failure(error: Error) -> Failure {
    let traceback = error.exception().and_then(|cause| cause.downcast_ref::<String>());
    match (error.kind(), error.node(), traceback) {
        (ErrorKind::InvalidInput | ErrorKind::Unsupported, None, _) => Failure::usage(error),
        (ErrorKind::Panic, _, Some(text)) => {
            Failure::run(format_args!("{error}\n{}", text.trim_end()))
        }
        _ => Failure::run(error),
    }
}

/// Where a file is or will be, without links, as far as it exists.
pub(crate) fn place(file: &Path) -> Option<PathBuf> {
    let absolute = path::absolute(file).ok()?;
    let resolve = |start: &Path| {
        let rest = absolute.strip_prefix(start).ok()?;
        Some(start.canonicalize().ok()?.iter().chain(rest).collect())
    };
    absolute.ancestors().find_map(resolve)
}

/// Refuses a file that would replace an input, or be read as data by the next run.
fn check_is_apart<'a>(
    (what, file): (&str, &Path),
    mut sources: impl Iterator<Item = &'a PathBuf>,
) -> Result<(), Failure> {
    let Some(place) = place(file) else { return Ok(()) };
    match sources.find(|source| source.canonicalize().is_ok_and(|source| place.starts_with(source)))
    {
        None => Ok(()),
        Some(source) => Err(Failure::usage(format_args!(
            "{} is read by this run, so the {what} cannot go {}",
            source.display(),
            if source.is_dir() { "into it" } else { "there" }
        ))),
    }
}

impl Arguments {
    /// Puts the options that stand for settings into effect.
    pub(crate) fn configure(&self, mut config: Config) -> Config {
        config.device = self.device.unwrap_or(config.device);
        config.profile = self.profile.clone().or(config.profile);
        config
    }

    /// Checks what can be known before any file is read or written.
    pub(crate) fn check(&self, config: &Config) -> Result<(), Failure> {
        if self.reads_of_standard_input() > 1 {
            return Err(Failure::usage("only one input can be read from standard input"));
        }
        for (at, (name, _)) in self.inputs.iter().enumerate() {
            if self.inputs[..at].iter().any(|(earlier, _)| earlier == name) {
                return Err(Failure::usage(format_args!("input `{name}` is given twice")));
            }
        }
        let (output, profile) = (self.output.as_deref(), config.profile.as_deref());
        if output.zip(profile).is_some_and(|(output, profile)| place(output) == place(profile)) {
            return Err(Failure::usage("the output and the profile cannot be the same file"));
        }
        let libraries = self.plugins.paths().chain(&config.custom_op_path);
        let libraries = libraries.filter(|path| path.is_file());
        let sources = self.sources().chain([&self.graph]).chain(libraries);
        [("output", output), ("profile", profile)].into_iter().try_for_each(|(what, file)| {
            file.map_or(Ok(()), |file| check_is_apart((what, file), sources.clone()))
        })
    }

    pub(crate) fn reads_of_standard_input(&self) -> usize {
        self.sources().filter(|file| file.as_os_str() == "-").count()
    }

    fn sources(&self) -> impl Iterator<Item = &PathBuf> + Clone {
        self.inputs.iter().map(|(_, file)| file).chain(&self.stream.data)
    }

    pub(crate) fn create_output(&self) -> Result<Option<OutputFile>, Failure> {
        Ok(self.output.as_ref().map(OutputFile::create).transpose()?)
    }

    pub(crate) fn plan(&self, config: Config) -> Result<(Impatient, Predictor), Failure> {
        let graph = Graph::load(&self.graph)?;
        let engine = self.plugins.engine(config)?;
        let in_graph = |error| Failure::usage(format_args!("{}: {error}", self.graph.display()));
        let predictor = engine.predictor(graph).map_err(in_graph)?;
        Ok((Impatient(engine), predictor))
    }

    /// Reads each `--input`.
    pub(crate) fn load(&self, predictor: &Predictor) -> Result<Vec<(String, Tensor)>, Failure> {
        let load = |(name, file): &(String, PathBuf)| {
            let in_input = |error| {
                Failure::usage(format_args!("cannot read the file for input `{name}`: {error}"))
            };
            Ok((name.clone(), Tensor::load(file, predictor.input(name)?).map_err(in_input)?))
        };
        self.inputs.iter().map(load).collect()
    }
}

/// An engine that, when dropped, does not wait for a call that has ignored its time-out.
pub(crate) struct Impatient(Engine);

impl Deref for Impatient {
    type Target = Engine;

    fn deref(&self) -> &Engine {
        &self.0
    }
}

impl Drop for Impatient {
    fn drop(&mut self) {
        let (scheduler, timeout) = (self.scheduler(), self.config().custom_op_timeout);
        let grace = Instant::now() + Duration::from_millis(500);
        if !timeout.is_zero() && scheduler.shutdown(grace).is_err() {
            _ = self.write_profile();
        }
    }
}

/// Returns what to print. After a failure, dropping the engine writes the profile.
pub(crate) fn run(config: Config, arguments: &Arguments) -> Result<String, Failure> {
    let config = arguments.configure(config);
    arguments.check(&config)?;
    let output = arguments.create_output()?;
    let (engine, predictor) = arguments.plan(config)?;
    let inputs = arguments.load(&predictor)?;

    let start = Instant::now();
    let (what, time, text) = if let Some(path) = &arguments.stream.data {
        let batches = arguments.stream.open(path, (&engine, &predictor), inputs, true)?;
        let (records, text) = arguments.stream.run(&predictor, batches, output)?;
        let plural = if records == 1 { "" } else { "s" };
        (format!("ran {records} record{plural}"), start.elapsed(), text)
    } else {
        let (outputs, time) = (predictor.run(inputs).map_err(failure)?, start.elapsed());
        let text = match output {
            Some(file) => {
                file.write(outputs.iter()).map(|()| String::new()).map_err(Failure::run)?
            }
            None => summary::outputs(&outputs),
        };
        ("ran".into(), time, text)
    };
    engine.write_profile().map_err(Failure::run)?;
    if log::shows_notices() {
        let (milliseconds, stats) = (time.as_secs_f64() * 1e3, engine.scheduler().stats());
        let threads = stats.peak_custom_op_threads;
        let restarts = match stats.worker_restarts {
            0 => String::new(),
            count => format!("; worker restarts: {count}"),
        };
        log::line(format_args!(
            "{what} in {milliseconds:.1} ms; custom-op threads: {threads}{restarts}"
        ));
    }
    Ok(text)
}

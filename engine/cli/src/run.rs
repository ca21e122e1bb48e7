//! `opweave run`.

use std::ops::Deref;
use std::path::{self, Path, PathBuf};
use std::time::{Duration, Instant};

use opweave::{
    Config, DType, Device, Engine, Error, ErrorKind, Graph, OutputFile, Predictor, Tensor, Tensors,
};

use crate::plugins::Plugins;
use crate::{Failure, data, log, summary};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// A .toml pipeline or an .onnx model; hf://OWNER/REPO/FILE works wherever a file does
    #[arg(required_unless_present = "data")]
    graph: Option<PathBuf>,
    #[command(flatten)]
    plugins: Plugins,
    /// Reads an input from .npy, .npz, .safetensors, lines of text or, for a sequence or a map,
    /// .json; - is standard input
    #[arg(long = "input", value_name = "NAME=FILE", value_parser = name_and_value::<PathBuf>)]
    inputs: Vec<(String, PathBuf)>,
    /// Gives a string input this text
    #[arg(long = "text", value_name = "NAME=TEXT", value_parser = crate::plugins::option)]
    texts: Vec<(String, String)>,
    /// Writes the outputs to .npz, .safetensors, .jsonl or .parquet, in place of printing a summary;
    /// - is JSON Lines on standard output. With --data, DIR/ gets Parquet parts, and the job can resume
    #[arg(long, value_name = "FILE")]
    pub(crate) output: Option<PathBuf>,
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

/// Whether the reader of standard output has left, as `head` does.
pub(crate) fn is_unread(error: &Error) -> bool {
    error.kind() == ErrorKind::Cancelled && error.node().is_none()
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
        let names: Vec<_> =
            self.inputs.iter().map(|it| &it.0).chain(self.texts.iter().map(|it| &it.0)).collect();
        for (at, name) in names.iter().enumerate() {
            if names[..at].contains(name) {
                return Err(Failure::usage(format_args!("input `{name}` is given twice")));
            }
        }
        let output = self.output.as_deref().filter(|it| it.as_os_str() != "-");
        let (rejects, profile) = (self.stream.rejects.as_deref(), config.profile.as_deref());
        for (what, file) in [("output", output), ("rejects", rejects)] {
            if file.zip(profile).is_some_and(|(file, profile)| place(file) == place(profile)) {
                return Err(Failure::usage(format_args!(
                    "the {what} and the profile cannot be the same file"
                )));
            }
        }
        // Before the graph, which may take long to load. A job checks its folder itself.
        let is_folder =
            |it: &Path| it.is_dir() || it.as_os_str().as_encoded_bytes().ends_with(b"/");
        let is_job = self.stream.files().next().is_some();
        let libraries = self.plugins.paths().chain(&config.custom_op_path);
        let libraries = libraries.filter(|path| path.is_file());
        let sources = self.sources().chain([self.graph()?]).chain(libraries);
        for (what, file) in [("output", output), ("rejects", rejects), ("profile", profile)] {
            file.map_or(Ok(()), |file| check_is_apart((what, file), sources.clone()))?;
        }
        output.filter(|it| !(is_job && is_folder(it))).map(OutputFile::create).transpose()?;
        Ok(())
    }

    fn graph(&self) -> Result<&PathBuf, Failure> {
        let missing = || Failure::usage("name a graph, as in `opweave run GRAPH --data PATH`");
        self.graph.as_ref().or(self.stream.graph()).ok_or_else(missing)
    }

    pub(crate) fn reads_of_standard_input(&self) -> usize {
        self.sources().filter(|file| file.as_os_str() == "-").count()
    }

    fn sources(&self) -> impl Iterator<Item = &PathBuf> + Clone {
        self.inputs.iter().map(|(_, file)| file).chain(self.stream.files())
    }

    /// Writes the outputs of one run, if there is a file for them.
    pub(crate) fn write(&self, outputs: &Tensors) -> Result<(), Failure> {
        match self.output.as_ref().map(|path| OutputFile::create(path)?.write(outputs.iter())) {
            Some(Err(error)) if !is_unread(&error) => Err(Failure::run(error)),
            _ => Ok(()),
        }
    }

    pub(crate) fn plan(&self, config: Config) -> Result<(Impatient, Predictor), Failure> {
        let (path, graph) = (self.graph()?, Graph::load(self.graph()?)?);
        let engine = self.plugins.engine(config)?;
        let in_graph = |error| Failure::usage(format_args!("{}: {error}", path.display()));
        let predictor = engine.predictor(graph).map_err(in_graph)?;
        Ok((Impatient(engine), predictor))
    }

    /// Reads each `--input` and `--text`.
    pub(crate) fn load(&self, predictor: &Predictor) -> Result<Vec<(String, Tensor)>, Failure> {
        let load = |(name, file): &(String, PathBuf)| {
            let in_input = |error| {
                Failure::usage(format_args!("cannot read the file for input `{name}`: {error}"))
            };
            Ok((name.clone(), Tensor::load(file, predictor.input(name)?).map_err(in_input)?))
        };
        let text = |(name, text): &(String, String)| {
            let input = predictor.input(name)?;
            if input.dtype() != DType::String {
                let why = format_args!("input `{name}` is {input}, but --text gives only strings");
                return Err(Failure::usage(why));
            }
            let shape = vec![1; input.shape().map_or(1, <[_]>::len)];
            Ok((name.clone(), Tensor::from_strings(&shape, &[text])?))
        };
        self.inputs.iter().map(load).chain(self.texts.iter().map(text)).collect()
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
    let (engine, predictor) = arguments.plan(config)?;
    let inputs = arguments.load(&predictor)?;

    let start = Instant::now();
    let job = arguments.stream.job(&inputs, arguments.output.as_deref());
    let ([what, rest], time, text) = if let Some(job) = job {
        let Some((report, text)) = data::run(&predictor, &job, |_| ())? else {
            return Ok(String::new());
        };
        (data::summary(&report, &job), start.elapsed(), text)
    } else {
        let (outputs, time) = (predictor.run(inputs).map_err(failure)?, start.elapsed());
        arguments.write(&outputs)?;
        let text =
            if arguments.output.is_none() { summary::outputs(&outputs) } else { String::new() };
        (["ran".into(), String::new()], time, text)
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
            "{what} in {milliseconds:.1} ms{rest}; custom-op threads: {threads}{restarts}"
        ));
    }
    Ok(text)
}

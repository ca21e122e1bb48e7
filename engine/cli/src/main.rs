//! The `opweave` command. Results go to standard output, and all else to standard error.

mod bench;
mod check;
mod data;
mod describe;
mod log;
mod new;
mod plugins;
mod progress;
mod run;
#[cfg(feature = "serve")]
mod serve;
mod show;
mod summary;

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use opweave::{Config, Device};

use crate::plugins::Plugins;

/// Runs graphs of built-in and plugin operators.
#[derive(Parser)]
#[command(
    name = "opweave",
    version,
    after_help = "Settings come from the environment: see `opweave env`."
)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Runs a pipeline or an ONNX model, once or over a data set
    Run(run::Arguments),
    /// Serves graphs over REST and gRPC, by the Open Inference Protocol
    #[cfg(feature = "serve")]
    Serve(serve::Arguments),
    /// Not in this build
    #[cfg(not(feature = "serve"))]
    Serve {
        #[arg(allow_hyphen_values = true, hide = true)]
        _arguments: Vec<std::ffi::OsString>,
    },
    /// Measures a graph's latency and throughput, and where its time goes
    Bench(bench::Arguments),
    /// Shows a graph's inputs, outputs and operators, and what it needs that is missing
    Show(show::Arguments),
    /// Makes a plugin project with an operator, a test and a pipeline
    New(new::Arguments),
    /// Shows what each operator says of itself
    Ops {
        /// Lists only the operators that have one of these in their name, such as conv or text.
        #[arg(value_name = "NAME")]
        names: Vec<String>,
        /// With --plugin, lists the built-in operators too
        #[arg(long)]
        all: bool,
        #[command(flatten)]
        plugins: Plugins,
        /// Prints JSON
        #[arg(long)]
        json: bool,
    },
    /// Tests a plugin's operators, from their own descriptions and examples
    Check(check::Arguments),
    /// Shows each setting, its value and where that came from
    Env {
        /// Prints JSON
        #[arg(long)]
        json: bool,
    },
}

/// Why the command stops, and its exit status.
struct Failure(String, u8);

impl Failure {
    /// The call, a setting or a file is wrong.
    fn usage(message: impl Display) -> Self {
        Self(message.to_string(), 2)
    }

    /// The run itself failed.
    fn run(message: impl Display) -> Self {
        Self(message.to_string(), 1)
    }
}

impl From<opweave::Error> for Failure {
    fn from(error: opweave::Error) -> Self {
        Self::usage(error)
    }
}

fn main() -> ExitCode {
    if opweave::serve_if_worker() {
        return ExitCode::SUCCESS;
    }
    #[cfg(feature = "parquet")]
    opweave::hide_caught_panics();
    let Err(Failure(message, status)) = execute(Arguments::parse().command) else {
        return ExitCode::SUCCESS;
    };
    log::line(format_args!("error: {message}"));
    ExitCode::from(status)
}

fn execute(command: Command) -> Result<(), Failure> {
    let mut config = log::while_reading(Config::from_env)?;
    use Command::{Bench, Env, Run, Serve};
    if !matches!(command, Run(_) | Serve { .. } | Bench(_) | Env { .. }) {
        config.profile = None; // or it would replace a run's trace
    }
    let text = match command {
        Command::Run(arguments) => run::run(config, &arguments)?,
        #[cfg(feature = "serve")]
        Command::Serve(arguments) => return serve::serve(config, arguments),
        #[cfg(not(feature = "serve"))]
        Command::Serve { .. } => {
            return Err(Failure::usage(
                "this build leaves the server out, to be quicker; install the whole command with \
                 `cargo install --locked --path engine/cli`",
            ));
        }
        Command::Bench(arguments) => return bench::bench(config, &arguments),
        Command::Show(arguments) => show::show(config, &arguments)?,
        Command::New(arguments) => new::new(&arguments)?,
        Command::Ops { names, all, plugins, json } => {
            config.device = Device::Cpu; // listing needs no GPU
            let mut operators = plugins.engine(config)?.operators();
            let hides_built_ins =
                !all && !json && names.is_empty() && plugins.paths().next().is_some();
            operators.retain(|operator| !hides_built_ins || operator.plugin.is_some());
            describe::operators(&describe::select(operators, &names)?, json)
        }
        Command::Check(arguments) => return check::check(config, arguments),
        Command::Env { json } => describe::settings(&config.settings(), json),
    };
    print(&text)
}

fn print(text: &str) -> Result<(), Failure> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Failure::run(format_args!("cannot write to standard output: {error}")))
        }
        _ => Ok(()),
    }
}

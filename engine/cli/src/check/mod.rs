//! `opweave check`: starts a process for each operator, and reports what it says or how it ends.

mod worker;

use std::fmt::Display;
use std::path::PathBuf;
use std::time::Duration;

use opweave::{Config, Device};

use self::worker::{Message, Worker};
use crate::plugins::{self, option};
use crate::summary::printable;
use crate::{Failure, print};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// A library, a Python file, or the folder of a Cargo package, which is built first
    #[arg(required_unless_present = "built_in")]
    plugin: Option<PathBuf>,
    /// Gives the plugin an option, such as an endpoint
    #[arg(long = "option", value_name = "NAME=VALUE", value_parser = option)]
    options: Vec<(String, String)>,
    /// cuda or cuda:N also compares each CUDA kernel with that for the CPU
    #[arg(long)]
    device: Option<Device>,
    /// When a call counts as hung
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = seconds)]
    timeout: Duration,
    /// Checks the built-in operators in place of a plugin
    #[arg(long, conflicts_with_all = ["plugin", "options"])]
    built_in: bool,
}

pub(crate) fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected 0.001 to 86400 seconds")
}

/// What has been found of one operator.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Verdict {
    Passed,
    Warned,
    Unchecked,
    Faulty,
}

pub(crate) fn check(mut config: Config, mut arguments: Arguments) -> Result<(), Failure> {
    config.device = arguments.device.unwrap_or(config.device);
    if let Some(task) = worker::task() {
        return worker::work(config, &arguments, &task);
    }
    arguments.plugin = arguments.plugin.as_deref().map(plugins::library).transpose()?;
    if let Some(library) = &arguments.plugin {
        let needs = opweave::check::needs(library)?;
        let glibc = needs.glibc.map(|version| format!("glibc {version} or later"));
        let python = needs.python.then(|| "Python".into());
        let needs: Vec<_> = python.into_iter().chain(needs.libraries).chain(glibc).collect();
        let needs = if needs.is_empty() { "nothing".into() } else { needs.join(", ") };
        print(&format!("{}\n\n", printable(&format!("{} needs {needs}", library.display()))))?;
    }

    let operators = list(&arguments)?;
    let check = |(at, (name, _)): (usize, &(String, bool))| check_one(&arguments, at, name);
    let verdicts = operators.iter().enumerate().map(check).collect::<Result<Vec<_>, _>>()?;
    let count = |wanted| verdicts.iter().filter(|&&verdict| verdict == wanted).count();
    let [passed, warned, unchecked, faulty] =
        [Verdict::Passed, Verdict::Warned, Verdict::Unchecked, Verdict::Faulty].map(count);
    print(&format!(
        "\n{passed} ok, {warned} with warnings, {unchecked} not checked, {faulty} with faults\n"
    ))?;
    if config.device == Device::Cpu && operators.iter().any(|&(_, has_cuda)| has_cuda) {
        print("CUDA kernels are checked only with --device cuda\n")?;
    }
    match (faulty, passed + warned) {
        (0, 0) => Err(Failure::run("no operator could be checked")),
        (0, _) => Ok(()),
        _ => Err(Failure::run("the check found faults")),
    }
}

/// Each operator's name, and whether it has a CUDA kernel.
fn list(arguments: &Arguments) -> Result<Vec<(String, bool)>, Failure> {
    let (mut worker, mut operators) = (Worker::start(arguments, None)?, Vec::new());
    let in_plugin = |what| Failure::run(format_args!("the plugin cannot be checked: {what}"));
    while let Some(message) = worker.next().map_err(in_plugin)? {
        match message {
            Message::Operator { name, has_cuda } => operators.push((name, has_cuda)),
            Message::Refused(why) => return Err(Failure::usage(why)),
            _ => {}
        }
    }
    match operators.is_empty() {
        true => Err(in_plugin("it registers no operator".into())),
        false => Ok(operators),
    }
}

fn check_one(arguments: &Arguments, at: usize, name: &str) -> Result<Verdict, Failure> {
    let tell = |label: &str, text: &dyn Display| {
        print(&(printable(&format!("{label:8} {name}: {text}")) + "\n"))
    };
    let (mut worker, mut verdict, mut calls) =
        (Worker::start(arguments, Some(at))?, Verdict::Passed, 0);
    loop {
        let (message, is_last) = match worker.next() {
            Ok(Some(message)) => (message, false),
            Ok(None) => break,
            Err(end) => (Message::Fault(end), true),
        };
        match message {
            Message::Fault(fault) | Message::Refused(fault) => {
                verdict = Verdict::Faulty;
                tell("FAULT", &fault)?;
            }
            Message::Warning(warning) => {
                verdict = if verdict == Verdict::Faulty { verdict } else { Verdict::Warned };
                tell("warning", &warning)?;
            }
            Message::Checked(count) => calls = count,
            _ => {}
        }
        if is_last {
            break;
        }
    }
    match (verdict, calls) {
        (Verdict::Faulty, _) | (Verdict::Warned, 1..) => Ok(verdict),
        (_, 0) => Ok(Verdict::Unchecked),
        (_, 1) => tell("ok", &"1 case").map(|()| verdict),
        _ => tell("ok", &format_args!("{calls} cases")).map(|()| verdict),
    }
}

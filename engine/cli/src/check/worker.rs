//! The process in which a plugin's code runs: this program again, with a task in its environment.
//!
//! It sends lines of JSON through its standard input, which is a socket, so that nothing that the
//! plugin prints can be taken for a message.

use std::env;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::time::Duration;

use opweave::check::{self, Event};
use opweave::{Config, Engine, Isolation, LoadOptions, OperatorInfo};
use serde::{Deserialize, Serialize};

use super::Arguments;
use crate::{Failure, plugins};

/// Holds an operator's position, or anything else to have the operators listed.
const TASK: &str = "_OPWEAVE_CHECK_TASK";

#[derive(Deserialize, Serialize)]
pub(super) enum Message {
    /// What it is about to do.
    Doing(String),
    /// Why the plugin does not load.
    Refused(String),
    Operator {
        name: String,
        has_cuda: bool,
    },
    Fault(String),
    Warning(String),
    Checked(usize),
    Done,
}

pub(super) fn task() -> Option<String> {
    env::var(TASK).ok()
}

/// The worker's side.
pub(super) fn work(config: Config, arguments: &Arguments, task: &str) -> Result<(), Failure> {
    let mut socket = File::from(io::stdin().as_fd().try_clone_to_owned().map_err(Failure::run)?);
    let mut send = |message: Message| {
        let line = serde_json::to_string(&message).unwrap_or_default() + "\n";
        if socket.write_all(line.as_bytes()).is_err() {
            std::process::exit(1); // nobody listens any more
        }
    };
    if let Err(error) = perform(config, arguments, task.parse().ok(), &mut send) {
        send(Message::Refused(error.to_string()));
    }
    send(Message::Done);
    Ok(())
}

fn perform(
    mut config: Config,
    arguments: &Arguments,
    chosen: Option<usize>,
    send: &mut impl FnMut(Message),
) -> opweave::Result<()> {
    // The check must see the plugin's own memory, and has its own idea of a hang.
    (config.custom_op_isolation, config.custom_op_timeout) = (Isolation::None, Duration::ZERO);
    config.custom_op_limits.clear();
    let mut how = LoadOptions::default();
    if arguments.plugin.as_ref().map(check::needs).transpose()?.is_some_and(|needs| needs.python) {
        // One worker, so that concurrent calls meet.
        (how.isolated, config.cpu_threads) = (Some(true), 1);
    }
    let engine = Engine::new(config)?;
    how.options.clone_from(&arguments.options);
    arguments.plugin.iter().try_for_each(|library| plugins::load(&engine, library, &how))?;
    let mut operators = engine.operators();
    operators.retain(|operator| operator.plugin.is_none() == arguments.built_in);
    operators.retain(|operator| operator.subgraphs().is_empty());
    // SAFETY: whoever runs the command vouches for the plugins that they name.
    unsafe { engine.load_custom_op_path()? };

    if let Some(operator) = chosen.and_then(|at| operators.get(at)) {
        let report = |event| match event {
            Event::Calling(call) => send(Message::Doing(call)),
            Event::Fault(fault) => send(Message::Fault(fault)),
            Event::Warning(warning) => send(Message::Warning(warning)),
            _ => {}
        };
        let checked = check::operator(&engine, operator, arguments.timeout, report)?;
        send(Message::Checked(checked));
    } else {
        for operator in &operators {
            let (name, has_cuda) =
                (label(operator, &operators), operator.devices.contains(&"cuda"));
            send(Message::Operator { name, has_cuda });
        }
    }
    send(Message::Doing("while shutting down".into()));
    Ok(())
}

/// An operator's name, with its first opset if it has several versions.
fn label(operator: &OperatorInfo, all: &[OperatorInfo]) -> String {
    let name = operator.to_string();
    match all.iter().filter(|other| other.to_string() == name).count() {
        1 => name,
        _ => format!("{name} from opset {}", operator.first_opset),
    }
}

/// The command's side. Dropping it ends the process.
pub(super) struct Worker {
    process: Child,
    messages: BufReader<UnixStream>,
    doing: String,
    is_done: bool,
}

impl Worker {
    /// Starts one that checks the operator at a position, or lists them all.
    pub(super) fn start(arguments: &Arguments, chosen: Option<usize>) -> Result<Self, Failure> {
        let start = || {
            let (ours, theirs) = UnixStream::pair()?;
            // The worker notices a hung call itself. This is for one in set-up, and for a few in a row.
            ours.set_read_timeout(Some(3 * arguments.timeout + Duration::from_secs(2)))?;
            let mut command = Command::new(env::current_exe()?);
            command.env(TASK, chosen.map_or("list".into(), |at| at.to_string()));
            command
                .args(["check".into(), format!("--timeout={}", arguments.timeout.as_secs_f64())]);
            command.args(arguments.device.map(|device| format!("--device={device}")));
            command.args(
                arguments.options.iter().map(|(name, value)| format!("--option={name}={value}")),
            );
            match &arguments.plugin {
                Some(library) => command.arg("--").arg(library),
                None => command.arg("--built-in"),
            };
            let process = command.stdin(OwnedFd::from(theirs)).stdout(io::stderr()).spawn()?;
            let doing = "while loading".into();
            io::Result::Ok(Self { process, messages: BufReader::new(ours), doing, is_done: false })
        };
        start().map_err(|error| Failure::run(format_args!("cannot start a process: {error}")))
    }

    /// The next message, `None` after a clean end, or else how the process ended.
    pub(super) fn next(&mut self) -> Result<Option<Message>, String> {
        let mut line = String::new();
        if self.messages.read_line(&mut line).is_err() {
            return Err(format!("it hangs ({})", self.doing));
        }
        let Ok(message) = serde_json::from_str(&line) else {
            // The socket closes as the process exits. If the plugin closed it, nothing more can be learnt.
            _ = self.process.kill();
            return match self.process.wait() {
                Ok(status) if status.success() && self.is_done => Ok(None),
                Ok(status) if status.code().is_some() => {
                    Err(format!("it ends the process, with {status} ({})", self.doing))
                }
                Ok(status) => Err(format!("it crashes, with {status} ({})", self.doing)),
                Err(error) => Err(format!("its process is lost: {error}")),
            };
        };
        match &message {
            Message::Doing(what) => self.doing.clone_from(what),
            Message::Done => self.is_done = true,
            _ => {}
        }
        Ok(Some(message))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

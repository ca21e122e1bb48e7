//! The worker's side: loading the plugin, and following the host's orders.
//!
//! The first thread reads the socket. Each lane is one long blocking operation of the worker's own
//! scheduler, whose compute pool serves the plugin's parallel-for.

mod call;
mod serve;
mod ties;

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use opweave_scheduler::{Options, Scheduler};
use parking_lot::Mutex;

use self::call::Call;
use self::serve::Created;
use self::ties::{lose_host, quit};
use super::description::Description;
use super::lane::Lane;
use super::launch::{is_worker, set_default_worker, this_program};
use super::socket;
use super::wire::{self, GREETING, Order, Report, Setup};
use crate::base::{Config, Result};
use crate::operator::format::{Code, Format};
use crate::operator::host::{LOG_RELAY, PredictorSettings, States};
use crate::operator::library::LibraryFile;
use crate::operator::{Instance, Operator, Resources, ort_library};

/// The exit status of a worker that has found a lane overwritten.
pub(super) const CORRUPTED: i32 = 213;

/// Lets this program be the worker process for its own [isolated](crate::LoadOptions::isolated)
/// plugins, so that it needs no `opweave` command. Call it first in `main`.
///
/// ```
/// if opweave::serve_if_worker() {
///     return;
/// }
/// ```
///
/// In a worker it serves the plugin, and returns true when that has shut down. Otherwise it returns
/// false at once.
#[must_use = "a worker must exit afterwards"]
pub fn serve_if_worker() -> bool {
    if !is_worker() {
        set_default_worker(vec![this_program().into()]);
        return false;
    }
    if let Ok(link) = Link::take_over() {
        follow_orders(&Arc::new(link));
    }
    true
}

/// The worker's end of the socket.
struct Link {
    socket: UnixStream,
    sending: Mutex<()>,
}

impl Link {
    fn take_over() -> io::Result<Self> {
        let socket = ties::take_over()?;
        socket::send(&socket, GREETING.as_bytes(), &[], None)?;
        Ok(Self { socket, sending: Mutex::default() })
    }

    /// Fails only for a report that is too long.
    fn report(&self, report: &Report, elements: &[u8]) -> Result<()> {
        let (message, _turn) = (wire::encode(report)?, self.sending.lock());
        socket::send(&self.socket, &message, elements, None).unwrap_or_else(|_| lose_host());
        Ok(())
    }

    fn next_order(&self) -> (Order, Option<File>) {
        let Ok(Some(packet)) = socket::receive(&self.socket) else { lose_host() };
        (wire::decode(&packet.message).unwrap_or_else(|_| quit(1)), packet.file)
    }
}

/// What the lanes share.
struct Plugin {
    link: Arc<Link>,
    settings: PredictorSettings,
    /// Emptied to shut the plugin down.
    loaded: Mutex<Loaded>,
    calls: Mutex<HashMap<u64, Arc<Call>>>,
}

#[derive(Default)]
struct Loaded {
    ordered_states: HashMap<u64, Arc<States>>,
    kernels: HashMap<u64, Arc<Created>>,
    operators: Vec<Arc<Operator>>,
    _instance: Option<Arc<Instance>>,
}

fn follow_orders(link: &Arc<Link>) {
    let (Order::Load(setup), _) = link.next_order() else { quit(1) };
    ties::end_group_with_host().unwrap_or_else(|_| quit(1));
    let relay = link.clone();
    let log = move |level, line: &str| _ = relay.report(&Report::Log(level, line.into()), &[]);
    _ = LOG_RELAY.set(Box::new(log));
    let (plugin, description) = match load(link, &setup) {
        Ok((plugin, description)) => (Some(Arc::new(plugin)), Ok(description)),
        Err(error) => (None, Err(error.into())),
    };
    if let Err(error) = link.report(&Report::Loaded(description), &[]) {
        _ = link.report(&Report::Loaded(Err(error.into())), &[]);
    }
    let Some(plugin) = plugin else { return };

    let mut options = Options::default();
    (options.cpu_threads, options.stall_timeout) = (setup.cpu_threads, None);
    // The host bounds the lanes, and keeps idle ones for a while itself.
    (options.custom_op_threads, options.idle_timeout) = (usize::MAX, Duration::ZERO);
    let scheduler = Scheduler::new(options);
    loop {
        match link.next_order() {
            (Order::OpenLane, Some(file)) => {
                let (plugin, lane) = (plugin.clone(), Lane::open(file).unwrap_or_else(|_| quit(1)));
                let op = scheduler.op("lane", ()).blocking();
                let pushed = op.push(move |context, ()| {
                    serve::lane(&plugin, context, lane);
                    Ok(())
                });
                pushed.unwrap_or_else(|_| quit(1));
            }
            (Order::Cancel(id), _) => {
                let call = plugin.calls.lock().get(&id).cloned();
                call.inspect(|call| call.cancel());
            }
            (Order::Stop, _) => break,
            _ => quit(1),
        }
    }
    drop(scheduler);
    plugin.settings.resources.reaper.stop(true);
    let loaded = std::mem::take(&mut *plugin.loaded.lock());
    drop(loaded);
}

fn load(link: &Arc<Link>, setup: &Setup) -> Result<(Plugin, Description)> {
    let mut config = Config::default();
    (config.cpu_threads, config.memory_limit) = (setup.cpu_threads, setup.tensor_memory);
    config.custom_op_idle_timeout = setup.idle_timeout;
    let settings = PredictorSettings::new(&Arc::new(Resources::new(&config)?), &config, None)?;
    // SAFETY: whoever has loaded it in the host has vouched for it.
    let (instance, operators) = unsafe { code(setup)?.start(&setup.options)? };
    let operators: Vec<_> = operators.into_iter().map(Arc::new).collect();
    let description = Description::of(&instance, &operators)?;
    let loaded = Mutex::new(Loaded { operators, _instance: Some(instance), ..Loaded::default() });
    Ok((Plugin { link: link.clone(), settings, loaded, calls: Mutex::default() }, description))
}

/// # Safety
/// The plugin must keep the rules of its ABI.
unsafe fn code(setup: &Setup) -> Result<Code> {
    let [path, copy] = [&setup.path, setup.copy.as_ref().unwrap_or(&setup.path)]
        .map(|path| Path::new(OsStr::from_bytes(path)));
    // SAFETY: the caller's promise.
    unsafe {
        match setup.format {
            Format::Plugin => Code::map(copy),
            Format::Script => Ok(Code::Script(path.into(), setup.source[..].into())),
            _ => LibraryFile::read(copy)
                .and_then(|it| ort_library::map(path, &it.bytes, it.fingerprint())),
        }
    }
}

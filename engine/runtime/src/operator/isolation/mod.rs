//! Running a plugin in a worker process.
//!
//! The *worker* loads the library into the same host code that an engine uses. The engine's process,
//! the *host*, registers a stand-in for each operator. They are joined by one socket, for orders and
//! reports, and by a *lane* of shared memory for each thread that is calling.
//!
//! 1. The host trusts nothing in a lane. It copies bytes out, and checks them in its own copy.
//! 2. A worker never sees the host's tensors, only copies.
//! 3. No thread of the host waits for a worker without watching for the worker's end, for the call's
//!    time-out and for its cancellation.
//! 4. A worker holds nothing that the host cannot make again, except ordered state.

mod call;
mod description;
mod exchange;
mod helpers;
mod lane;
mod lanes;
mod launch;
mod pack;
mod patience;
mod process;
mod proxy;
mod reports;
pub(crate) mod resident;
mod socket;
mod supervisor;
mod wire;
mod worker;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use self::launch::Launch;
pub(crate) use self::launch::is_worker;
pub use self::launch::set_default_worker;
pub(crate) use self::proxy::create;
pub(crate) use self::supervisor::Supervisor;
pub use self::worker::serve_if_worker;
use super::format::Format;
use super::library::LibraryFile;
use super::options::Options;
use super::{Instance, Operator, Resources};
use crate::base::{Config, Result};

/// Starts a library's worker, and returns the stand-ins for what it has registered there.
pub(super) fn load(
    resources: &Resources,
    config: &Config,
    file: &Arc<LibraryFile>,
    format: Format,
    options: &Options,
    is_replaceable: bool,
) -> Result<(Arc<Instance>, Vec<Operator>)> {
    let launch = Launch::new(resources, config, file, format, options, is_replaceable)?;
    let (supervisor, description) = Supervisor::start(launch)?;
    description.register(supervisor, &resources.host)
}

/// A number for a process, a kernel, a state or a call. It is never 0.
fn new_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Relaxed)
}

//! The driver's state: memory, streams and events, and each device's primary context.
//!
//! Calls only enqueue. [`Context::wait`] is the one place where work runs and where the host
//! learns that it has.

mod graph;
mod streams;
mod table;
mod wait;
mod work;

use std::collections::HashMap;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Instant;

use crate::clock::{Clock, StreamId};
use crate::limits::DEVICES;
use crate::memory::Memory;
use crate::ptx::Kernel;
use crate::status::{Error, Result, Status, explain};
pub(crate) use graph::Graph;
use streams::Streams;
use table::Table;
pub(crate) use work::Work;

#[derive(Clone)]
pub(crate) struct Event {
    pub(crate) device: usize,
    pub(crate) timed: bool,
    /// The work that the event stands for: none until it is recorded.
    pub(crate) clock: Clock,
    /// When the stream got to the latest record, if there is a record.
    pub(crate) time: Option<Arc<OnceLock<Instant>>>,
}

pub(crate) struct Module {
    /// Handles into [`Primary::functions`], by name.
    pub(crate) functions: HashMap<String, usize>,
    /// The allocations that hold its `.global` and `.const` variables.
    pub(crate) variables: Vec<u64>,
}

/// A device's primary context.
#[derive(Default)]
pub(crate) struct Primary {
    /// How often it is retained. At zero it is destroyed.
    pub(crate) retained: usize,
    pub(crate) modules: Table<Module>,
    pub(crate) functions: Table<Arc<Kernel>>,
    pub(crate) graphs: Table<Graph>,
    /// Those that have been instantiated.
    pub(crate) ready_graphs: Table<Graph>,
    /// By allocation, the last work that a call without a stream left unfinished on it.
    pub(crate) unfinished: HashMap<u64, Clock>,
    fault: Option<Status>,
}

pub(crate) struct Driver {
    pub(crate) memory: Memory,
    pub(crate) streams: Streams,
    pub(crate) events: Table<Event>,
    pub(crate) primaries: [Primary; DEVICES],
}

static DRIVER: OnceLock<Mutex<Driver>> = OnceLock::new();

impl Driver {
    /// Starts the driver with `capacity` bytes on each device, unless it has been started.
    pub(crate) fn start(capacity: usize) {
        DRIVER.get_or_init(|| {
            Mutex::new(Driver {
                memory: Memory::new(capacity),
                streams: Streams::new(),
                events: Table::default(),
                primaries: Default::default(),
            })
        });
    }

    /// After a panic under the lock the state cannot be trusted, so every later call fails.
    pub(crate) fn lock() -> Result<MutexGuard<'static, Driver>> {
        DRIVER.get().ok_or(Status::NotInitialized)?.lock().map_err(|_| Status::Unknown.into())
    }

    /// Destroys all that a device's context holds, pending work and the fault included.
    pub(crate) fn reset(&mut self, device: usize) {
        self.abandon(device);
        self.streams.destroy_all(device);
        self.events.retain(|event| event.device != device);
        self.memory.clear(device);
        self.primaries[device] = Primary::default();
    }

    fn abandon(&mut self, device: usize) {
        for item in self.streams.abandon(device) {
            item.work.spans().for_each(|(span, _)| _ = self.memory.end_watch(span));
        }
    }

    /// Stops a device until its context is reset.
    fn fault(&mut self, device: usize, error: &Error) {
        explain(format_args!("device {device} faults"), error);
        self.primaries[device].fault = Some(error.status);
        self.abandon(device);
    }

    fn check_fault(&self, device: usize) -> Result {
        self.primaries[device].fault.map_or(Ok(()), |status| Err(status.into()))
    }
}

/// The locked driver, as a thread sees it whose current context is that of `device`.
pub(crate) struct Context {
    driver: MutexGuard<'static, Driver>,
    pub(crate) device: usize,
}

impl Context {
    pub(crate) fn enter(driver: MutexGuard<'static, Driver>, device: usize) -> Result<Context> {
        if driver.primaries[device].retained == 0 {
            return Err(Status::ContextIsDestroyed.because("the context has been released"));
        }
        driver.check_fault(device)?;
        Ok(Context { driver, device })
    }

    pub(crate) fn primary(&mut self) -> &mut Primary {
        &mut self.driver.primaries[self.device]
    }

    /// A live stream on any device that has not faulted, and that device.
    pub(crate) fn stream(&self, handle: usize) -> Result<(StreamId, usize)> {
        let id = self.streams.find(handle, self.device)?;
        let device = self.streams.get(id).device;
        self.check_fault(device).map(|()| (id, device))
    }

    /// Returns the work's clock.
    pub(crate) fn enqueue(&mut self, stream: StreamId, work: Work) -> Clock {
        work.prepare(&mut self.memory);
        self.streams.enqueue(stream, work, &Clock::default())
    }

    /// Frees device or pinned memory. Pending work that uses it faults when it runs, and so does
    /// the device now if work has used it that the host has not waited for.
    pub(crate) fn free(&mut self, address: u64) -> Result {
        let Driver { memory, streams, .. } = &mut *self.driver;
        if let Err(error) = memory.free(address, self.device)?.check_free(&streams.host) {
            self.driver.fault(self.device, &error);
        }
        self.check_fault(self.device)
    }
}

impl Deref for Context {
    type Target = Driver;

    fn deref(&self) -> &Driver {
        &self.driver
    }
}

impl DerefMut for Context {
    fn deref_mut(&mut self) -> &mut Driver {
        &mut self.driver
    }
}

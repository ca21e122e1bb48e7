//! Watching the engine's calls of the driver, and changing their timing or their results.
//!
//! This program defines the driver's functions itself, so the engine finds these first.
//! A spy sees the whole process, so it is for tests that run [`alone`](crate::alone).

use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex, OnceLock, RwLock};
use std::{mem, thread};

use crate::driver::{Handle, NOT_READY, real};

type Meddler = Arc<dyn Fn(&str) -> Option<i32> + Send + Sync>;

static SPY: RwLock<Option<Meddler>> = RwLock::new(None);

/// Every parameter is an integer or a pointer, and so is passed in a word.
macro_rules! intercept {
    ($($name:ident($($parameter:ident),*);)*) => {
        const WATCHED: &[&str] = &[$(stringify!($name)),*];
        $(#[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($parameter: usize),*) -> i32 {
            type Function = unsafe extern "C" fn($($parameter: usize),*) -> i32;
            static REAL: OnceLock<Function> = OnceLock::new();
            // SAFETY: the driver's function of this name is called as this type is.
            let find = || unsafe { mem::transmute::<Handle, Function>(real(stringify!($name))) };
            let spy = SPY.read().unwrap().clone();
            let forged = spy.and_then(|spy| spy(stringify!($name)));
            // SAFETY: the caller's own arguments.
            forged.unwrap_or_else(|| unsafe { REAL.get_or_init(find)($($parameter),*) })
        })*
    };
}

intercept! {
    cuInit(a);
    cuDriverGetVersion(a);
    cuDeviceGetCount(a);
    cuDeviceGet(a, b);
    cuDeviceGetAttribute(a, b, c);
    cuDeviceTotalMem_v2(a, b);
    cuDevicePrimaryCtxRetain(a, b);
    cuDevicePrimaryCtxRelease_v2(a);
    cuCtxGetCurrent(a);
    cuCtxSetCurrent(a);
    cuCtxPushCurrent_v2(a);
    cuCtxPopCurrent_v2(a);
    cuCtxSynchronize();
    cuStreamCreate(a, b);
    cuStreamDestroy_v2(a);
    cuStreamQuery(a);
    cuStreamSynchronize(a);
    cuStreamWaitEvent(a, b, c);
    cuEventCreate(a, b);
    cuEventDestroy_v2(a);
    cuEventElapsedTime(a, b, c);
    cuEventRecord(a, b);
    cuEventSynchronize(a);
    cuMemAlloc_v2(a, b);
    cuMemAllocHost_v2(a, b);
    cuMemFree_v2(a);
    cuMemFreeHost(a);
    cuMemcpyDtoDAsync_v2(a, b, c, d);
    cuMemcpyDtoHAsync_v2(a, b, c, d);
    cuMemcpyHtoDAsync_v2(a, b, c, d);
    cuMemcpyPeerAsync(a, b, c, d, e, f);
    cuModuleLoadDataEx(a, b, c, d, e);
    cuModuleGetFunction(a, b, c);
    cuModuleUnload(a);
    cuFuncSetAttribute(a, b, c);
    cuLaunchKernel(a, b, c, d, e, f, g, h, i, j, k);
    cuGraphCreate(a, b);
    cuGraphAddKernelNode(a, b, c, d, e);
    cuGraphDestroy(a);
    cuGraphInstantiateWithFlags(a, b, c);
    cuGraphLaunch(a, b);
    cuGraphExecDestroy(a);
}

#[test]
fn every_function_that_the_engine_calls_is_watched() {
    let declarations = include_str!("../../../engine/runtime/src/device/driver/api.rs").lines();
    let names = declarations.filter_map(|line| Some(line.strip_prefix("    ")?.split_once('(')?.0));
    assert_eq!(names.filter(|name| name.starts_with("cu")).collect::<Vec<_>>(), WATCHED);
}

/// From now on `spy` gets the name of each call, and may give a result in the driver's place.
pub(crate) fn meddle(spy: impl Fn(&str) -> Option<i32> + Send + Sync + 'static) {
    *SPY.write().unwrap() = Some(Arc::new(spy));
}

#[derive(Default)]
struct Log {
    calls: BTreeMap<String, usize>,
    is_busy: bool,
}

/// Counts calls, and can make the device seem to lag behind the host.
#[derive(Clone, Default)]
pub(crate) struct Spy(Arc<(Mutex<Log>, Condvar)>);

impl Spy {
    /// What a wait for a download is counted as.
    pub(crate) const DOWNLOAD: &str = "download";

    pub(crate) fn new() -> Self {
        Self::with_pauses(|_, _| ())
    }

    /// `pause` gets each call once it has been counted.
    pub(crate) fn with_pauses(pause: fn(&Self, &str)) -> Self {
        let spy = Self::default();
        let installed = spy.clone();
        meddle(move |name| {
            let is_download =
                name == "cuEventSynchronize" && thread::current().name() == Some("opweave-cuda");
            installed.note(if is_download { Self::DOWNLOAD } else { name });
            pause(&installed, name);
            installed.wait_until(|log| !(is_download && log.is_busy));
            (name == "cuStreamQuery" && installed.0.0.lock().unwrap().is_busy).then_some(NOT_READY)
        });
        spy
    }

    /// While the device is busy, no stream reads as idle and no download arrives.
    pub(crate) fn set_busy(&self, is_busy: bool) {
        self.change(|log| log.is_busy = is_busy);
    }

    /// Counts a call, or anything else.
    pub(crate) fn note(&self, name: &str) {
        self.change(|log| *log.calls.entry(name.into()).or_default() += 1);
    }

    pub(crate) fn wait_for(&self, name: &str, count: usize) {
        self.wait_until(|log| log.calls.get(name) >= Some(&count));
    }

    pub(crate) fn count(&self, name: &str) -> usize {
        self.0.0.lock().unwrap().calls.get(name).copied().unwrap_or(0)
    }

    /// The counts since they were last taken.
    pub(crate) fn take(&self) -> BTreeMap<String, usize> {
        mem::take(&mut self.0.0.lock().unwrap().calls)
    }

    /// How many calls have waited for a whole stream, or for the device as a free may.
    pub(crate) fn stalls(&self) -> usize {
        ["cuStreamSynchronize", "cuMemFree_v2", "cuMemFreeHost"]
            .map(|it| self.count(it))
            .iter()
            .sum()
    }

    fn change(&self, change: impl FnOnce(&mut Log)) {
        change(&mut self.0.0.lock().unwrap());
        self.0.1.notify_all();
    }

    fn wait_until(&self, is_so: impl Fn(&Log) -> bool) {
        drop(self.0.1.wait_while(self.0.0.lock().unwrap(), |log| !is_so(log)).unwrap());
    }
}

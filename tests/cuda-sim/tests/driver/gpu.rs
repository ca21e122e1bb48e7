//! Safe wrappers of the driver's calls, on a fresh context that one test has to itself.

use std::ffi::{CString, c_void};
use std::process::Command;
use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use opweave_cuda_sim::*;

pub(crate) const HEADER: &str = ".version 7.8 .target sm_61 .address_size 64\n";
/// What a word of uninitialised memory holds.
pub(crate) const GARBAGE: u32 = 0x7ff5_a5a5;

#[track_caller]
pub(crate) fn ok(status: Status) {
    assert_eq!(status, Status::Success);
}

/// The result of a call that must succeed. `call` gets a valid place for it.
#[track_caller]
pub(crate) fn output<T: Default>(call: impl FnOnce(*mut T) -> Status) -> T {
    let mut value = T::default();
    ok(call(&raw mut value));
    value
}

/// A kernel `k` with two 64-bit parameters in `%a` and `%b`, the thread's x index in `%t`, the
/// address of word `%t` of `%a` in `%at`, and spare registers `%p`, `%h`, `%r` and `%d` 0 to 7.
/// `body` starts on line 3.
pub(crate) fn kernel(declarations: &str, body: &str) -> String {
    format!(
        "{HEADER}{declarations} .visible .entry k(.param .u64 a, .param .u64 b) {{ \
         .reg .b64 %a, %b, %at, %d<8>; .reg .b32 %t, %r<8>; .reg .b16 %h<8>; .reg .pred %p<8>; \
         ld.param.u64 %a, [a]; ld.param.u64 %b, [b]; cvta.to.global.u64 %a, %a; \
         mov.u32 %t, %tid.x; mad.wide.u32 %at, %t, 4, %a;\n{body}\nret; }}"
    )
}

/// Runs `body` in a process of its own that runs only the calling test, and returns its standard
/// error. In that process it returns `None`.
pub(crate) fn in_own_process(body: impl FnOnce()) -> Option<String> {
    in_own_process_with(&[], body)
}

/// The same, with `variables` in that process's environment.
pub(crate) fn in_own_process_with(
    variables: &[(&str, &str)],
    body: impl FnOnce(),
) -> Option<String> {
    const CHILD: &str = "CUDA_SIM_TEST_CHILD";
    if std::env::var_os(CHILD).is_some() {
        body();
        return None;
    }
    let thread = std::thread::current();
    let mut command = Command::new(std::env::current_exe().unwrap());
    let child = command
        .args(["--nocapture", "--exact", thread.name().unwrap()])
        .env(CHILD, "1")
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&child.stdout);
    assert!(child.status.success() && report.contains("1 passed"), "{report}");
    Some(String::from_utf8(child.stderr).unwrap())
}

pub(crate) struct Gpu {
    /// That of device 0, which is current.
    pub(crate) context: Handle,
    /// That of device 1.
    pub(crate) other: Handle,
    _turn: MutexGuard<'static, ()>,
}

impl Drop for Gpu {
    fn drop(&mut self) {
        _ = cuDevicePrimaryCtxRelease_v2(0);
        _ = cuDevicePrimaryCtxRelease_v2(1);
    }
}

impl Gpu {
    pub(crate) fn new() -> Gpu {
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        ok(cuInit(0));
        // SAFETY: `output` passes a valid place.
        let [context, other] =
            [0, 1].map(|at| output(|out| unsafe { cuDevicePrimaryCtxRetain(out, at) }));
        ok(cuCtxSetCurrent(context));
        Gpu { context, other, _turn }
    }

    /// Runs `body` with device 1 current.
    pub(crate) fn on_other<T>(&self, body: impl FnOnce() -> T) -> T {
        ok(cuCtxSetCurrent(self.other));
        let result = body();
        ok(cuCtxSetCurrent(self.context));
        result
    }

    /// Makes the later work of `to` follow the work so far of `from`, a stream of the current device.
    pub(crate) fn order(&self, from: Handle, to: Handle) {
        let event = self.event();
        ok(cuEventRecord(event, from));
        ok(cuStreamWaitEvent(to, event, 0));
    }

    /// Enqueues a [`kernel`] of one thread.
    pub(crate) fn launch(&self, stream: Handle, body: &str, a: u64, b: u64) {
        ok(Launch { stream, ..Launch::new(self.function(&kernel("", body)), 1) }.start(&[a], &[b]));
    }

    pub(crate) fn blocking_stream(&self) -> Handle {
        // SAFETY: `output` passes a valid place.
        output(|out| unsafe { cuStreamCreate(out, 0) })
    }

    pub(crate) fn stream(&self) -> Handle {
        // SAFETY: `output` passes a valid place.
        output(|out| unsafe { cuStreamCreate(out, 1) })
    }

    pub(crate) fn event(&self) -> Handle {
        // SAFETY: `output` passes a valid place.
        output(|out| unsafe { cuEventCreate(out, 0) })
    }

    pub(crate) fn allocate(&self, words: usize) -> u64 {
        // SAFETY: `output` passes a valid place.
        output(|out| unsafe { cuMemAlloc_v2(out, words * 4) })
    }

    pub(crate) fn upload(&self, words: &[u32]) -> u64 {
        let address = self.allocate(words.len());
        // SAFETY: the source is as long as stated.
        ok(unsafe { cuMemcpyHtoD_v2(address, words.as_ptr().cast(), size_of_val(words)) });
        ok(cuStreamSynchronize(0));
        address
    }

    /// Reads memory through the null stream, which does not wait for non-blocking streams.
    pub(crate) fn download(&self, address: u64, words: usize) -> Vec<u32> {
        let mut host = vec![0; words];
        // SAFETY: the destination is as long as stated.
        ok(unsafe { cuMemcpyDtoH_v2(host.as_mut_ptr().cast(), address, words * 4) });
        host
    }

    pub(crate) fn pinned(&self, value: u32) -> PinnedWord<'_> {
        // SAFETY: `output` passes a valid place.
        let start = output(|out| unsafe { cuMemHostAlloc(out, 4, 1) });
        let word = PinnedWord { start, _gpu: self };
        word.set(value);
        word
    }

    /// The module, or the status and the JIT's error log.
    pub(crate) fn load(&self, ptx: &str) -> Result<Handle, (Status, String)> {
        self.load_with_log(ptx, 256)
    }

    pub(crate) fn load_with_log(&self, ptx: &str, size: usize) -> Result<Handle, (Status, String)> {
        let (ptx, mut module, mut log) = (CString::new(ptx).unwrap(), 0, vec![b'#'; size]);
        let mut values = [log.as_mut_ptr().cast(), ptr::without_provenance_mut(size)];
        // SAFETY: the text is terminated, and the two options are a log and its true size.
        let status = unsafe {
            let (image, options) = (ptx.as_ptr().cast(), [5, 6]);
            cuModuleLoadDataEx(&raw mut module, image, 2, options.as_ptr(), values.as_mut_ptr())
        };
        let len = values[1].addr();
        assert_eq!(log[len], 0);
        match status {
            Status::Success => Ok(module),
            _ => Err((status, String::from_utf8_lossy(&log[..len]).into_owned())),
        }
    }

    /// The kernel `k` of a new module.
    pub(crate) fn function(&self, ptx: &str) -> Handle {
        let module = self.load(ptx).unwrap();
        // SAFETY: `output` passes a valid place, and the name is terminated.
        output(|out| unsafe { cuModuleGetFunction(out, module, c"k".as_ptr()) })
    }

    /// Runs a [`kernel`] as one block, and returns the word that each thread has in `%a`.
    pub(crate) fn run(&self, ptx: &str, threads: u32) -> Vec<u32> {
        let out = self.allocate(threads as usize);
        ok(Launch::new(self.function(ptx), threads).start(&[out], &[0]));
        self.download(out, threads as usize)
    }
}

/// Four bytes of pinned memory, which last as long as the context unless freed.
pub(crate) struct PinnedWord<'a> {
    start: *mut c_void,
    _gpu: &'a Gpu,
}

impl PinnedWord<'_> {
    pub(crate) fn address(&self) -> u64 {
        self.start.addr() as u64
    }

    pub(crate) fn get(&self) -> u32 {
        // SAFETY: the word is live and aligned.
        unsafe { self.start.cast::<u32>().read_volatile() }
    }

    pub(crate) fn set(&self, value: u32) {
        // SAFETY: as in `get`.
        unsafe { self.start.cast::<u32>().write_volatile(value) }
    }

    pub(crate) fn send(&self, to: u64, stream: Handle) -> Status {
        // SAFETY: the source is four live bytes.
        unsafe { cuMemcpyHtoDAsync_v2(to, self.start, 4, stream) }
    }

    pub(crate) fn fetch(&self, from: u64, stream: Handle) -> Status {
        // SAFETY: the destination is four live bytes.
        unsafe { cuMemcpyDtoHAsync_v2(self.start, from, 4, stream) }
    }

    pub(crate) fn free(self) {
        // SAFETY: the word came from the driver, and `self` was the only way to it.
        ok(unsafe { cuMemFreeHost(self.start) });
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Launch {
    pub(crate) function: Handle,
    pub(crate) grid: [u32; 3],
    pub(crate) block: [u32; 3],
    pub(crate) shared: u32,
    pub(crate) stream: Handle,
}

impl Launch {
    pub(crate) fn new(function: Handle, threads: u32) -> Launch {
        Launch { function, grid: [1; 3], block: [threads, 1, 1], shared: 0, stream: 0 }
    }

    /// Enqueues a kernel of at most two parameters, which are no longer than `a` and `b`.
    pub(crate) fn start(self, a: &[u64], b: &[u64]) -> Status {
        let Launch { function, grid: [gx, gy, gz], block: [x, y, z], shared, stream } = self;
        let arguments = [a, b].map(|argument| argument.as_ptr().cast_mut().cast());
        let (arguments, extra) = (arguments.as_ptr(), ptr::null());
        // SAFETY: every kernel in these tests keeps to the parameters described above.
        unsafe { cuLaunchKernel(function, gx, gy, gz, x, y, z, shared, stream, arguments, extra) }
    }
}

//! `OrtAllocator` and `OrtMemoryInfo`. There is one of each, for host memory.

use std::ffi::{c_char, c_void};
use std::ptr::{self, NonNull};

use opweave_plugin::{Error, ErrorKind, Result};

use crate::status::Text;
use crate::table::Out;

const ALIGNMENT: usize = 64;

/// Its first fields, which a library's own allocator has too.
#[repr(C)]
pub(crate) struct Allocator {
    version: u32,
    allocate: extern "C" fn(&Self, usize) -> *mut c_void,
    free: unsafe extern "C" fn(&Self, *mut c_void),
    info: extern "C" fn(&Self) -> &'static MemoryInfo,
    reserve: extern "C" fn(&Self, usize) -> *mut c_void,
}

type MemoryInfo = u64;

static HOST: MemoryInfo = 0;
static ALLOCATOR: Allocator = Allocator { version: 18, allocate, free, info, reserve: allocate };

extern "C" fn allocate(_: &Allocator, bytes: usize) -> *mut c_void {
    let mut data = ptr::null_mut();
    // SAFETY: it only writes to the local, which stays null if it fails.
    unsafe { libc::posix_memalign(&mut data, ALIGNMENT, bytes.max(1)) };
    data
}

unsafe extern "C" fn free(_: &Allocator, data: *mut c_void) {
    // SAFETY: by the API it is from `allocate`.
    unsafe { libc::free(data) }
}

extern "C" fn info(_: &Allocator) -> &'static MemoryInfo {
    &HOST
}

pub(crate) fn out_of_memory(what: std::fmt::Arguments<'_>) -> Error {
    Error::new(ErrorKind::OutOfMemory, format_args!("cannot allocate {what}"))
}

/// Memory of a tensor that is not the engine's.
pub(crate) struct Block(pub(crate) NonNull<c_void>);

impl Block {
    pub(crate) fn new(bytes: usize) -> Result<Self> {
        let data = NonNull::new(allocate(&ALLOCATOR, bytes));
        data.map(Self).ok_or_else(|| out_of_memory(format_args!("{bytes} bytes")))
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: it is from `allocate`, and not used again.
        unsafe { free(&ALLOCATOR, self.0.as_ptr()) }
    }
}

type Any = *const c_void;

entries! {
    fn GetAllocatorWithDefaultOptions(out: Out<&Allocator>) {
        out.write(&ALLOCATOR);
    }

    fn KernelContext_GetAllocator(_context: Any, _info: Any, out: Out<&Allocator>) {
        out.write(&ALLOCATOR);
    }

    fn KernelInfoGetAllocator(_info: Any, _kind: i32, out: Out<&Allocator>) {
        out.write(&ALLOCATOR);
    }

    fn AllocatorAlloc(allocator: &Allocator, bytes: usize, out: Out<NonNull<c_void>>) {
        let data = NonNull::new((allocator.allocate)(allocator, bytes));
        out.write(data.ok_or_else(|| out_of_memory(format_args!("{bytes} bytes")))?);
    }

    fn AllocatorFree(allocator: &Allocator, data: *mut c_void) {
        // SAFETY: the API.
        unsafe { (allocator.free)(allocator, data) };
    }

    fn AllocatorGetInfo(_allocator: Any, out: Out<&MemoryInfo>) {
        out.write(&HOST);
    }

    fn CreateCpuMemoryInfo(_allocator: i32, _kind: i32, out: Out<&MemoryInfo>) {
        out.write(&HOST);
    }

    fn CreateMemoryInfo(name: Text, _allocator: i32, _id: i32, _kind: i32, out: Out<&MemoryInfo>) {
        if name.bytes() != b"Cpu" {
            return Err(Error::unsupported(format_args!("it asks for `{name}` memory")));
        }
        out.write(&HOST);
    }

    fn GetTensorMemoryInfo(_value: Any, out: Out<&MemoryInfo>) {
        out.write(&HOST);
    }

    fn CompareMemoryInfo(_first: Any, _second: Any, out: Out<i32>) {
        out.write(0);
    }

    fn MemoryInfoGetName(_info: Any, out: Out<*const c_char>) {
        out.write(c"Cpu".as_ptr());
    }

    fn MemoryInfoGetId(_info: Any, out: Out<i32>) {
        out.write(0);
    }

    fn MemoryInfoGetMemType(_info: Any, out: Out<i32>) {
        out.write(0);
    }

    fn MemoryInfoGetType(_info: Any, out: Out<i32>) {
        out.write(0);
    }

    plain:
    fn MemoryInfoGetDeviceType(_info: Any, out: Out<i32>) {
        out.write(0);
    }

    fn MemoryInfoGetDeviceMemType(_info: Any) -> i32 {
        0
    }

    fn MemoryInfoGetVendorId(_info: Any) -> u32 {
        0
    }
}

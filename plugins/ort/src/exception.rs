//! Catching a library's C++ exceptions, with no C++ compiler and no C++ runtime of our own.
//!
//! Rust may not unwind for one. So a library is called through one frame of assembly, whose
//! personality routine stops any exception there. The layouts are those of the Itanium C++ ABI, which
//! libstdc++ and libc++ share.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::{arch, mem, ptr};

use opweave_plugin::{Error, Result};

use crate::status::Text;

/// The start of `_Unwind_Exception`. The thrown object follows its 32 bytes.
#[repr(C)]
struct Exception {
    class: u64,
    cleanup: *const c_void,
}

unsafe extern "C" {
    fn _Unwind_GetIP(context: *mut c_void) -> usize;
    fn _Unwind_SetIP(context: *mut c_void, address: usize);
    fn _Unwind_SetGR(context: *mut c_void, register: c_int, value: usize);
    fn _Unwind_DeleteException(exception: *mut Exception);
    fn _Unwind_Backtrace(visit: extern "C" fn() -> c_int, data: *mut c_void) -> c_int;
}

/// Returned in two registers, of which the second is number 1 to the unwinder.
#[repr(C)]
struct Outcome(*const (), *mut Exception);

type Word = *const ();

/// The length of the instruction after the call, which clears that register.
const SKIPPED: usize = if cfg!(target_arch = "x86_64") { 2 } else { 4 };

#[cfg(target_arch = "x86_64")]
#[unsafe(naked)]
unsafe extern "C" fn guarded(_: Word, _: Word, _: Word, _: Word, function: Word) -> Outcome {
    arch::naked_asm!(
        ".cfi_startproc",
        ".cfi_personality 0x1b, {personality}",
        "push rax",
        ".cfi_def_cfa_offset 16",
        "call r8",
        "xor edx, edx",
        "pop rcx",
        ".cfi_def_cfa_offset 8",
        "ret",
        ".cfi_endproc",
        personality = sym personality,
    )
}

#[cfg(target_arch = "aarch64")]
#[unsafe(naked)]
unsafe extern "C" fn guarded(_: Word, _: Word, _: Word, _: Word, function: Word) -> Outcome {
    arch::naked_asm!(
        ".cfi_startproc",
        ".cfi_personality 0x1b, {personality}",
        "stp x29, x30, [sp, #-16]!",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset x29, -16",
        ".cfi_offset x30, -8",
        "blr x4",
        "mov x1, xzr",
        "ldp x29, x30, [sp], #16",
        ".cfi_def_cfa_offset 0",
        ".cfi_restore x29",
        ".cfi_restore x30",
        "ret",
        ".cfi_endproc",
        personality = sym personality,
    )
}

/// On other processors, an exception ends the process.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
unsafe fn guarded(a: Word, b: Word, c: Word, d: Word, function: Word) -> Outcome {
    // SAFETY: the promise to `catch`.
    let function: extern "C" fn(Word, Word, Word, Word) -> Word =
        unsafe { mem::transmute(function) };
    Outcome(function(a, b, c, d), ptr::null_mut())
}

unsafe extern "C" fn personality(
    _version: c_int,
    actions: c_int,
    _class: u64,
    exception: *mut Exception,
    context: *mut c_void,
) -> c_int {
    const SEARCH_PHASE: c_int = 1;
    const HANDLER_FRAME: c_int = 4;
    const HANDLER_FOUND: c_int = 6;
    const INSTALL_CONTEXT: c_int = 7;
    const CONTINUE_UNWIND: c_int = 8;
    if actions & SEARCH_PHASE != 0 {
        return HANDLER_FOUND;
    } else if actions & HANDLER_FRAME == 0 {
        return CONTINUE_UNWIND; // the thread is exiting
    }
    // SAFETY: the unwinder's context for `guarded`, which has only that one call.
    unsafe {
        _Unwind_SetGR(context, 1, exception.expose_provenance());
        _Unwind_SetIP(context, _Unwind_GetIP(context) + SKIPPED);
    }
    INSTALL_CONTEXT
}

/// Sets up our unwinder's tables, which it would lack if a library throws with a copy of its own.
pub(crate) fn prepare() {
    extern "C" fn stop() -> c_int {
        5
    }
    // SAFETY: it only visits this frame.
    unsafe { _Unwind_Backtrace(stop, ptr::null_mut()) };
}

/// Calls a function, and returns the register that holds its result, if it has one.
///
/// # Safety
/// It must take at most these arguments, each a pointer or an integer, and be sound to call with them.
#[inline]
pub(crate) unsafe fn catch(function: Word, [a, b, c, d]: [Word; 4]) -> Result<Word> {
    // SAFETY: the caller's promise, and an exception that arrives here is ours.
    unsafe {
        let Outcome(result, exception) = guarded(a, b, c, d, function);
        if exception.is_null() { Ok(result) } else { Err(consume(exception)) }
    }
}

/// # Safety
/// It must have been caught, and not be used again.
#[cold]
unsafe fn consume(exception: *mut Exception) -> Error {
    // SAFETY: the caller's promise. The functions have the types that the C++ ABI gives them.
    unsafe {
        let Exception { class, cleanup } = *exception;
        let runtime = Runtime::around(cleanup);
        let object = match &class.to_be_bytes() {
            b"GNUCC++\0" | b"CLNGC++\0" => Some(exception.byte_add(32).cast_const().cast()),
            // Those of `std::rethrow_exception`.
            b"GNUCC++\x01" => Some(read(exception.cast(), -80)),
            b"CLNGC++\x01" => Some(read(exception.cast(), -88)),
            _ => None,
        };
        let text = object.map_or("an exception".into(), |object| describe(object, &runtime));
        let begin = runtime.find::<extern "C" fn(*mut Exception)>(c"__cxa_begin_catch");
        match begin.zip(runtime.find::<extern "C" fn()>(c"__cxa_end_catch")) {
            Some((begin, end)) if object.is_some() => (begin(exception), end()).1,
            _ => _Unwind_DeleteException(exception),
        }
        Error::invalid(format_args!("it threw {}", text.trim_end()))
    }
}

/// # Safety
/// There must be a `T` at that offset.
unsafe fn read<T>(base: Word, offset: isize) -> T {
    // SAFETY: the caller's promise.
    unsafe { base.byte_offset(offset).cast::<T>().read() }
}

/// # Safety
/// `object` must be a thrown object, which has its `std::type_info` in a header before it.
unsafe fn describe(object: Word, runtime: &Runtime) -> String {
    // SAFETY: the caller's promise. `what` is the third virtual function, after two destructors.
    unsafe {
        let info: Word = read(object, -112);
        let what = |base: Word| read::<extern "C" fn(Word) -> Text>(read(base, 0), 16)(base);
        let message = match read::<Text>(info, 8).bytes() {
            b"PKc" => Some(read::<Text>(object, 0)),
            _ => as_std_exception(object, info).map(what),
        };
        let name = runtime.demangle(read(info, 8));
        message.map_or_else(|| format!("`{name}`"), |message| format!("`{name}`: {message}"))
    }
}

/// # Safety
/// `info` must be the `std::type_info` of `object`.
unsafe fn as_std_exception(object: Word, info: Word) -> Option<Word> {
    // SAFETY: the caller's promise. The type of `info` itself says how its bases are listed.
    unsafe {
        if read::<Text>(info, 8).bytes() == b"St9exception" {
            return Some(object);
        }
        let base = |at: isize| {
            let flags: isize = read(info, 32 + 16 * at);
            let offset =
                if flags & 1 == 0 { flags >> 8 } else { read(read(object, 0), flags >> 8) };
            as_std_exception(object.byte_offset(offset), read(info, 24 + 16 * at))
        };
        match read::<Text>(read(read(info, 0), -8), 8).bytes() {
            b"N10__cxxabiv120__si_class_type_infoE" => as_std_exception(object, read(info, 16)),
            b"N10__cxxabiv121__vmi_class_type_infoE" => {
                (0..read::<u32>(info, 20) as isize).find_map(base)
            }
            _ => None,
        }
    }
}

/// The C++ runtime that has thrown an exception, or null.
struct Runtime(*mut c_void);

impl Runtime {
    fn around(address: *const c_void) -> Self {
        // SAFETY: zeros are valid for the struct, and nothing is loaded that was not before.
        unsafe {
            let mut found: libc::Dl_info = mem::zeroed();
            Self(match libc::dladdr(address, &mut found) {
                0 => ptr::null_mut(),
                _ => libc::dlopen(found.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD),
            })
        }
    }

    /// # Safety
    /// `F` must be the type of the function.
    unsafe fn find<F>(&self, name: &CStr) -> Option<F> {
        // SAFETY: the caller's promise, and the handle is open.
        unsafe {
            let symbol = (!self.0.is_null()).then(|| libc::dlsym(self.0, name.as_ptr()))?;
            (!symbol.is_null()).then(|| mem::transmute_copy(&symbol))
        }
    }

    /// # Safety
    /// `name` must be a type's.
    unsafe fn demangle(&self, name: *const c_char) -> String {
        type Demangle = extern "C" fn(*const c_char, usize, usize, usize) -> *mut c_char;
        // SAFETY: the caller's promise. The result is null, or ours to free.
        unsafe {
            let name = name.add(usize::from(*name == b'*' as c_char)); // the mark of a local type
            let demangle = self.find::<Demangle>(c"__cxa_demangle");
            let plain = demangle.map_or(ptr::null_mut(), |demangle| demangle(name, 0, 0, 0));
            let text = Text::new(if plain.is_null() { name } else { plain }).to_string();
            libc::free(plain.cast());
            text
        }
    }
}

//! A library's `RegisterCustomOps`, with `OrtSessionOptions` and `OrtCustomOpDomain`.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, Mutex};

use opweave_plugin::{Error, Plugin, Result, ensure};

use crate::attrs::give_text;
use crate::custom_op::CustomOp;
use crate::log::{LOG, Log};
use crate::status::{self, Text};
use crate::table::{Out, api_base};
use crate::value::lock;
use crate::{exception, operator};

/// A library's entry point.
pub type RegisterCustomOps = unsafe extern "C" fn(*mut c_void, *const c_void) -> *mut c_void;

/// The library owns it, and may add to it after it has added it to the options.
struct Domain {
    name: String,
    operators: Mutex<Vec<usize>>,
}

struct Options<'a> {
    plugin: &'a Plugin<'a>,
    domains: Mutex<Vec<Arc<Domain>>>,
}

/// Adds a library's operators to a plugin, whose options serve as the session's configuration.
///
/// # Safety
/// The library must keep the rules of ONNX Runtime's API, use no other implementation of that, and
/// never be unloaded.
pub unsafe fn register(plugin: &mut Plugin<'_>, entry: RegisterCustomOps, log: Log) -> Result<()> {
    // Libraries keep their operators in globals, which they fill here.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = lock(&TURN);
    _ = LOG.set(log);
    exception::prepare();
    let options = Options { plugin, domains: Mutex::default() };
    let arguments = [ptr::from_ref(&options).cast(), api_base().cast(), ptr::null(), ptr::null()];
    // SAFETY: the caller's promise, and these are its arguments.
    unsafe { status::call_for_status(entry as *const (), arguments)? };

    let (mut by_name, mut count) = (BTreeMap::<_, Vec<_>>::new(), 0);
    for domain in options.domains.into_inner().unwrap_or_default() {
        for raw in lock(&domain.operators).clone() {
            count += 1;
            // SAFETY: the caller's promise.
            let read = unsafe { CustomOp::read(&domain.name, ptr::with_exposed_provenance(raw))? };
            let Some(kernel) = read.map(Arc::new) else { continue };
            by_name.entry((domain.name.clone(), kernel.name.clone())).or_default().push(kernel);
        }
    }
    if count > 0 && by_name.is_empty() {
        let why = "none of its operators is for the CPU, and ONNX Runtime's other providers are not served";
        return Err(Error::unsupported(why));
    }
    by_name
        .values()
        .flat_map(|kernels| operator::versions(kernels))
        .try_for_each(|it| plugin.add(it))
}

entries! {
    fn CreateCustomOpDomain(name: Text, out: Out<*const Domain>) {
        out.write(Arc::into_raw(Arc::new(Domain { name: name.to_string(), operators: Mutex::default() })));
    }

    fn CustomOpDomain_Add(domain: &Domain, operator: *const ()) {
        ensure!(!operator.is_null(), "it adds a null operator");
        let (mut operators, operator) = (lock(&domain.operators), operator.expose_provenance());
        if !operators.contains(&operator) {
            operators.push(operator);
        }
    }

    fn AddCustomOpDomain(options: &Options, domain: *const Domain) {
        // SAFETY: by the API it is live, and it came from `Arc::into_raw`.
        let domain = unsafe {
            Arc::increment_strong_count(domain);
            Arc::from_raw(domain)
        };
        lock(&options.domains).push(domain);
    }

    fn HasSessionConfigEntry(options: &Options, key: Text, out: Out<i32>) {
        out.write(options.plugin.option(&key.to_string()).is_some().into());
    }

    fn GetSessionConfigEntry(options: &Options, key: Text, out: *mut u8, size: *mut usize) {
        let missing = || Error::invalid(format_args!("the option `{key}` must be set"));
        let value = options.plugin.option(&key.to_string()).ok_or_else(missing)?;
        // SAFETY: the API.
        unsafe { give_text(value.as_bytes(), out, size)? };
    }

    plain:
    fn ReleaseCustomOpDomain(domain: *const Domain) {
        if !domain.is_null() {
            // SAFETY: by the API this is the library's last use of it.
            unsafe { Arc::decrement_strong_count(domain) };
        }
    }
}

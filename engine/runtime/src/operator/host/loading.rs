//! The services of a loader handle.

use std::ptr;
use std::sync::Arc;

use opweave_abi as abi;

use super::{TABLE, raw, serve, to_result};
use crate::base::{Error, Result, ensure, list};
use crate::operator::{Instance, Operator, check_flags};

/// What a loader handle points at: all that a plugin has said so far.
pub(crate) struct Loading<'a> {
    options: &'a [(&'a str, &'a str)],
    asked: Vec<String>,
    secrets: Vec<String>,
    is_built_in: bool,
    operators: Vec<Operator>,
    instance: Option<Arc<Instance>>,
    /// The first refusal, which stands even if the plugin ignores it.
    refusal: Option<Error>,
}

impl<'a> Loading<'a> {
    /// Calls a plugin's entry point, and returns what it registered.
    ///
    /// # Safety
    /// `init` must keep the rules of the ABI.
    pub(crate) unsafe fn run(
        options: &'a [(&'a str, &'a str)],
        is_built_in: bool,
        init: impl FnOnce(*const abi::Host, *mut abi::Loader) -> *mut abi::Status,
    ) -> Result<(Arc<Instance>, Vec<Operator>)> {
        let (asked, secrets, operators, instance, refusal) = Default::default();
        let mut loading =
            Self { options, asked, secrets, is_built_in, operators, instance, refusal };
        // SAFETY: the caller's promise.
        let result = unsafe { to_result(init(&TABLE, ptr::from_mut(&mut loading).cast())) };
        loading.refusal.map_or(result, Err)?;
        let asked = &loading.asked;
        for (name, _) in options {
            ensure!(
                asked.iter().any(|known| known == name),
                "it has no option `{name}`; it has {}",
                list(asked)
            );
        }
        let instance = loading.instance.ok_or_else(undescribed)?;
        instance.secret_options.get_or_init(|| loading.secrets);
        Ok((instance, loading.operators))
    }

    /// # Safety
    /// `loader` must be live, on the thread that received it.
    unsafe fn serve(
        loader: *mut abi::Loader,
        service: impl FnOnce(&mut Self) -> Result<()>,
    ) -> *mut abi::Status {
        // SAFETY: the caller's promise.
        let loading = unsafe { &mut *loader.cast::<Self>() };
        serve(|| {
            service(loading).inspect_err(|error| _ = loading.refusal.get_or_insert(error.clone()))
        })
    }
}

fn undescribed() -> Error {
    Error::misuse("it must first call describe_plugin, once")
}

pub(super) unsafe extern "C" fn describe_plugin(
    loader: *mut abi::Loader,
    plugin: *const abi::Plugin,
) -> *mut abi::Status {
    // SAFETY: the ABI.
    unsafe {
        Loading::serve(loader, |loading| {
            let raw = raw::sized(plugin)?;
            check_flags(&raw, raw.flags, 0)?;
            if loading.instance.is_some() {
                return Err(undescribed());
            }
            let name = (!loading.is_built_in).then(|| raw::text(raw.name));
            loading.instance = Some(Arc::new(Instance::new(name, raw, None)));
            Ok(())
        })
    }
}

pub(super) unsafe extern "C" fn register_operator(
    loader: *mut abi::Loader,
    description: *const abi::Operator,
) -> *mut abi::Status {
    // SAFETY: the ABI.
    unsafe {
        Loading::serve(loader, |loading| {
            let instance = loading.instance.as_ref().ok_or_else(undescribed)?;
            loading.operators.push(Operator::read(description, instance)?);
            Ok(())
        })
    }
}

pub(super) unsafe extern "C" fn session(loader: *mut abi::Loader) -> *mut abi::Session {
    // SAFETY: the ABI.
    let instance = unsafe { &*loader.cast::<Loading<'_>>() }.instance.as_ref();
    instance.map_or(ptr::null(), |instance| Arc::as_ptr(&instance.session)).cast_mut().cast()
}

pub(super) unsafe extern "C" fn option(
    loader: *mut abi::Loader,
    name: abi::Str,
    value: *mut abi::Str,
) -> u32 {
    // SAFETY: the ABI.
    let (loading, name) = unsafe { (&mut *loader.cast::<Loading<'_>>(), raw::text(name)) };
    let found = loading.options.iter().rfind(|(given, _)| *given == name);
    loading.asked.push(name);
    let Some((_, found)) = found else { return 0 };
    // SAFETY: the ABI.
    unsafe { value.write(abi::Str::new(found.as_bytes())) };
    1
}

pub(super) unsafe extern "C" fn secret_option(
    loader: *mut abi::Loader,
    name: abi::Str,
    value: *mut abi::Str,
) -> u32 {
    // SAFETY: the ABI.
    unsafe {
        (*loader.cast::<Loading<'_>>()).secrets.push(raw::text(name));
        option(loader, name, value)
    }
}

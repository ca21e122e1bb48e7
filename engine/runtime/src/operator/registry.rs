//! An engine's operators, by name.

use std::collections::BTreeMap;
use std::sync::Arc;

use opweave_abi as abi;
use opweave_ops::NEWEST_OPSET;
use opweave_plugin::Plugin;
use parking_lot::{Mutex, RwLock};

use super::{Instance, Operator, info, loader};
use crate::base::{Error, Result, ensure, list};
use crate::operator::OperatorInfo;
use crate::operator::host::Loading;

/// The operators of one name: the built-in ones, and then the plugins', each in the order of their
/// opsets. A plugin's take precedence, so that it keeps working once its operator is built in.
type Versions = Vec<Arc<Operator>>;

/// An engine's operators at one moment, by domain and name.
#[derive(Clone, Default)]
pub(crate) struct Catalog(BTreeMap<(String, String), Versions>);

#[derive(Default)]
pub(crate) struct Registry {
    catalog: RwLock<Arc<Catalog>>,
    /// The libraries loaded so far. Held throughout a loading, so that each happens once.
    pub(super) libraries: Mutex<Vec<loader::Loaded>>,
    /// Keeps a plugin without operators alive too.
    instances: Mutex<Vec<Arc<Instance>>>,
    /// The in-process plugins that may be replaced, by their keys.
    replaceable: Mutex<BTreeMap<String, Arc<Instance>>>,
}

impl Registry {
    /// Adds operators of this program; without a name, as built-ins.
    pub(crate) fn add_in_process(
        &self,
        name: Option<&str>,
        setup: impl FnOnce(&mut Plugin<'_>) -> opweave_plugin::Result<()>,
    ) -> Result<()> {
        let init = |host, loader| {
            // SAFETY: the arguments are what `opweave_plugin_init` would get.
            unsafe { opweave_plugin::__private::init(host, loader, name.unwrap_or(""), "", setup) }
        };
        // SAFETY: the SDK keeps the rules of the ABI.
        unsafe { self.add_raw(name.is_none(), init) }
            .map_err(|error| error.context(format_args!("plugin `{}`", name.unwrap_or("built-in"))))
    }

    /// Adds operators of this program, in place of those that were added with the same key.
    pub(crate) fn replace_in_process(
        &self,
        key: &str,
        name: &str,
        setup: impl FnOnce(&mut Plugin<'_>) -> opweave_plugin::Result<()>,
    ) -> Result<()> {
        // SAFETY: the SDK keeps the rules of the ABI, and gets the arguments of an entry point.
        let (instance, operators) = unsafe {
            let init =
                |host, loader| opweave_plugin::__private::init(host, loader, name, "", setup);
            Loading::run(&[], false, init)?
        };
        let mut replaceable = self.replaceable.lock();
        self.add(instance.clone(), operators, replaceable.get(key))?;
        replaceable.insert(key.into(), instance);
        Ok(())
    }

    /// Adds the operators that a plugin's entry point registers.
    ///
    /// # Safety
    /// It must keep the rules of the plugin ABI.
    pub(crate) unsafe fn add_raw(
        &self,
        is_built_in: bool,
        init: impl FnOnce(*const abi::Host, *mut abi::Loader) -> *mut abi::Status,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        let (instance, operators) = unsafe { Loading::run(&[], is_built_in, init)? };
        self.add(instance, operators, None)
    }

    /// Adds all of a plugin's operators, in place of those of `replaced`, or changes nothing.
    pub(super) fn add(
        &self,
        instance: Arc<Instance>,
        operators: Vec<Operator>,
        replaced: Option<&Arc<Instance>>,
    ) -> Result<()> {
        let stays =
            |instance: &Arc<Instance>| replaced.is_none_or(|old| !Arc::ptr_eq(old, instance));
        let operators: Vec<_> = operators.into_iter().map(Arc::new).collect();
        let mut catalog = self.catalog.write();
        let mut merged = Catalog::clone(&catalog);
        merged.0.retain(|_, versions| {
            versions.retain(|operator| stays(&operator.plugin));
            !versions.is_empty()
        });
        operators.iter().try_for_each(|operator| merged.insert(operator))?;
        *catalog = Arc::new(merged);
        let mut instances = self.instances.lock();
        instances.retain(stays);
        instances.push(instance);
        Ok(())
    }

    #[cfg(feature = "parquet")]
    pub(crate) fn digests(&self) -> Vec<u64> {
        self.libraries.lock().iter().filter_map(|it| it.instance.digest.get().copied()).collect()
    }

    pub(crate) fn has_isolated(&self) -> bool {
        self.instances.lock().iter().any(|instance| instance.supervisor.is_some())
    }

    pub(crate) fn catalog(&self) -> Arc<Catalog> {
        self.catalog.read().clone()
    }
}

impl Catalog {
    fn insert(&mut self, operator: &Arc<Operator>) -> Result<()> {
        let new = &operator.info;
        let versions = self.0.entry((new.domain.clone(), new.name.clone())).or_default();
        for OperatorInfo { plugin, first_opset, last_opset, .. } in
            versions.iter().map(|old| &old.info)
        {
            let is_apart = last_opset.is_some_and(|last| last < new.first_opset)
                || new.last_opset.is_some_and(|last| last < *first_opset);
            let takes_precedence = plugin.is_none() && new.plugin.is_some();
            let owner = plugin.as_ref().map(|name| format!("provided by plugin `{name}`"));
            let owner = owner.as_deref().unwrap_or("built in");
            ensure!(is_apart || takes_precedence, "its operator `{new}` is already {owner}");
        }
        versions.push(operator.clone());
        versions.sort_by_key(|version| (version.info.plugin.is_some(), version.info.first_opset));
        Ok(())
    }

    /// The operator for a version of its domain, or for the newest, and that version.
    pub(crate) fn get(
        &self,
        domain: &str,
        name: &str,
        opset: Option<i64>,
    ) -> Option<(Arc<Operator>, i64)> {
        self.0.get(&key(domain, name))?.iter().rev().find_map(|operator| {
            let OperatorInfo { first_opset: first, last_opset: last, .. } = operator.info;
            let opset = opset.or(last).unwrap_or(first);
            let newest = if operator.info.plugin.is_none() { NEWEST_OPSET } else { i64::MAX };
            (first <= opset && opset <= last.unwrap_or(newest)).then(|| (operator.clone(), opset))
        })
    }

    /// The newest built-in operator of this name, whatever plugins provide, and its version.
    pub(crate) fn built_in(&self, domain: &str, name: &str) -> Option<(Arc<Operator>, i64)> {
        let operator =
            self.0.get(&key(domain, name))?.iter().rfind(|it| it.info.plugin.is_none())?;
        Some((operator.clone(), operator.info.last_opset.unwrap_or(operator.info.first_opset)))
    }

    /// Like [`get`](Self::get), with an error that names the operator and says what there is.
    pub(crate) fn find(
        &self,
        domain: &str,
        name: &str,
        opset: Option<i64>,
    ) -> Result<(Arc<Operator>, i64)> {
        self.get(domain, name, opset).ok_or_else(|| {
            let (key, name) = (key(domain, name), info::full_name(domain, name));
            let Some(versions) = self.0.get(&key) else {
                let hint = hint(&name, &key.0, self.0.keys());
                return Error::unsupported(format_args!("`{name}`{hint}"));
            };
            let known = list(versions.iter().map(|operator| match operator.info.last_opset {
                Some(last) => format!("{} to {last}", operator.info.first_opset),
                None => format!("{} and later", operator.info.first_opset),
            }));
            let opset = opset.unwrap_or_default();
            if opset > NEWEST_OPSET && key.0.is_empty() {
                return Error::unsupported(format_args!("`{name}` at {}", too_new(opset)));
            }
            Error::unsupported(format_args!("`{name}` at opset {opset} (it has opsets {known})"))
        })
    }

    pub(crate) fn describe(&self) -> Vec<OperatorInfo> {
        self.0.values().flatten().map(|operator| operator.info.clone()).collect()
    }
}

/// Why a version of ONNX's own domain is refused.
pub(crate) fn too_new(opset: i64) -> String {
    format!("opset {opset}, which is too new: this version of opweave knows up to {NEWEST_OPSET}")
}

fn key(domain: &str, name: &str) -> (String, String) {
    (if domain == "ai.onnx" { "" } else { domain }.into(), name.into())
}

/// What may help someone who asked for an operator that does not exist.
fn hint<'a>(
    wanted: &str,
    domain: &str,
    known: impl Iterator<Item = &'a (String, String)>,
) -> String {
    let (wanted, mut knows_domain, mut nearest) = (wanted.to_lowercase(), false, None);
    for (other_domain, name) in known {
        knows_domain |= other_domain == domain;
        let full = info::full_name(other_domain, name);
        let distance = match wanted.len().abs_diff(full.len()) {
            _ if name.to_lowercase() == wanted => 0,
            ..=2 => strsim::damerau_levenshtein(&wanted, &full.to_lowercase()),
            _ => continue,
        };
        if distance <= (name.len() / 5).min(2)
            && nearest.as_ref().is_none_or(|(best, _)| distance < *best)
        {
            nearest = Some((distance, full));
        }
    }
    match nearest {
        Some((_, name)) => format!(" (did you mean `{name}`?)"),
        None if knows_domain || domain.is_empty() => String::new(),
        None => format!(" (no loaded plugin has the domain `{domain}`)"),
    }
}

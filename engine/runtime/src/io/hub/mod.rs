//! Files from the Hugging Face hub, by way of the cache that Python's `huggingface_hub` uses.

mod cache;
mod client;
mod proxy;
#[cfg(test)]
mod tests;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{env, fs};

use self::cache::Cache;
use self::client::{Client, Remote};
use self::proxy::Proxies;
use super::location::HubFile;
use super::unavailable;
use crate::base::{Error, ErrorKind, Result};

/// The file's path in the cache, after a download if it is not there or its branch has moved.
pub(super) fn fetch(file: &HubFile) -> Result<PathBuf> {
    Settings::read(|name| env::var_os(name))?.fetch(file)
}

#[derive(Clone)]
struct Settings {
    cache: PathBuf,
    endpoint: String,
    token: Option<String>,
    offline: bool,
    /// How long the server may stay silent.
    timeout: Duration,
    /// How long to wait for it to say whether a cached file is current.
    check_timeout: Duration,
    /// The pause before the first retry, which then doubles; `None` for no retries.
    first_pause: Option<Duration>,
    proxies: Proxies,
}

impl Settings {
    /// Reads the variables as `huggingface_hub` does. An empty one is unset.
    fn read(variable: impl Fn(&str) -> Option<OsString>) -> Result<Self> {
        let text = |name: &str| {
            let value = variable(name)?.to_string_lossy().trim().to_owned();
            (!value.is_empty()).then_some(value)
        };
        let path = |name| {
            let path = PathBuf::from(variable(name).filter(|value| !value.is_empty())?);
            let expanded = path.strip_prefix("~").ok().zip(env::home_dir());
            Some(expanded.map_or_else(|| path.clone(), |(rest, home)| home.join(rest)))
        };
        let caches = || path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = || path("HF_HOME").or_else(|| Some(caches()?.join("huggingface")));
        let cache = path("HF_HUB_CACHE").or_else(|| Some(home()?.join("hub")));

        let endpoint = text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let is_set = |name| {
            matches!(
                &*text(name).unwrap_or_default().to_ascii_lowercase(),
                "1" | "on" | "yes" | "true"
            )
        };
        let seconds = |name, default: u32| {
            let given = text(name).unwrap_or_else(|| default.to_string());
            let seconds = given.parse::<u32>().ok().filter(|&seconds| seconds > 0);
            seconds.map(|seconds| Duration::from_secs(seconds.into())).ok_or_else(|| {
                Error::invalid(format_args!(
                    "{name} is `{given}`, but must be a whole number of seconds above 0"
                ))
            })
        };
        // What `hf auth login` has saved.
        let saved_token = || {
            let file = path("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")))?;
            let token = fs::read_to_string(file).ok()?.trim().to_owned();
            Some(token)
                .filter(|token| !token.is_empty() && !is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
        };
        Ok(Self {
            cache: cache.ok_or_else(|| Error::invalid("there is no home folder; set HF_HOME"))?,
            endpoint: endpoint.trim_end_matches('/').into(),
            token: text("HF_TOKEN").or_else(saved_token),
            offline: is_set("HF_HUB_OFFLINE"),
            timeout: seconds("HF_HUB_DOWNLOAD_TIMEOUT", 30)?,
            check_timeout: seconds("HF_HUB_ETAG_TIMEOUT", 2)?,
            first_pause: Some(Duration::from_millis(250)),
            proxies: Proxies::read(text),
        })
    }

    fn fetch(&self, file: &HubFile) -> Result<PathBuf> {
        let cache = Cache::new(&self.cache, file);
        let remote = match cache.find() {
            Some((_, path)) if self.offline || cache.is_pinned() => return Ok(path),
            Some((commit, path)) => match self.check(file)? {
                Some(remote) if remote.commit != commit => remote,
                _ => return Ok(path),
            },
            None if self.offline => {
                let cache = self.cache.display();
                return Err(unavailable(format_args!("not in {cache}, and HF_HUB_OFFLINE is set")));
            }
            None => Client::new(self)?.describe(file)?,
        };
        cache.store(&remote, |blob| {
            let size = remote.size.map(|size| format!(" ({:.1} MB)", size as f64 / 1e6));
            tracing::info!(target: "opweave::hub", "downloading {file}{}", size.unwrap_or_default());
            Client::new(self)?.download(&remote, blob)
        })
    }

    /// What a cached file's branch holds now, unless the server does not say so quickly.
    fn check(&self, file: &HubFile) -> Result<Option<Remote>> {
        let hasty = Self { timeout: self.check_timeout, first_pause: None, ..self.clone() };
        let mut client = Client::new(&hasty)?;
        client.deadline = Instant::now().checked_add(self.check_timeout);
        match client.describe(file) {
            Err(error) if !client.is_gone.get() => {
                // Being offline is ordinary, but a refusal is worth knowing of.
                let message = format!("using the cached {file}: {error}");
                match error.kind() {
                    ErrorKind::Unavailable => tracing::debug!(target: "opweave::hub", "{message}"),
                    _ => tracing::warn!(target: "opweave::hub", "{message}"),
                }
                Ok(None)
            }
            described => described.map(Some),
        }
    }
}

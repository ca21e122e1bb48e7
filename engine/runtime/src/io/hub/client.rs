//! The hub's side of a download: a `HEAD` request for what the file is, and a `GET` for its bytes.
//!
//! Redirects are followed here and not by ureq, since a large file's commit, hash and size come on
//! the redirect to its storage, and since the token must go to the endpoint alone.

use std::cell::Cell;
use std::fmt::Display;
use std::io::{self, Read, Write};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use ureq::http::{Method, Request, Response, StatusCode, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::Settings;
use crate::base::{Error, Result};
use crate::io::location::HubFile;
use crate::io::unavailable;

const MOST_REDIRECTS: usize = 10;
/// How often in a row a busy server is asked again, or a download that gains nothing is resumed.
const MOST_RETRIES: u32 = 4;
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// What the server says of a file, unchecked.
pub(super) struct Remote {
    pub(super) commit: String,
    pub(super) etag: String,
    pub(super) size: Option<u64>,
    url: String,
}

pub(super) struct Client<'a> {
    settings: &'a Settings,
    agent: Agent,
    origin: String,
    /// For all of its requests together.
    pub(super) deadline: Option<Instant>,
    /// Set once the server has said that the file or its revision does not exist.
    pub(super) is_gone: Cell<bool>,
}

impl<'a> Client<'a> {
    pub(super) fn new(settings: &'a Settings) -> Result<Self> {
        let origin = origin(&settings.endpoint).ok_or_else(|| {
            let endpoint = &settings.endpoint;
            Error::invalid(format_args!("HF_ENDPOINT is `{endpoint}`, but must be an http(s) URL"))
        })?;
        #[allow(deprecated, reason = "the default, AWS-LC, is a far larger build of C code")]
        let crypto = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(crypto);
        let timeout = Some(settings.timeout);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .https_only(origin.starts_with("https:"))
            .proxy(None)
            .user_agent(concat!("opweave/", env!("CARGO_PKG_VERSION")))
            .accept_encoding("identity")
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_resolve(timeout)
            .timeout_connect(timeout)
            .timeout_recv_response(timeout)
            .timeout_per_read(timeout)
            .timeout_per_write(timeout);
        Ok(Self {
            settings,
            agent: config.build().new_agent(),
            origin,
            deadline: None,
            is_gone: false.into(),
        })
    }

    pub(super) fn describe(&self, file: &HubFile) -> Result<Remote> {
        let HubFile { repository, revision, path } = file;
        let path = path.split('/').map(escape).collect::<Vec<_>>().join("/");
        let endpoint = &self.settings.endpoint;
        let mut url = format!("{endpoint}/{repository}/resolve/{}/{path}", escape(revision));

        let (mut commit, mut etag) = (None, None);
        let last = self.follow(Method::HEAD, &mut url, 0, |response| {
            commit = commit.take().or_else(|| header(response, "x-repo-commit"));
            etag = etag.take().or_else(|| header(response, "x-linked-etag"));
            header(response, "x-linked-size").is_some()
        })?;
        let etag = etag.or_else(|| header(&last, "etag"));
        let size = header(&last, "x-linked-size").or_else(|| header(&last, "content-length"));
        let missing = |what| self.failed(format_args!("the answer has no {what}; is this a hub?"));
        Ok(Remote {
            commit: commit.ok_or_else(|| missing("commit"))?,
            etag: etag.ok_or_else(|| missing("ETag"))?.trim_start_matches("W/").replace('"', ""),
            size: size.and_then(|size| size.parse().ok()),
            url,
        })
    }

    /// Resumes a download that breaks off.
    pub(super) fn download(&self, remote: &Remote, file: &mut dyn Write) -> Result<()> {
        let (mut copied, mut retries) = (0, 0);
        loop {
            let before = copied;
            let Some(failure) = self.download_from(remote, &mut copied, file)? else {
                return Ok(());
            };
            retries = if copied > before { 0 } else { retries + 1 };
            if !self.pause(retries, None) {
                return Err(failure);
            }
        }
    }

    /// Returns why the body ended early, if it did.
    fn download_from(
        &self,
        remote: &Remote,
        copied: &mut u64,
        file: &mut dyn Write,
    ) -> Result<Option<Error>> {
        let response = self.follow(Method::GET, &mut remote.url.clone(), *copied, |_| false)?;
        if header(&response, "x-repo-commit").is_some_and(|commit| commit != remote.commit) {
            return Err(self.failed("the branch moved during the download; try again"));
        }
        // A server may ignore the range, and send it all again.
        let mut unwanted = if response.status() == StatusCode::OK { *copied } else { 0 };
        let range =
            header(&response, "content-range").filter(|_| response.status() != StatusCode::OK);
        if range.is_some_and(|range| !range.starts_with(&format!("bytes {copied}-"))) {
            return Err(self.failed("it sent another part than was asked for"));
        }
        let wrong_size = |size| self.failed(format_args!("it did not send the {size} bytes due"));
        let (mut body, mut buffer) = (response.into_body().into_reader(), vec![0; 1 << 16]);
        loop {
            let count = match body.read(&mut buffer) {
                Ok(0) => return Ok(remote.size.filter(|size| size != copied).map(wrong_size)),
                Ok(count) => count,
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => continue,
                Err(cause) => {
                    return Ok(Some(unavailable(format_args!("the download broke off: {cause}"))));
                }
            };
            let skipped = unwanted.min(count as u64);
            (unwanted, *copied) = (unwanted - skipped, *copied + count as u64 - skipped);
            if let Some(size) = remote.size.filter(|size| *copied > *size) {
                return Err(wrong_size(size));
            }
            let written = file.write_all(&buffer[skipped as usize..count]);
            written
                .map_err(|cause| unavailable(format_args!("cannot save the download: {cause}")))?;
        }
    }

    /// Waits before another try, for as long as the server has `asked` if it has. Returns false if
    /// there have been enough.
    fn pause(&self, retries: u32, asked: Option<Duration>) -> bool {
        let first = self.settings.first_pause.filter(|_| retries < MOST_RETRIES);
        let pause = first.map(|first| asked.unwrap_or(first * (1 << retries)).min(LONGEST_PAUSE));
        pause.map(thread::sleep).is_some()
    }

    /// Makes one request for the bytes from `start` on, and again while the server is busy.
    fn send(&self, method: &Method, url: &str, start: u64) -> Result<Response<Body>> {
        let mut retries = 0;
        loop {
            let mut request = Request::builder().method(method).uri(url);
            if let Some(token) = &self.settings.token
                && origin(url).as_ref() == Some(&self.origin)
            {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if start > 0 {
                request = request.header("range", format!("bytes={start}-"));
            }
            let request = request.body(()).map_err(|cause| self.failed(cause))?;
            let proxy = self.settings.proxies.for_address(request.uri())?;
            let left = self.deadline.map(|end| end.saturating_duration_since(Instant::now()));
            let request = self.agent.configure_request(request).proxy(proxy).timeout_global(left);
            let response = self.agent.run(request.build()).map_err(|cause| self.failed(cause))?;
            let asked = header(&response, "retry-after").and_then(|seconds| seconds.parse().ok());
            let is_busy = matches!(response.status().as_u16(), 429 | 500 | 502..=504);
            if !is_busy || !self.pause(retries, asked.map(Duration::from_secs)) {
                return Ok(response);
            }
            retries += 1;
        }
    }

    /// Moves `url` along redirects, and returns the last response, or the first that is `enough`.
    fn follow(
        &self,
        method: Method,
        url: &mut String,
        start: u64,
        mut enough: impl FnMut(&Response<Body>) -> bool,
    ) -> Result<Response<Body>> {
        for _ in 0..=MOST_REDIRECTS {
            let response = self.send(&method, url, start)?;
            let target =
                header(&response, "location").filter(|_| response.status().is_redirection());
            match &target {
                Some(target) => *url = resolve(url, target),
                None if matches!(
                    response.status(),
                    StatusCode::OK | StatusCode::PARTIAL_CONTENT
                ) => {}
                None => return Err(self.refusal(&response)),
            }
            if enough(&response) || target.is_none() {
                return Ok(response);
            }
        }
        Err(self.failed("too many redirects"))
    }

    fn refusal(&self, response: &Response<Body>) -> Error {
        let status = response.status();
        let code = header(response, "x-error-code");
        self.is_gone.set(matches!(code.as_deref(), Some("EntryNotFound" | "RevisionNotFound")));
        let advice = match (status.as_u16(), code.as_deref()) {
            (404, Some("EntryNotFound")) => "the repository has no such file",
            (404, Some("RevisionNotFound")) => "the repository has no such revision",
            (404, _) => "there is no such repository, revision or file",
            (401 | 403, _) => {
                "check the name; a private or gated repository needs HF_TOKEN or `hf auth login`"
            }
            _ => return self.failed(status),
        };
        Error::invalid(format_args!("{} answered {status}: {advice}", self.origin))
    }

    fn failed(&self, cause: impl Display) -> Error {
        unavailable(format_args!("cannot download from {}: {cause}", self.origin))
    }
}

fn header(response: &Response<Body>, name: &str) -> Option<String> {
    Some(response.headers().get(name)?.to_str().ok()?.into())
}

/// The scheme, host and port of a web address.
fn origin(url: &str) -> Option<String> {
    let url: Uri = url.parse().ok()?;
    let scheme = url.scheme_str().filter(|scheme| matches!(*scheme, "http" | "https"))?;
    let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
    Some(format!("{scheme}://{}{port}", url.host()?.to_ascii_lowercase()))
}

/// Where a redirect from `url` to `target` leads.
fn resolve(url: &str, target: &str) -> String {
    let base = origin(url).unwrap_or_default();
    let kept = match target {
        _ if origin(target).is_some() => "",
        _ if target.starts_with("//") => &base[..base.find('/').unwrap_or(0)],
        _ if target.starts_with('/') => &base,
        _ => url.split('?').next().unwrap_or(url).trim_end_matches(|c| c != '/'),
    };
    format!("{kept}{target}")
}

fn escape(part: &str) -> String {
    let escape = |byte: u8| match byte {
        _ if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) => char::from(byte).into(),
        _ => format!("%{byte:02X}"),
    };
    part.bytes().map(escape).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn redirects_may_be_relative() {
        for (target, expected) in [
            ("https://b.test/c", "https://b.test/c"),
            ("//b.test/c", "https://b.test/c"),
            ("/c?d", "https://a.test:8/c?d"),
            ("c", "https://a.test:8/x/c"),
        ] {
            assert_eq!(resolve("https://a.test:8/x/y?z=/", target), expected);
        }
    }
}

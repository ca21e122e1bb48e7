//! The bodies of requests and responses, and the memory that they may take together.

use std::convert::Infallible;
use std::io::Read;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use flate2::read::{MultiGzDecoder, ZlibDecoder};
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::{HeaderMap, StatusCode};
use tokio::time::timeout;

use crate::refusal::{Refusal, Result};

/// About what a request takes beside its body.
const OVERHEAD: usize = 16 << 10;
/// How long the rest of a refused body is read, so that its sender gets to see the refusal.
const LINGER: Duration = Duration::from_secs(2);

/// The bytes that requests in flight may hold.
pub(crate) struct Budget {
    pub(crate) most: usize,
    used: AtomicUsize,
}

/// Bytes that count against a budget until this is dropped.
pub(crate) struct Charge {
    budget: Arc<Budget>,
    bytes: usize,
}

impl Budget {
    pub(crate) fn new(most: usize) -> Arc<Self> {
        Arc::new(Self { most, used: 0.into() })
    }

    pub(crate) fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    pub(crate) fn admit(self: &Arc<Self>) -> Result<Charge> {
        let mut charge = Charge { budget: self.clone(), bytes: 0 };
        charge.grow_to(0).map(|()| charge)
    }
}

impl Charge {
    /// Makes it cover a body of this size. It never shrinks.
    pub(crate) fn grow_to(&mut self, bytes: usize) -> Result<()> {
        let more = (OVERHEAD + bytes).saturating_sub(self.bytes);
        let add =
            |used: usize| Some(used + more).filter(|&sum| more == 0 || sum <= self.budget.most);
        let why = "the requests in flight take all the memory that the server has for them";
        let added = self.budget.used.fetch_update(Relaxed, Relaxed, add);
        added
            .map(|_| self.bytes += more)
            .map_err(|_| Refusal::new(StatusCode::TOO_MANY_REQUESTS, why))
    }

    /// Has it cover a response until that has been sent. It has already grown to the size of the
    /// outputs, and overdraws by what their encoding adds.
    pub(crate) fn cover(mut self, response: Vec<u8>) -> Bytes {
        struct Charged(Vec<u8>, #[expect(dead_code, reason = "it is only dropped")] Charge);
        impl AsRef<[u8]> for Charged {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }
        self.budget.used.fetch_add(response.len(), Relaxed);
        self.budget.used.fetch_sub(std::mem::replace(&mut self.bytes, response.len()), Relaxed);
        Bytes::from_owner(Charged(response, self))
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(self.bytes, Relaxed);
    }
}

/// Memory is taken as the bytes arrive, and not by the length that is claimed.
pub(crate) async fn read(
    body: &mut Incoming,
    charge: &mut Charge,
    most: usize,
    patience: Duration,
) -> Result<Vec<u8>> {
    let too_large = || Refusal::too_large("the request", most);
    if body.size_hint().lower() > most as u64 {
        return Err(too_large());
    }
    let reading = async {
        let mut all = vec![];
        while let Some(frame) = body.frame().await {
            let frame =
                frame.map_err(|error| Refusal::invalid(error).context("the body is broken"))?;
            let Some(data) = frame.data_ref() else { continue };
            if all.len() + data.len() > most {
                return Err(too_large());
            }
            charge.grow_to(all.len() + data.len())?;
            all.extend_from_slice(data);
        }
        Ok(all)
    };
    timeout(patience, reading).await.unwrap_or_else(|_| {
        let why = format!("the body did not arrive within {patience:?}, which --idle-timeout sets");
        Err(Refusal::new(StatusCode::REQUEST_TIMEOUT, why))
    })
}

/// Closing a socket that has unread bytes would reset it, and lose the response.
pub(crate) fn discard(mut body: Incoming) {
    if !body.is_end_stream() {
        tokio::spawn(timeout(LINGER, async move { while let Some(Ok(_)) = body.frame().await {} }));
    }
}

pub(crate) fn decompress(encoding: &[u8], bytes: &[u8], most: usize) -> Result<Vec<u8>> {
    let decoder: Box<dyn Read> = match encoding {
        b"gzip" => Box::new(MultiGzDecoder::new(bytes)),
        b"deflate" => Box::new(ZlibDecoder::new(bytes)),
        _ => {
            let why =
                format!("the encoding must be gzip or deflate, not `{}`", encoding.escape_ascii());
            return Err(Refusal::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, why));
        }
    };
    let mut plain = vec![];
    let read = decoder.take(most as u64 + 1).read_to_end(&mut plain);
    match read.map_err(|error| Refusal::invalid(error).context("cannot decompress the request"))? {
        len if len > most => Err(Refusal::too_large("the decompressed request", most)),
        _ => Ok(plain),
    }
}

/// The whole body of a response.
#[derive(Default)]
pub(crate) struct Reply {
    pub(crate) data: Option<Bytes>,
    pub(crate) trailers: Option<HeaderMap>,
}

impl Body for Reply {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let data = self.data.take().map(Frame::data);
        Poll::Ready(data.or_else(|| self.trailers.take().map(Frame::trailers)).map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.data.is_none() && self.trailers.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        match self.trailers {
            Some(_) => SizeHint::default(),
            None => SizeHint::with_exact(self.data.as_ref().map_or(0, Bytes::len) as u64),
        }
    }
}

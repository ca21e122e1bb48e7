//! What all connections share, and the way of a request to its protocol.

use std::sync::Arc;
use std::thread::JoinHandle;

use hyper::body::Incoming;
use hyper::header::{CONNECTION, CONTENT_TYPE, HeaderValue};
use hyper::{Request, Response, Version};
use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;

use crate::body::{self, Budget, Reply};
use crate::{Deployment, Options, grpc, rest};

/// The requests in flight may take so many times the largest one, or at least so many bytes.
const BUDGET: (usize, usize) = (4, 64 << 20);
/// Other calls than for inference have their own, so that probes get through under any load.
const SMALL_BUDGET: usize = 16 << 20;

pub(crate) struct Service {
    pub(crate) options: Options,
    pub(crate) budget: Arc<Budget>,
    pub(crate) small_budget: Arc<Budget>,
    pub(crate) is_draining: watch::Sender<bool>,
    deployment: RwLock<Arc<Deployment>>,
    /// The threads that free earlier deployments.
    retiring: Mutex<Vec<JoinHandle<()>>>,
}

impl Service {
    pub(crate) fn new(options: Options, deployment: Deployment) -> Self {
        Self {
            budget: Budget::new(options.max_body.saturating_mul(BUDGET.0).max(BUDGET.1)),
            small_budget: Budget::new(SMALL_BUDGET),
            is_draining: watch::Sender::new(false),
            deployment: RwLock::new(deployment.into()),
            retiring: Mutex::default(),
            options,
        }
    }

    pub(crate) fn deployment(&self) -> Arc<Deployment> {
        self.deployment.read().clone()
    }

    pub(crate) fn replace(&self, new: Deployment) {
        let old = std::mem::replace(&mut *self.deployment.write(), new.into());
        let mut retiring = self.retiring.lock();
        retiring.retain(|thread| !thread.is_finished());
        retiring.extend(old.retire());
    }

    /// For when no request is left.
    pub(crate) fn join_retiring(&self) {
        std::mem::take(&mut *self.retiring.lock()).into_iter().for_each(|it| _ = it.join());
    }

    pub(crate) fn drain(&self) {
        self.is_draining.send_replace(true);
    }

    /// Whether the model of this name and version is, or else every model.
    pub(crate) async fn is_ready(&self, only: Option<(&str, &str)>) -> bool {
        let deployment = self.deployment();
        let models = match only.map(|(name, version)| deployment.model(name, version)) {
            None => &deployment.models[..],
            Some(Ok(model)) => std::slice::from_ref(model),
            Some(Err(_)) => return false,
        };
        let mut is_ready = true;
        for model in models {
            is_ready &= model.health().await.is_ok();
        }
        is_ready && !*self.is_draining.borrow()
    }

    pub(crate) async fn answer(&self, request: Request<Incoming>) -> Response<Reply> {
        let (head, mut body) = request.into_parts();
        let kind = head.headers.get(CONTENT_TYPE).map_or(&b""[..], HeaderValue::as_bytes);
        let is_http_2 = head.version == Version::HTTP_2;
        let mut response = match is_http_2 && kind.starts_with(b"application/grpc") {
            true => grpc::answer(self, &head, &mut body).await,
            false => rest::answer(self, &head, &mut body).await,
        };
        body::discard(body);
        if !is_http_2 && *self.is_draining.borrow() {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        response
    }
}

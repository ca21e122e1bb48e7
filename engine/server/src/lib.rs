//! The server behind `opweave serve`: the Open Inference Protocol, as REST and gRPC on one port.
//!
//! This crate is internal. To batch runs in a server of your own, use [`opweave::Batcher`].

mod body;
mod connection;
mod deployment;
mod describe;
mod example;
#[cfg(test)]
mod fuzz;
mod grpc;
mod guard;
mod infer;
mod metrics;
mod refusal;
mod rest;
mod secrets;
mod service;
mod values;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket};
use tokio::runtime::{self, Runtime};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task;

pub use self::deployment::Deployment;
use self::service::Service;

/// Who may call a server, and how much they may ask of it.
#[derive(Clone)]
pub struct Options {
    /// Where it listens.
    pub address: SocketAddr,
    /// Who may call it.
    pub access: Access,
    /// The longest that a request may wait and run.
    pub timeout: Duration,
    /// The longest that a client may take over a request's headers or its body, or stay idle.
    pub idle_timeout: Duration,
    /// The most bytes in a request.
    pub max_body: usize,
}

/// Who may call a server. A web page never may.
#[derive(Clone)]
pub enum Access {
    /// Programs that name it by a loopback address.
    Local,
    /// Those that send this bearer token.
    Token(String),
    /// Whoever reaches it.
    Anyone,
}

/// A server that has its port.
pub struct Server {
    listener: TcpListener,
    options: Options,
    runtime: Runtime,
}

impl Server {
    /// Connections wait until it [runs](Self::run). `cores` is how many the engine may use.
    pub fn bind(mut options: Options, cores: usize) -> io::Result<Self> {
        let mut runtime = runtime::Builder::new_multi_thread();
        runtime.worker_threads((cores / 2).clamp(1, 16)).max_blocking_threads(cores + 2);
        let runtime = runtime.thread_name("opweave-server").enable_all().build()?;
        let entered = runtime.enter();
        let socket =
            if options.address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(options.address)?;
        let listener = socket.listen(4096)?;
        options.address = listener.local_addr()?;
        drop(entered);
        Ok(Self { listener, options, runtime })
    }

    /// Serves until SIGTERM or SIGINT, and then until every request has its answer.
    ///
    /// `greet` gets a text with the address, and a command to try for each graph. At each SIGHUP,
    /// what `reload` gives takes the place of the deployment.
    pub fn run(
        self,
        deployment: Deployment,
        greet: impl FnOnce(&str),
        reload: impl Fn() -> Result<Deployment, String> + Send + Sync + 'static,
    ) -> io::Result<()> {
        let Self { listener, options, runtime } = self;
        let greeting = example::greeting(&options, &deployment);
        let service = Arc::new(Service::new(options, deployment));
        let served = runtime.block_on(async {
            let (mut terminate, mut interrupt) =
                (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
            let hangups = signal(SignalKind::hangup())?;
            let reloads = tokio::spawn(reload_on(hangups, service.clone(), Arc::new(reload)));
            let mut serving = tokio::spawn(connection::accept(listener, service.clone()));
            greet(&greeting);
            let mut stop =
                async || tokio::select! { _ = terminate.recv() => (), _ = interrupt.recv() => () };
            stop().await;
            tracing::info!("finishing the requests in flight; signal again to stop at once");
            reloads.abort();
            service.drain();
            tokio::select! {
                drained = &mut serving => drained.map_err(io::Error::other),
                () = stop() => Err(io::Error::other("stopped before every request had its answer")),
            }
        });
        runtime.shutdown_background();
        service.deployment().shut_down();
        served.is_ok().then(|| service.join_retiring());
        served
    }
}

async fn reload_on(
    mut hangups: Signal,
    service: Arc<Service>,
    reload: Arc<dyn Fn() -> Result<Deployment, String> + Send + Sync>,
) {
    while hangups.recv().await.is_some() {
        let reload = reload.clone();
        let loaded = task::spawn_blocking(move || reload()).await;
        match loaded.unwrap_or_else(|panic| Err(panic.to_string())) {
            Ok(new) => {
                service.replace(new);
                tracing::info!(target: "opweave::notice", "reloaded");
            }
            Err(why) => tracing::error!("cannot reload, so the old graphs and plugins stay: {why}"),
        }
    }
}

//! Accepting connections, and closing those that are idle or no longer wanted.

use std::convert::Infallible;
use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::{Request, Version};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto::Builder;
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use crate::service::Service;

const MOST_CONNECTIONS: u64 = 4096;
/// Of the process's limit on open files, so many are left to the engine, or half.
const SPARE_FILES: u64 = 128;
/// Also the most bytes of a request's headers.
const BUFFER_BYTES: usize = 64 << 10;
const MOST_STREAMS: u32 = 1024;
/// While the server drains or is full, a connection may be idle this long. Closing it at once would
/// lose a request that is on its way.
const SHORT_IDLE: Duration = Duration::from_millis(500);
/// How long an idle client may take to read its last response and leave.
const LAST_WORDS: Duration = Duration::from_secs(5);

/// Returns once the service drains and every connection has closed.
pub(crate) async fn accept(listener: TcpListener, service: Arc<Service>) {
    let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let most = (files - SPARE_FILES.min(files / 2)).clamp(1, MOST_CONNECTIONS) as usize;
    let (mut open, crowded) = (JoinSet::new(), Arc::new(Notify::new()));
    let mut is_draining = service.is_draining.subscribe();
    let serve = |stream| serve(stream, service.clone(), crowded.clone());
    let mut has_failed = false;
    loop {
        let is_full = std::mem::take(&mut has_failed) || open.len() >= most;
        tokio::select! {
            accepted = listener.accept(), if !is_full => match accepted {
                Ok((stream, _)) => _ = open.spawn(serve(stream)),
                Err(_) => has_failed = true,
            },
            () = sleep(SHORT_IDLE / 4), if is_full => crowded.notify_waiters(),
            Some(_) = open.join_next() => {}
            _ = is_draining.wait_for(|&is_so| is_so) => break,
        }
    }
    // Clients that the system has already let in may have sent their requests.
    if let Ok(listener) = listener.into_std() {
        let waiting = listener.incoming().map_while(Result::ok).take(MOST_CONNECTIONS as usize);
        let adopt = |it: std::net::TcpStream| {
            it.set_nonblocking(true).and_then(|()| TcpStream::from_std(it))
        };
        waiting.flat_map(adopt).for_each(|stream| _ = open.spawn(serve(stream)));
    }
    while open.join_next().await.is_some() {}
}

struct Activity {
    requests: usize,
    /// When the last request ended, or the connection began.
    since: Instant,
    /// When the client last took a good part of a response.
    sent: Instant,
    is_http_2: bool,
}

/// A request in flight. It is dropped, and its run with it, when the client leaves.
struct Busy(Arc<Mutex<Activity>>);

impl Drop for Busy {
    fn drop(&mut self) {
        let mut activity = self.0.lock();
        (activity.requests, activity.since) = (activity.requests - 1, Instant::now());
    }
}

/// A socket that is not idle while its client is reading a long response, for up to `limit`.
struct Watched {
    stream: TcpStream,
    activity: Arc<Mutex<Activity>>,
    limit: Duration,
}

impl AsyncRead for Watched {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Watched {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write_vectored(context, parts);
        // Less could be the answers to a client's pings.
        if let Poll::Ready(Ok(4096..)) = written {
            let mut activity = self.activity.lock();
            activity.sent = Instant::now().min(activity.since + self.limit);
        }
        written
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

async fn serve(stream: TcpStream, service: Arc<Service>, crowded: Arc<Notify>) {
    _ = stream.set_nodelay(true);
    let activity =
        Activity { requests: 0, since: Instant::now(), sent: Instant::now(), is_http_2: false };
    let activity = Arc::new(Mutex::new(activity));
    let handler = service_fn(|request: Request<Incoming>| {
        let (busy, service, mut now) = (Busy(activity.clone()), service.clone(), activity.lock());
        (now.requests, now.is_http_2) = (now.requests + 1, request.version() == Version::HTTP_2);
        async move {
            let _busy = busy;
            Ok::<_, Infallible>(service.answer(request).await)
        }
    });
    let stream =
        Watched { stream, activity: activity.clone(), limit: service.options.idle_timeout };
    let mut builder = Builder::new(TokioExecutor::new());
    builder.http1().max_buf_size(BUFFER_BYTES);
    builder.http2().max_header_list_size(BUFFER_BYTES as u32).max_concurrent_streams(MOST_STREAMS);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), handler));

    tokio::select! {
        biased;
        _ = &mut connection => return,
        () = unwanted(&activity, &service, &crowded) => connection.as_mut().graceful_shutdown(),
    }
    let patience = LAST_WORDS.min(service.options.idle_timeout);
    activity.lock().since = Instant::now();
    tokio::select! {
        _ = connection => {}
        () = idle_for(patience, &activity) => {}
        () = async { crowded.notified().await; idle_for(SHORT_IDLE, &activity).await } => {}
    }
}

/// Returns when a connection should take no more requests.
async fn unwanted(activity: &Mutex<Activity>, service: &Service, crowded: &Notify) {
    let drained = async {
        _ = service.is_draining.subscribe().wait_for(|&is_so| is_so).await;
        // HTTP/2 tells the client which requests it has taken, and so loses none.
        while !activity.lock().is_http_2 && !is_idle_for(SHORT_IDLE, activity) {
            sleep(SHORT_IDLE / 10).await;
        }
    };
    let pushed_out = async {
        crowded.notified().await;
        while !is_idle_for(SHORT_IDLE, activity) {
            crowded.notified().await;
        }
    };
    tokio::select! {
        biased;
        () = idle_for(service.options.idle_timeout, activity) => {}
        () = drained => {}
        () = pushed_out => {}
    }
}

fn is_idle_for(time: Duration, activity: &Mutex<Activity>) -> bool {
    let activity = activity.lock();
    activity.requests == 0 && activity.since.max(activity.sent).elapsed() >= time
}

async fn idle_for(time: Duration, activity: &Mutex<Activity>) {
    while !is_idle_for(time, activity) {
        let Activity { requests, since, sent, .. } = *activity.lock();
        sleep_until(if requests > 0 { Instant::now() } else { since.max(sent) } + time).await;
    }
}

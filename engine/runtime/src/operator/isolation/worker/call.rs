//! What a call in the worker gets from the host: its cancellation, and its nested calls.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;

use super::serve::Server;
use super::{CORRUPTED, quit};
use crate::base::{Error, Result};
use crate::operator::host::{self, Outputs, Remote};
use crate::operator::isolation::lane::Lane;
use crate::operator::isolation::pack::{PackedAttr, Value, map_present, unpack_all};
use crate::operator::isolation::wire::{Nested, Reply, Request};
use crate::tensor::memory::Storage;

type Listener = Box<dyn FnOnce() + Send>;

pub(super) struct Call {
    id: u64,
    finishes_later: bool,
    /// Set under the lock of the listeners.
    is_cancelled: AtomicBool,
    listeners: Mutex<Vec<Listener>>,
}

impl Call {
    pub(super) fn new(id: u64, finishes_later: bool) -> Self {
        Self { id, finishes_later, is_cancelled: false.into(), listeners: Mutex::default() }
    }

    pub(super) fn cancel(&self) {
        let mut listeners = self.listeners.lock();
        self.is_cancelled.store(true, Relaxed);
        let waiting = std::mem::take(&mut *listeners);
        drop(listeners);
        waiting.into_iter().for_each(|notify| notify());
    }

    /// Puts a question to the host, and leaves the lane's stack as it was.
    fn ask<T>(
        &self,
        question: impl FnOnce(&mut Lane) -> Result<Reply>,
        take: impl FnOnce(Request, &Server<'_>) -> Option<Result<T>>,
    ) -> Result<T> {
        let asked = Server::of(self.id, |server| {
            let mut lane = server.lane.borrow_mut();
            let top = lane.top;
            let sent = question(&mut lane).and_then(|question| lane.send(&question));
            drop(lane);
            let result = sent.and_then(|()| {
                let answer = server.serve().and_then(|answer| take(answer, server));
                answer.unwrap_or_else(|| quit(CORRUPTED))
            });
            server.lane.borrow_mut().top = top;
            result
        });
        asked
            .unwrap_or_else(|| Err(Error::misuse("this service works only on the kernel's thread")))
    }
}

impl Remote for Call {
    fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Relaxed)
    }

    fn on_cancel(&self, notify: Listener) {
        let mut listeners = self.listeners.lock();
        if !self.is_cancelled() {
            return listeners.push(notify);
        }
        drop(listeners);
        notify();
    }

    fn output_storage(&self, bytes: usize) -> Result<Option<Storage>> {
        let allocate = |server: &Server<'_>| {
            let (counted, mut lane) = (server.pool().reserve(bytes)?, server.lane.borrow_mut());
            let span = lane.allocate(bytes)?;
            lane.storage(span, Some(counted))
        };
        (!self.finishes_later).then(|| Server::of(self.id, allocate)).flatten().transpose()
    }

    fn start(&self, request: &host::Request) -> Result<u64> {
        let question = |lane: &mut Lane| {
            let attrs = request.attrs.iter();
            let attrs = attrs.map(|(name, attr)| Ok((name.clone(), PackedAttr::pack(attr, lane)?)));
            Ok(Reply::Start(Nested {
                domain: request.domain.clone(),
                name: request.name.clone(),
                opset: request.opset,
                attrs: attrs.collect::<Result<_>>()?,
                inputs: map_present(&request.inputs, |input| Value::pack(input, lane))?,
                num_outputs: request.num_outputs,
                given: map_present(&request.given, |given| Ok(Value::outline(given)))?,
            }))
        };
        self.ask(question, |answer, _| match answer {
            Request::Started(ticket) => Some(ticket.map_err(Into::into)),
            _ => None,
        })
    }

    fn wait(&self, ticket: u64) -> Result<Outputs> {
        self.ask(
            |_| Ok(Reply::Wait(ticket)),
            |answer, server| {
                let Request::Ended(values) = answer else { return None };
                let lane = &mut *server.lane.borrow_mut();
                let unpack = |values: Vec<_>| unpack_all(&values, lane, server.pool());
                Some(values.map_err(Into::into).and_then(unpack))
            },
        )
    }
}

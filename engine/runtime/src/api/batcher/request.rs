//! One caller's run, and the place where its answer arrives.

use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use parking_lot::Mutex;

use crate::api::RunOptions;
use crate::base::Result;
use crate::plan::Plan;
use crate::tensor::{Tensor, Tensors};

pub(super) struct Request {
    pub(super) plan: Arc<Plan>,
    /// Checked, and in the plan's order.
    pub(super) inputs: Vec<Tensor>,
    pub(super) rows: usize,
    /// Equal for requests that may share a batch. One without goes alone.
    pub(super) key: Option<u64>,
    /// That of its longest text, as far as [it matters](super::rows::Rows::length).
    pub(super) length: usize,
    pub(super) options: RunOptions,
    pub(super) arrived: Instant,
    pub(super) reply: Mutex<Reply>,
}

#[derive(Default)]
pub(super) struct Reply {
    /// Whether it has had an answer, or its caller has left.
    is_over: bool,
    /// Whether neither the queue nor a batch needs to hear that its caller has left.
    is_settled: bool,
    result: Option<Result<Tensors>>,
    waker: Option<Waker>,
}

impl Request {
    pub(super) fn is_over(&self) -> bool {
        self.reply.lock().is_over
    }

    /// Only the first answer counts.
    pub(super) fn answer(&self, result: Result<Tensors>) {
        let mut reply = self.reply.lock();
        if !std::mem::replace(&mut reply.is_over, true) {
            reply.result = Some(result);
            drop(reply);
            self.wake();
        }
    }

    /// Gives the answer of its batch, which has ended.
    pub(super) fn settle(&self, result: Result<Tensors>) {
        self.reply.lock().is_settled = true;
        self.answer(result);
    }

    /// Returns whether its caller was waiting to be woken.
    pub(super) fn wake(&self) -> bool {
        let waker = self.reply.lock().waker.take();
        waker.map(Waker::wake).is_some()
    }

    /// Its answer. Without one, `waker` takes the place of the one that is to be woken.
    pub(super) fn take(&self, waker: Option<&Waker>) -> Option<Result<Tensors>> {
        let mut waker = waker.cloned();
        let mut reply = self.reply.lock();
        std::mem::swap(&mut reply.waker, &mut waker);
        reply.result.take()
    }

    /// Notes that its caller has left. Returns whether the queue or a batch may still hold it.
    pub(super) fn abandon(&self) -> bool {
        let mut reply = self.reply.lock();
        reply.is_over = true;
        let _dropped_after_unlocking = (reply.waker.take(), reply.result.take());
        let is_held = !reply.is_settled;
        drop(reply);
        is_held
    }
}

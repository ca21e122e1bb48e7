//! One request in a lane, and the host's wait for its reply.

use super::lane::Lane;
use super::patience::Patience;
use super::process::Process;
use super::supervisor::{IsCancelled, Setback};
use super::wire::{self, Reply, Request};
use crate::base::{Error, Result};

impl Process {
    /// Passes the turn in a lane, and waits until it comes back.
    pub(super) fn exchange(
        &self,
        lane: &mut Lane,
        request: &Request,
        patience: &mut Patience,
        is_cancelled: IsCancelled<'_>,
    ) -> Result<Reply, Setback> {
        self.check_is_alive(patience)?;
        lane.check().map_err(|error| self.lose(error))?;
        if let Err(error) = lane.send(request) {
            // A worker that has asked something must get an answer, or the lane would be out of step.
            let failed = match request {
                Request::Started(_) => Request::Started(Err(error.into())),
                Request::Ended(_) => Request::Ended(Err(error.into())),
                _ => return Err(self.lose_if_garbled(error)),
            };
            lane.send(&failed).map_err(|error| self.lose(error))?;
        }
        if !lane.spin() {
            while !lane.sleep(Some(patience.slice())) {
                patience.check(self, is_cancelled());
                self.check_is_alive(patience)?;
                lane.wake();
            }
        }
        lane.receive().and_then(|it| it.ok_or_else(wire::garbled)).map_err(|error| self.lose(error))
    }

    pub(super) fn check_is_alive(&self, patience: &Patience) -> Result<(), Setback> {
        match (self.end(), &patience.verdict) {
            (None, _) => Ok(()),
            (Some(_), Some(own)) => Err(own.clone().into()),
            (Some(end), None) => {
                Err(patience.lateness(self).map_or_else(|| Setback::Lost(end.clone()), Into::into))
            }
        }
    }

    pub(super) fn lose(&self, why: Error) -> Setback {
        Setback::Lost(self.kill(why))
    }

    pub(super) fn lose_if_garbled(&self, error: Error) -> Setback {
        if error.kind() == wire::garbled().kind() { self.lose(error) } else { error.into() }
    }

    /// For a reply that is not the hoped-for one.
    pub(super) fn unexpected(&self, reply: Reply) -> Setback {
        match reply {
            Reply::Failed(failure) => Error::from(failure).into(),
            _ => self.lose(wire::garbled()),
        }
    }
}

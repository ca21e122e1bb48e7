//! A dependency-driven scheduler whose capped pool cannot deadlock.
//!
//! An operation is a body plus the variables that it reads and writes. The result always equals
//! running the bodies one by one in push order; whatever that leaves free runs at the same time.
//!
//! ```
//! use opweave_scheduler::{Options, Result, Scheduler};
//!
//! # fn fetch(key: &str, into: &mut Vec<f32>) -> Result<()> { *into = vec![key.len() as f32; 2]; Ok(()) }
//! let s = Scheduler::new(Options::default());
//! let (user, item, score) = (s.var(Vec::new()), s.var(Vec::new()), s.var(0.0_f32));
//! s.op("user", user.write()).blocking().push(|_, u| fetch("user:7", u))?;
//! s.op("item", item.write()).blocking().push(|_, i| fetch("item:9", i))?; // overlaps the first
//! s.op("dot", (user.read(), item.read(), score.write())).push(|_, (u, i, out)| {
//!     *out = u.iter().zip(i).map(|(u, i)| u * i).sum();
//!     Ok(())
//! })?;
//! assert_eq!(score.get().wait()?, 72.0); // or .await
//! # Ok::<(), opweave_scheduler::Error>(())
//! ```
//!
//! A body receives only what it declared, so it cannot write to what it reads:
//!
//! ```compile_fail,E0594
//! # let s = opweave_scheduler::Scheduler::new(Default::default());
//! let count = s.var(0);
//! s.op("cheat", count.read()).push(|_, count| Ok(*count += 1));
//! ```
//!
//! Nor can its borrows outlive it:
//!
//! ```compile_fail,E0521
//! # let s = opweave_scheduler::Scheduler::new(Default::default());
//! let count = s.var(0);
//! s.op("leak", count.write()).push(|_, count| Ok(drop(std::thread::spawn(move || *count += 1))));
//! ```

#![cfg_attr(not(test), deny(clippy::print_stdout, clippy::print_stderr, clippy::exit))]

mod access;
mod activity;
mod admit;
#[cfg(all(test, model_check))]
mod checks;
mod compute;
mod context;
mod custom;
mod error;
mod fair;
mod fork;
mod guard;
mod inbox;
mod lease;
mod ledger;
mod limit;
mod name;
mod observer;
mod op;
mod parallel;
mod progress;
mod pull;
mod push;
mod queue;
mod ready;
mod scheduler;
mod scope;
mod snapshot;
mod sync;
mod var;
mod wait;

pub use access::{Access, Read, Use, Write};
pub use context::{Context, Token};
pub use error::{Error, ErrorKind, Result};
#[doc(hidden)]
pub use fair::Group;
pub use guard::{Lent, ReadGuard, WriteGuard};
pub use name::Name;
#[doc(hidden)]
pub use observer::Observer;
pub use op::Priority;
pub use push::{Batch, Operation};
pub use scheduler::{Options, Scheduler, Stats};
pub use scope::Scope;
pub use snapshot::{Running, Snapshot, Waiting};
pub use var::Var;
pub use wait::Wait;

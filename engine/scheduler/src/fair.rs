//! A queue of ready operations that is fair between their groups.
//!
//! Priority comes first. Then the next operation is from the group that holds the fewest threads, and
//! of several such groups from the one that has gone longest without a turn. Nested work belongs to
//! the group of its outermost operation.

use std::collections::VecDeque;
use std::num::NonZero;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use crate::Priority;
use crate::op::OpRef;
use crate::progress::Ops;

/// Blocking operations of one kind. For the `opweave` crate, and no part of the promised interface.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Group {
    /// It wraps around, and two groups that meet then only share their turns.
    id: u16,
    limit: Option<NonZero<u16>>,
}

impl Group {
    /// One that differs from the others.
    pub fn new() -> Self {
        static NEXT: AtomicU16 = AtomicU16::new(1);
        Self { id: NEXT.fetch_add(1, Relaxed), limit: None }
    }

    /// The same group, under the limit at this position of [`Options::limits`](crate::Options).
    pub fn limited_by(self, position: Option<usize>) -> Self {
        Self { limit: position.and_then(|at| NonZero::new(u16::try_from(at + 1).ok()?)), ..self }
    }

    /// The same limit, in the share of the operation that it is nested in.
    pub(crate) fn within(self, outer: Self) -> Self {
        Self { id: outer.id, ..self }
    }

    /// That position.
    #[inline]
    pub fn limit(self) -> Option<usize> {
        self.limit.map(|number| usize::from(number.get()) - 1)
    }
}

#[derive(Default)]
pub(crate) struct FairQueue {
    /// In the order of their turns.
    members: Vec<Member>,
    len: usize,
    turn: u32,
}

#[derive(Default)]
struct Member {
    id: u16,
    threads: usize,
    levels: [VecDeque<OpRef>; Priority::LEVELS],
}

impl Member {
    fn is_idle(&self) -> bool {
        self.threads == 0 && self.levels.iter().all(VecDeque::is_empty)
    }
}

impl FairQueue {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn push_back(&mut self, op: OpRef) {
        self.len += 1;
        self.level_of(&op).push_back(op);
    }

    pub(crate) fn push_front(&mut self, op: OpRef) {
        self.len += 1;
        self.level_of(&op).push_front(op);
    }

    pub(crate) fn pop(&mut self) -> Option<OpRef> {
        let (at, level) = Priority::order(self.turn).into_iter().find_map(|priority| {
            let (level, members) = (priority as usize, self.members.iter().enumerate());
            let ready = members.filter(|(_, member)| !member.levels[level].is_empty());
            Some((ready.min_by_key(|(_, member)| member.threads)?.0, level))
        })?;
        (self.len, self.turn) = (self.len - 1, self.turn.wrapping_add(1));
        self.members[at..].rotate_left(1);
        self.members.last_mut()?.levels[level].pop_front()
    }

    /// Counts a thread as the group's.
    pub(crate) fn enter(&mut self, group: Group) {
        let at = self.position(group);
        self.members[at].threads += 1;
    }

    /// Ends that. A group that has come meanwhile gets the next turn.
    pub(crate) fn leave(&mut self, group: Group) {
        let at = self.position(group);
        self.members[at].threads -= 1;
        self.members[at..].rotate_left(1);
    }

    pub(crate) fn remove(&mut self, op: &OpRef) {
        let level = self.level_of(op);
        // It is usually near one end: behind older work, or ahead of its younger siblings.
        let mut places = (0..level.len().div_ceil(2)).flat_map(|at| [level.len() - 1 - at, at]);
        if let Some(place) = places.find(|&place| Arc::ptr_eq(&level[place], op)) {
            level.remove(place);
            self.len -= 1;
        }
    }

    pub(crate) fn extract(&mut self, picks: impl Fn(&OpRef) -> bool) -> Ops {
        let mut picked = Ops::new();
        for level in self.members.iter_mut().flat_map(|member| &mut member.levels) {
            level.retain(|op| {
                let is_picked = picks(op);
                picked.extend(is_picked.then(|| op.clone()));
                !is_picked
            });
        }
        self.len -= picked.len();
        picked
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &OpRef> {
        self.members.iter().flat_map(|member| member.levels.iter().rev().flatten())
    }

    fn level_of(&mut self, op: &OpRef) -> &mut VecDeque<OpRef> {
        let at = self.position(op.group);
        &mut self.members[at].levels[op.priority as usize]
    }

    /// A group that is not there joins at the back, and takes over the memory of an idle one.
    fn position(&mut self, Group { id, .. }: Group) -> usize {
        self.members.iter().rposition(|member| member.id == id).unwrap_or_else(|| {
            let idle = self.members.extract_if(.., |member| member.is_idle()).last();
            self.members.push(Member { id, ..idle.unwrap_or_default() });
            self.members.len() - 1
        })
    }
}

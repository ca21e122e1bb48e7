//! Graphs of launches. Only its edges order a graph's nodes, so a missing one shows as a race.

use super::{Context, Work};
use crate::clock::{Clock, StreamId};
use crate::exec::Launch;

/// Each launch, with the earlier ones that it waits for.
pub(crate) type Graph = Vec<(Launch, Vec<usize>)>;

impl Context {
    /// Each node continues the stream of one that it waits for, or else gets a new one.
    pub(crate) fn enqueue_graph(&mut self, stream: StreamId, graph: Graph) {
        let (start, device) = (self.enqueue(stream, Work::Wait), self.device);
        let (mut clocks, mut lines) = (Vec::<Clock>::new(), Vec::<(StreamId, usize)>::new());
        for (at, (launch, after)) in graph.into_iter().enumerate() {
            let line =
                lines.iter().position(|(_, last)| after.contains(last)).unwrap_or_else(|| {
                    lines.push((self.streams.create_hidden(device), at));
                    lines.len() - 1
                });
            lines[line].1 = at;
            let (mut before, work) = (start.clone(), Work::Launch(launch));
            after.iter().for_each(|&other| before.join(&clocks[other]));
            work.prepare(&mut self.memory);
            clocks.push(self.streams.enqueue(lines[line].0, work, &before));
        }
        for (line, last) in lines {
            self.streams.enqueue(stream, Work::Wait, &clocks[last]);
            _ = self.streams.destroy(line);
        }
    }
}

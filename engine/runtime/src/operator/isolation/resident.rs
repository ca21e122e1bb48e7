//! How much memory a worker and the processes that it has started hold.

use std::fs;

/// Their resident bytes, without files and shared memory, if that is more than `limit`.
pub(super) fn excess(worker: u32, limit: usize) -> Option<usize> {
    let mut family = vec![worker];
    for at in 0.. {
        let Some(&parent) = family.get(at) else { break };
        family.extend(children(parent));
    }
    let sum = |of: fn(u32) -> Option<usize>| {
        Some(family.iter().copied().filter_map(of).sum()).filter(|&bytes| bytes > limit)
    };
    let bound = sum(private)?;
    if family.len() == 1 { Some(bound) } else { sum(proportional) }
}

fn children(pid: u32) -> Vec<u32> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let lists =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok());
    lists.collect::<String>().split_whitespace().filter_map(|pid| pid.parse().ok()).collect()
}

/// Quick, but after a fork it counts the same pages for both processes.
fn private(pid: u32) -> Option<usize> {
    kilobytes(pid, "status", "RssAnon:")
}

fn proportional(pid: u32) -> Option<usize> {
    kilobytes(pid, "smaps_rollup", "Pss_Anon:").or_else(|| private(pid))
}

pub(crate) fn kilobytes(pid: u32, file: &str, field: &str) -> Option<usize> {
    let text = fs::read_to_string(format!("/proc/{pid}/{file}")).ok()?;
    Some(text.split_once(field)?.1.split_whitespace().next()?.parse::<usize>().ok()? << 10)
}

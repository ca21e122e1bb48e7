//! How much memory the process may use.

use std::fs;
use std::path::Path;

/// The machine's memory, or the tightest limit of the process's control groups if that is less.
pub(crate) fn usable_memory() -> usize {
    // SAFETY: these calls only read system constants.
    let sizes =
        unsafe { [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE].map(|name| libc::sysconf(name)) };
    let machine = sizes[0].checked_mul(sizes[1]).and_then(|bytes| usize::try_from(bytes).ok());
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let limit = cgroup_limit(Path::new("/sys/fs/cgroup"), &groups);
    limit.into_iter().chain(machine).min().unwrap_or(usize::MAX)
}

/// The least limit on the way from each of `groups`, as `/proc` lists them, up to the root.
fn cgroup_limit(mount: &Path, groups: &str) -> Option<usize> {
    // A container may have its own group mounted as the root, under whatever name it is listed.
    let lines = groups.lines().chain(["0::/", "0:memory:/"]);
    let hierarchies = lines.filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let is_version_1 = controllers.split(',').any(|controller| controller == "memory");
        match controllers {
            "" => Some((mount.to_owned(), group, "memory.max")),
            _ => is_version_1.then(|| (mount.join(controllers), group, "memory.limit_in_bytes")),
        }
    });
    let files = hierarchies.flat_map(|(root, group, file)| {
        Path::new(group).ancestors().map(move |group| root.join(group).join(file))
    });
    files.filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok()).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_limit_on_the_path_holds() {
        let mount = tempfile::tempdir().unwrap();
        for (file, limit) in [
            ("memory/memory.limit_in_bytes", "9000"),
            ("memory/slurm/job/memory.limit_in_bytes", "2000\n"),
            ("memory/slurm/job/step/memory.limit_in_bytes", "9223372036854771712"),
            ("memory/other/memory.limit_in_bytes", "1"),
            ("pod/memory.max", "3000"),
            ("pod/app/memory.max", "max"),
        ] {
            let file = mount.path().join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, limit).unwrap();
        }
        let limit = |groups| cgroup_limit(mount.path(), groups);
        assert_eq!(limit("5:cpu,cpuacct:/other\n4:memory:/slurm/job/step\n0::/"), Some(2000));
        assert_eq!(limit("0::/pod/app"), Some(3000));
        assert_eq!(limit("4:memory:/docker/unseen"), Some(9000));
    }
}

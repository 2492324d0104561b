//! How much memory this process can still get. Linux grants shared pages until it has to kill someone for them.

use std::path::Path;

/// For each version of cgroups: where it is mounted, a group's limit and use, and the count of the file pages that can be
/// dropped to make room.
const CGROUPS: [[&str; 4]; 2] = [
    ["/sys/fs/cgroup", "memory.max", "memory.current", ""],
    ["/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"],
];

/// The number after `key` in a file with one on each line.
fn number(path: impl AsRef<Path>, key: &str) -> Option<usize> {
    let text = std::fs::read_to_string(path).ok()?;
    text.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse().ok())
}

fn room_in(group: &Path, [_, limit, usage, prefix]: [&str; 4]) -> Option<usize> {
    let cached = |list| number(group.join("memory.stat"), &format!("{prefix}{list}_file ")).unwrap_or(0);
    let (limit, usage) = (number(group.join(limit), "")?, number(group.join(usage), "")?);
    Some(limit.saturating_sub(usage.saturating_sub(cached("active") + cached("inactive"))))
}

/// In bytes: the least that the machine and any cgroup of this process have left.
pub(crate) fn available() -> usize {
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let in_groups = groups.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
        let version = CGROUPS[["", "memory"].iter().position(|it| *it == controllers)?];
        Path::new(path).ancestors().filter_map(|it| room_in(&Path::new(version[0]).join(it), version)).min()
    });
    in_groups.chain(number("/proc/meminfo", "MemAvailable:").map(|kib| kib << 10)).min().unwrap_or(usize::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_has_its_limit_less_what_it_cannot_drop() {
        let group = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| std::fs::write(group.path().join(name), text).unwrap();
        write("memory.current", "900\n");
        write("memory.stat", "shmem 500\ninactive_file 200\nactive_file 30\n");
        write("memory.max", "max\n");
        assert_eq!(room_in(group.path(), CGROUPS[0]), None);
        write("memory.max", "1000\n");
        assert_eq!(room_in(group.path(), CGROUPS[0]), Some(330));
    }
}

//! The host memory that this process can still allocate. A failed allocation would abort it.

use std::fs::read_to_string;

/// The first number after `label`, on the line that starts with it.
fn number(path: &str, label: &str) -> Option<u128> {
    let text = read_to_string(path).ok()?;
    text.lines().find_map(|line| line.strip_prefix(label))?.split_whitespace().next()?.parse().ok()
}

/// The tightest of the machine's, the cgroup's and the process's limits. Unbounded outside Linux.
pub fn free_bytes() -> u128 {
    let under_limit = |limit, used| {
        Some(number("/proc/self/limits", limit)?.saturating_sub(number("/proc/self/status", used)? << 10))
    };
    // The group's page cache gives way, and its anonymous memory does not.
    let in_group = number("/sys/fs/cgroup/memory.stat", "anon ").unwrap_or(0);
    let bounds = [
        number("/proc/meminfo", "MemAvailable:").map(|kibibytes| kibibytes << 10),
        number("/sys/fs/cgroup/memory.max", "").map(|limit| limit.saturating_sub(in_group)),
        under_limit("Max address space", "VmSize:"),
        under_limit("Max data size", "VmData:"),
    ];
    bounds.into_iter().flatten().min().unwrap_or(isize::MAX as u128)
}

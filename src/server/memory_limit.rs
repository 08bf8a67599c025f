//! Lowers the serving limits to what the container's memory can hold. Past a serving limit one request
//! is refused, but past the container's the process is killed, and every stream with it.

use std::path::Path;
use std::sync::LazyLock;

use base::config::{Limits, Size};

/// The process with no traffic, and the records and events that may be queued.
const RESERVED_BYTES: usize = 32 << 20;
/// A request costs most while it waits for its reply's head, when hyper's buffers are held on both of its
/// connections. That is about 48 KiB with the kernel's share, and this leaves a margin.
const REQUEST_BYTES: usize = 64 << 10;
/// `limits.memory` may be a quarter of the container's.
const SHARE_FOR_BUFFERS: usize = 4;
/// A record that waits for the log, with a margin for its share of the container's memory.
const RECORD_BYTES: usize = 32 << 10;
/// Even the smallest container serves so many.
const FEWEST_REQUESTS: usize = 64;

/// Read once, so that a reload is lowered in the same way and shows no change.
static CONTAINER_BYTES: LazyLock<Option<usize>> = LazyLock::new(|| {
    cgroup_limit(&std::fs::read_to_string("/proc/self/cgroup").ok()?, Path::new("/sys/fs/cgroup"))
});

/// Returns the container's limit, if that lowered the number of requests.
pub fn fit_to_container(limits: &mut Limits) -> Option<usize> {
    CONTAINER_BYTES.filter(|bytes| fit(limits, *bytes))
}

fn fit(limits: &mut Limits, bytes: usize) -> bool {
    let buffers = limits.memory.bytes().min(bytes / SHARE_FOR_BUFFERS);
    let requests =
        (bytes.saturating_sub(RESERVED_BYTES + buffers) / REQUEST_BYTES).max(FEWEST_REQUESTS);
    let is_lowered = requests < limits.streams;
    if buffers < limits.memory.bytes() {
        limits.memory = Size::kib(buffers >> 10);
    }
    limits.streams = limits.streams.min(requests);
    limits.connections = limits.connections.min(requests);
    limits.log_queue = limits.log_queue.min((bytes / RECORD_BYTES).max(FEWEST_REQUESTS));
    is_lowered
}

/// The lowest limit of our cgroup and those above it. `memberships` is the text of `/proc/self/cgroup`.
/// Inside a container the mount may begin at our own cgroup, which is then the last one tried.
fn cgroup_limit(memberships: &str, mount: &Path) -> Option<usize> {
    let limit_of = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let (folder, file) = match controllers {
            "" => (mount.to_owned(), "memory.max"),
            "memory" => (mount.join("memory"), "memory.limit_in_bytes"),
            _ => return None,
        };
        let read = |group: &Path| std::fs::read_to_string(folder.join(group).join(file)).ok();
        let groups = Path::new(path.trim_start_matches('/')).ancestors();
        groups.filter_map(|group| read(group)?.trim().parse().ok()).min()
    };
    memberships.lines().filter_map(limit_of).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limits_follow_the_containers() {
        let fitted = |mebibytes: usize| {
            let mut limits = Limits::default();
            fit(&mut limits, mebibytes << 20);
            (limits.streams, limits.connections, limits.memory.bytes() >> 20)
        };
        assert_eq!(fitted(128), (1024, 1024, 32));
        assert_eq!(fitted(1024), (11_776, 11_776, 256));
        assert_eq!(fitted(4096), (32_768, 32_768, 256));
        assert_eq!(fitted(16), (64, 64, 4));
    }

    #[test]
    fn the_limit_is_found_in_both_versions_of_cgroups() {
        let mount = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            let path = mount.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        };
        write("pod/ours/memory.max", "max\n");
        assert_eq!(cgroup_limit("0::/pod/ours\n", mount.path()), None);
        write("pod/memory.max", "5000\n");
        assert_eq!(cgroup_limit("0::/pod/ours\n", mount.path()), Some(5000));
        write("memory/memory.limit_in_bytes", "7000\n");
        assert_eq!(cgroup_limit("3:cpu:/pod\n4:memory:/docker/1f\n", mount.path()), Some(7000));
    }
}

//! How many compilers may run at once.

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

/// What one compiler takes at its peak.
const COMPILER_BYTES: u64 = 128 << 20;

/// One for each core that the process may use, as far as its cgroup has memory left for them.
pub(super) fn compilers() -> usize {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let affordable = spare_bytes().map_or(cores, |bytes| (bytes / COMPILER_BYTES) as usize);
    let count = affordable.clamp(1, cores);
    tracing::debug!("compiling {count} kernels at a time");
    count
}

/// Cached files count as spare, since the kernel drops them before it kills a process.
fn spare_bytes() -> Option<u64> {
    let (mut system, own) = (System::new().ok()?, sysinfo::get_current_pid().ok()?);
    let nothing = ProcessRefreshKind::nothing().without_tasks();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, nothing);
    let limits = system.process(own)?.cgroup_limits()?;
    Some(limits.total_memory.saturating_sub(limits.rss))
}

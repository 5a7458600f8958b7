//! Finds the file systems that jobs need and that have run out of room.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::StatVfsMountFlags;

/// Besides the state directory. Other mounts are left alone, because asking a dead NFS server never returns.
const WATCHED: [&str; 3] = ["/", "/var", "/tmp"];
const FULL_BELOW_BYTES: u64 = 64 << 20;
const FULL_BELOW_INODES: u64 = 256;
/// Keeps the fact within the size that controllers take.
const MAX_NAME_BYTES: usize = 256;

/// Names each full file system by the first watched path that is on it. It blocks.
pub fn full(state_dir: &Path, before: &[String]) -> Vec<String> {
    let (mut devices, mut full) = (Vec::new(), Vec::new());
    for path in WATCHED.map(Path::new).into_iter().chain([state_dir]) {
        let (Ok(found), Ok(usage)) = (path.metadata(), rustix::fs::statvfs(path)) else { continue };
        // A read-only image has no free space by design.
        if devices.contains(&found.dev()) || usage.f_flag.contains(StatVfsMountFlags::RDONLY) {
            continue;
        }
        devices.push(found.dev());
        let mut name = path.display().to_string();
        name.truncate(name.floor_char_boundary(MAX_NAME_BYTES));
        let was_full = before.contains(&name);
        let [size, free] = [usage.f_blocks, usage.f_bavail].map(|blocks| blocks.saturating_mul(usage.f_frsize));
        if is_low(free, size, FULL_BELOW_BYTES, was_full)
            || is_low(usage.f_favail, usage.f_files, FULL_BELOW_INODES, was_full)
        {
            full.push(name);
        }
    }
    full
}

/// A file system that does not count a thing gives 0 as its total, and is never low on it. One that was full must
/// regain twice the mark, or one that hovers there would cost the store a write at each look.
fn is_low(free: u64, total: u64, mark: u64, was_full: bool) -> bool {
    free < mark.min(total / 20) * if was_full { 2 } else { 1 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disk_is_full_by_a_mark_that_suits_its_size_and_does_not_flap_there() {
        let low = |free_mib: u64, size_mib: u64, was| is_low(free_mib << 20, size_mib << 20, FULL_BELOW_BYTES, was);
        assert!(low(63, 1 << 20, false) && !low(65, 1 << 20, false));
        assert!(low(65, 1 << 20, true) && !low(129, 1 << 20, true));
        assert!(low(1, 40, false) && !low(3, 40, false) && !low(0, 0, true));
    }
}

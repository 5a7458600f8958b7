//! Makes the large file that a benchmark transfers, and takes its copies away again.

use std::fs::{self, File};
use std::time::UNIX_EPOCH;

/// Fills a file with bytes that cannot be compressed, and that no blob store has yet. They are on disk on return.
pub fn write_new_content(path: &str, bytes: usize) -> Vec<u8> {
    let mut content = vec![0; bytes];
    fastrand::Rng::with_seed(UNIX_EPOCH.elapsed().unwrap().as_nanos() as u64).fill(&mut content);
    fs::write(path, &content).unwrap();
    rustix::fs::syncfs(File::open(path).unwrap()).unwrap();
    content
}

/// Reads a file and removes it.
pub fn take(path: &str) -> Vec<u8> {
    let content = fs::read(path).unwrap();
    fs::remove_file(path).unwrap();
    content
}

/// Lines of 100 bytes: random letters, and a full stop.
pub fn text(bytes: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(1);
    let byte = |at| match at % 100 {
        98 => b'.',
        99 => b'\n',
        _ => random.u8(b'a'..=b'z'),
    };
    (0..bytes).map(byte).collect()
}

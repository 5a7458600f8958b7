//! A progress bar of bytes, on a terminal.

use std::time::Duration;

use leasehand_model::syntax::format_size;

use crate::console::Console;

const CELLS: u64 = 24;
const FRAME: Duration = Duration::from_millis(100);

/// `[######------------------] 2MiB of 8MiB`.
pub fn line(done: u64, total: u64) -> String {
    let full = (u128::from(done.min(total)) * u128::from(CELLS) / u128::from(total.max(1))) as usize;
    let cells = "#".repeat(full) + &"-".repeat(CELLS as usize - full);
    format!("[{cells}] {} of {}", format_size(done), format_size(total))
}

/// Redraws `text` until `work` is done, and then takes it away.
pub async fn showing<T>(console: &Console, text: impl Fn() -> String, work: impl Future<Output = T>) -> T {
    let draw = async || {
        console.set_progress(&text());
        // Whoever prints next reports a failure to print.
        _ = console.flush().await;
    };
    let mut work = std::pin::pin!(work);
    let _erase = Erase(console);
    loop {
        match tokio::time::timeout(FRAME, &mut work).await {
            Ok(done) => {
                draw().await;
                return done;
            }
            Err(_) if console.is_animated() => draw().await,
            Err(_) => return work.await,
        }
    }
}

/// Ctrl-C drops the work, and must not leave the bar on the screen.
struct Erase<'a>(&'a Console);

impl Drop for Erase<'_> {
    fn drop(&mut self) {
        self.0.set_progress("");
    }
}

//! A boundary that survives a panic.
//!
//! A leader is deterministic, so a panic that one user's input causes would also end each of its successors. Work on
//! such input runs inside [`catch`], and its caller fails only the job, run or rule that the input belongs to.

use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind};

thread_local! {
    static CATCHING: Cell<bool> = const { Cell::new(false) };
    static LOCATION: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// A panic that was caught.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Panic {
    pub message: String,
    /// The place in the source, if [`abort_on_other_panics`] is in force to note it.
    pub location: Option<String>,
}

/// Runs `work`, and returns its panic as an error. Calls may nest.
///
/// Whatever `work` was changing may be left half changed, so after an error the caller must throw that away.
pub fn catch<T>(work: impl FnOnce() -> T) -> Result<T, Panic> {
    let outer = CATCHING.replace(true);
    let outcome = catch_unwind(AssertUnwindSafe(work));
    CATCHING.set(outer);
    outcome.map_err(|payload| {
        let text = payload.downcast_ref::<&str>().copied().or(payload.downcast_ref::<String>().map(String::as_str));
        Panic { message: text.unwrap_or("a panic with no message").to_owned(), location: LOCATION.take() }
    })
}

/// Whether a panic on this thread would now be caught by [`catch`].
pub fn is_catching() -> bool {
    CATCHING.get()
}

/// Makes every panic outside [`catch`] end the process, since a daemon that has lost one of its threads or tasks would
/// seem healthy and do nothing. A panic that is caught prints nothing, because its catcher reports it.
pub fn abort_on_other_panics() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if !is_catching() {
            report(panic);
            std::process::abort();
        }
        LOCATION.set(panic.location().map(ToString::to_string));
    }));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_comes_back_as_its_message() {
        assert_eq!(catch(|| 7), Ok(7));
        assert_eq!(catch(|| panic!("plain")).unwrap_err().to_string(), "plain");
        assert_eq!(catch(|| panic!("number {}", std::hint::black_box(7))).unwrap_err().to_string(), "number 7");
    }

    #[test]
    fn an_inner_panic_leaves_the_outer_boundary_standing() {
        assert!(!is_catching());
        assert_eq!(catch(|| catch(|| panic!("inner")).is_err() && is_catching()), Ok(true));
        assert!(!is_catching());
    }
}

//! The panic hook of the targets that expand templates.

use leasehand_model::contain;

/// libFuzzer's hook aborts at any panic. One that the engine's boundary catches only fails that template.
pub fn allow_caught_panics() {
    let abort = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if !contain::is_catching() {
            abort(panic);
        }
    }));
}

//! The database that a thread works for, where one process has several. Its messages begin with that.

use std::cell::RefCell;

thread_local! {
    static LABEL: RefCell<Option<String>> = const { RefCell::new(None) };
}

pub fn current() -> Option<String> {
    LABEL.with_borrow(Clone::clone)
}

/// A `Task` that `work` spawns gets the label too.
pub fn with<T>(label: Option<String>, work: impl FnOnce() -> T) -> T {
    let before = LABEL.replace(label);
    let outcome = work();
    LABEL.set(before);
    outcome
}

pub fn prefix() -> String {
    LABEL.with_borrow(|label| label.as_ref().map(|label| format!("{label}: ")).unwrap_or_default())
}

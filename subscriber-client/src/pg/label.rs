//! The database that a thread works for, where one process has several. Its messages begin with that.

use std::cell::RefCell;

use pgmi_core::model::error::Result;
use pgmi_core::model::sql::pretty;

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

/// The messages and the error of `work` name the database, if there is one.
pub fn in_database<T>(database: Option<&str>, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let Some(database) = database else { return work() };
    let name = format!("database {}", pretty(database));
    with(Some(name.clone()), work).map_err(|error| error.context(name))
}

pub fn prefix() -> String {
    LABEL.with_borrow(|label| label.as_ref().map(|label| format!("{label}: ")).unwrap_or_default())
}

//! Named points at which the tests crash or suspend the process. Only the feature `failpoints` keeps them.

use rustix::process::{Signal, getpid, kill_process};

/// `FAILPOINTS=name=return` aborts the process here, and `name=return(stop)` suspends it until SIGCONT.
pub fn crash_point(name: &str) {
    let _ = name;
    fail::fail_point!(name, act);
}

/// Whether `FAILPOINTS=name=return` is set. It has the tests take a path that depends on timing.
pub fn is_forced(name: &str) -> bool {
    let _ = name;
    fail::fail_point!(name, |_| true);
    false
}

#[cfg_attr(not(feature = "failpoints"), expect(dead_code))]
fn act(argument: Option<String>) {
    match argument {
        Some(_) => drop(kill_process(getpid(), Signal::STOP)),
        None => std::process::abort(),
    }
}

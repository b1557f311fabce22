//! Named points at which the tests crash or suspend the process. Only the feature `failpoints` keeps them.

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
        // A signal to the process would go to its main thread, and this one would run on for a moment.
        Some(_) => drop(signal_hook::low_level::raise(signal_hook::consts::SIGSTOP)),
        None => std::process::abort(),
    }
}

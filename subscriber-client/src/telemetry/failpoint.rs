/// A named place where the crash tests end the process. Without the `failpoints` feature, it is
/// compiled out.
pub fn crash_point(_name: &str) {
    fail::fail_point!(_name, |_| std::process::abort());
}

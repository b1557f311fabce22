//! The user's shell commands around the pause, which hold a pooler's clients and repoint them.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use pgmi_core::model::error::{Error, Result};
use rustix::process::{Pid, Signal, kill_process_group};

use crate::pg::Interrupt;

const POLL: Duration = Duration::from_millis(1);

pub struct Hooks {
    on_pause: Option<String>,
    on_switch: Option<String>,
    on_resume: Option<String>,
    is_paused: bool,
    has_failed: bool,
}

impl Hooks {
    pub fn new(
        on_pause: Option<String>,
        on_switch: Option<String>,
        on_resume: Option<String>,
    ) -> Self {
        Self { on_pause, on_switch, on_resume, is_paused: false, has_failed: false }
    }

    pub fn has_no_pause(&self) -> bool {
        self.on_pause.is_none()
    }

    /// Whether a hook has failed after it could no longer stop the cutover.
    pub fn has_failed(&self) -> bool {
        self.has_failed
    }

    /// `interrupt` kills the command.
    pub fn pause(&mut self, interrupt: &Interrupt) -> Result<()> {
        self.is_paused = true;
        run("--on-pause", self.on_pause.as_deref(), interrupt)
    }

    /// For a command that may follow one that was killed inside its pause.
    pub fn assume_paused(&mut self) {
        self.is_paused = true;
    }

    pub fn is_paused(&self) -> bool {
        self.is_paused
    }

    pub fn switch(&mut self) {
        let outcome = run("--on-switch", self.on_switch.as_deref(), &Interrupt::default());
        self.report(
            outcome,
            "point the clients at the new primary yourself, or run this command again",
        );
    }

    /// It runs once for each pause.
    pub fn resume(&mut self) {
        if std::mem::take(&mut self.is_paused) {
            let outcome = run("--on-resume", self.on_resume.as_deref(), &Interrupt::default());
            self.report(outcome, "if the clients are still held, let them go on yourself");
        }
    }

    fn report(&mut self, outcome: Result<()>, fix: &str) {
        if let Err(error) = outcome {
            log::error!("{}", error.with_hint(fix));
            self.has_failed = true;
        }
    }
}

/// The command has a process group of its own, so that Ctrl-C does not cut it short. No message repeats it, since
/// it may hold a password.
fn run(flag: &str, command: Option<&str>, interrupt: &Interrupt) -> Result<()> {
    let Some(command) = command else { return Ok(()) };
    let failed = |cause: String| Error::fatal(format!("the command of {flag} failed: {cause}"));
    let mut shell = Command::new("sh");
    shell.args(["-c", command]).stdin(Stdio::null()).stdout(std::io::stderr()).process_group(0);
    let mut child = shell.spawn().map_err(|error| failed(error.to_string()))?;
    loop {
        match child.try_wait().map_err(|error| failed(error.to_string()))? {
            Some(status) if status.success() => return Ok(()),
            Some(status) => return Err(failed(status.to_string())),
            None => {}
        }
        if let Err(error) = interrupt.sleep(POLL) {
            let _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
            let _ = child.wait();
            return Err(error);
        }
    }
}

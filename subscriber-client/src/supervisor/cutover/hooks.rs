//! The user's shell commands around the pause, which hold a pooler's clients and repoint them.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};

use crate::model::error::{Error, Result};
use crate::model::interrupt::Interrupt;

const POLL: Duration = Duration::from_millis(1);

#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "Hooks for a pooler")]
pub struct Hooks {
    /// A shell command that holds the clients; it runs after the slow checks, and counts towards --max-pause
    #[arg(long, value_name = "CMD")]
    pub on_pause: Option<String>,
    /// A shell command that points the clients at the new primary; it runs only once that is decided
    #[arg(long, value_name = "CMD")]
    pub on_switch: Option<String>,
    /// A shell command that lets the clients go on; it runs after every pause, also one that failed
    #[arg(long, value_name = "CMD")]
    pub on_resume: Option<String>,
    #[arg(skip)]
    is_paused: bool,
    /// A hook has failed after it could no longer stop the cutover.
    #[arg(skip)]
    pub has_failed: bool,
}

impl Hooks {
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

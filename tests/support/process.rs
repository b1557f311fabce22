use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

use super::wait;

#[derive(Debug)]
pub struct Output {
    /// `None` if a signal ended the process.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    #[track_caller]
    pub fn exited(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "\n{}{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn succeeded(self) -> Self {
        self.exited(0)
    }

    /// Demands exit code 1 and all these words.
    #[track_caller]
    pub fn failed(self, words: &[&str]) -> Self {
        self.exited(1).says(words)
    }

    #[track_caller]
    pub fn says(self, words: &[&str]) -> Self {
        for word in words {
            assert!(self.mentions(word), "no {word:?} in:\n{}{}", self.stdout, self.stderr);
        }
        self
    }

    pub fn mentions(&self, word: &str) -> bool {
        self.stdout.contains(word) || self.stderr.contains(word)
    }

    /// The commit LSN that a stop names.
    pub fn commit_lsn(&self) -> &str {
        self.stderr.split_once("commit LSN ").unwrap().1.split(':').next().unwrap()
    }

    /// All that follows "run: " in the fix of the message that has these words.
    #[track_caller]
    pub fn fix_of(&self, words: &str) -> String {
        let mut lines =
            self.stdout.lines().chain(self.stderr.lines()).skip_while(|line| !line.contains(words));
        let fix = lines
            .find(|line| {
                line.contains("if the source has dropped it")
                    || line.contains("fix: ") && !line.contains("if it is your own")
            })
            .and_then(|line| line.split_once(", run: "));
        fix.unwrap_or_else(|| {
            panic!("no statement for {words:?} in:\n{}{}", self.stdout, self.stderr)
        })
        .1
        .to_owned()
    }

    /// The SQL that the fix of each failure tells the user to run on this side.
    pub fn fixes(&self, side: &str) -> String {
        let markers = ["fix:", "if the source has dropped it,"]
            .map(|start| format!("{start} on the {side}, run: "));
        let lines: Vec<&str> = self.stdout.lines().chain(self.stderr.lines()).collect();
        let lines =
            lines.windows(2).filter(|pair| !pair[0].starts_with("warning")).map(|pair| pair[1]);
        let fixes: String = lines
            .filter_map(|line| markers.iter().find_map(|marker| line.split_once(marker)))
            .map(|(_, fix)| format!("{fix}\n"))
            .collect();
        assert!(!fixes.is_empty(), "no fix for the {side} in:\n{}{}", self.stdout, self.stderr);
        fixes
    }
}

/// It is killed when it is dropped.
pub struct Process {
    child: Child,
    files: [NamedTempFile; 2],
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let files = [(); 2].map(|()| NamedTempFile::new().unwrap());
        command
            .stdin(Stdio::null())
            .stdout(files[0].reopen().unwrap())
            .stderr(files[1].reopen().unwrap());
        Self { child: command.spawn().unwrap(), files }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    fn read(&self, file: usize) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.files[file]).unwrap()).into_owned()
    }

    pub fn output(&self) -> String {
        self.read(0)
    }

    pub fn log(&self) -> String {
        self.read(1)
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    #[track_caller]
    pub fn wait_for_log(&mut self, words: &str) {
        wait(words, || !self.is_running() || self.log().contains(words));
        assert!(self.log().contains(words), "it exited without {words:?}");
    }

    #[track_caller]
    pub fn wait(mut self) -> Output {
        wait("a process to exit", || !self.is_running());
        Output { code: self.child.wait().unwrap().code(), stdout: self.read(0), stderr: self.log() }
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    #[track_caller]
    pub fn wait_until_suspended(&self) {
        let status = format!("/proc/{}/status", self.pid());
        wait("a process to suspend itself", || {
            std::fs::read_to_string(&status).unwrap().contains("T (stopped)")
        });
    }

    /// SIGTERM, after which it must exit with 0.
    #[track_caller]
    pub fn stop(self) -> Output {
        self.signal(Signal::TERM);
        self.wait().succeeded()
    }

    /// A figure of its memory in kB, such as `VmHWM`.
    pub fn memory(&self, name: &str) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        status
            .split_once(&format!("{name}:"))
            .unwrap()
            .1
            .split_whitespace()
            .next()
            .unwrap()
            .parse()
            .unwrap()
    }

    pub fn http(&self, path: &str) -> String {
        let log = self.log();
        let address = log.split_once("http://").unwrap().1.lines().next().unwrap();
        let mut stream = TcpStream::connect(address).unwrap();
        write!(stream, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).unwrap();
        response
    }

    #[track_caller]
    pub fn metric(&self, name: &str) -> f64 {
        let (metrics, prefix) = (self.http("/metrics"), format!("pgmi_{name}{{slot=\"s\"}} "));
        metrics.lines().find_map(|line| line.strip_prefix(&prefix)).expect(name).parse().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<&str> = log.lines().collect();
            eprintln!(
                "--- the process logged:\n{}",
                lines[lines.len().saturating_sub(25)..].join("\n")
            );
        }
    }
}

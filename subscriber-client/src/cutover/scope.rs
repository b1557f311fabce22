//! What one cutover hands over: a subscription, or all those of a move.

use pgmi_core::model::error::Result;
use pgmi_core::model::options::LeftBehind;
use pgmi_core::model::server_difference::Accepted;

use crate::pg::{Endpoints, Interrupt, joined, label};
use crate::telemetry::say_servers;

#[derive(Clone)]
pub struct CutoverOptions {
    pub no_verify: bool,
    pub no_refresh: bool,
    pub ignore_schema: bool,
    pub accepted: Accepted,
    pub jobs: usize,
    pub is_fenced: bool,
    pub is_dry_run: bool,
    pub reverse: bool,
    pub max_pause: std::time::Duration,
    pub leave_behind: Vec<LeftBehind>,
}

/// What becomes of another command that keeps the cutover's lock.
#[derive(Clone, Copy, PartialEq)]
pub enum Rival {
    Stays,
    IsEnded,
}

/// How a cutover of several subscriptions was decided.
pub struct Decided {
    pub is_fenced: bool,
    pub leave_behind: Vec<LeftBehind>,
}

/// The row that decides for all the subscriptions of a move, and what they have in common.
pub trait WholeMove: Sync {
    /// The source's database in which the way back gets its row.
    fn source_home(&self) -> &str;
    /// Takes the lock without which nobody decides or lifts a fence. It gives up one that it has.
    fn lock(&self, rival: Rival) -> Result<()>;
    /// It reads the row over the connection that took the lock, and so proves that the lock is still held.
    fn decision(&self) -> Result<Option<Decided>>;
    /// Brings the roles in step, and fails for what would keep `decide` from working.
    fn check(&self, options: &CutoverOptions) -> Result<()>;
    /// The commit point. Every subscription is fenced and drained by then.
    fn decide(&self, options: &CutoverOptions, limit: &Interrupt) -> Result<()>;
    /// Whether `decide` has sent its commit.
    fn may_have_decided(&self) -> bool;
    /// Removes what `check` and `decide` have prepared.
    fn undo(&self) -> Result<()>;
    /// For when every subscription has finished.
    fn clean_up(&self) -> Result<()>;
}

/// One subscription.
#[derive(Clone)]
pub struct Part {
    /// Only where there are several.
    pub database: Option<String>,
    pub endpoints: Endpoints,
}

impl Part {
    /// The messages and the error of `work` name the database.
    pub fn run<T>(&self, work: impl FnOnce(&Endpoints) -> Result<T>) -> Result<T> {
        label::in_database(self.database.as_deref(), || work(&self.endpoints))
    }
}

#[derive(Clone)]
pub struct CutoverScope<'a> {
    /// The databases that the connection strings name.
    pub servers: Endpoints,
    pub parts: Vec<Part>,
    pub whole: Option<&'a dyn WholeMove>,
}

impl CutoverScope<'_> {
    pub fn of_one(endpoints: Endpoints) -> Self {
        Self {
            parts: vec![Part { database: None, endpoints: endpoints.clone() }],
            servers: endpoints,
            whole: None,
        }
    }

    /// For the work that has to be done even after a signal.
    pub fn uninterrupted(&self) -> Self {
        let never = Interrupt::default();
        let of_part =
            |part: &Part| Part { endpoints: part.endpoints.interrupted_by(&never), ..part.clone() };
        Self {
            servers: self.servers.interrupted_by(&never),
            parts: self.parts.iter().map(of_part).collect(),
            ..*self
        }
    }

    /// Gives each subscription a thread, and its own one of `items`.
    pub fn side_by_side<I: Send, T: Send>(
        &self,
        items: impl IntoIterator<Item = I>,
        work: impl Fn(I) -> Result<T> + Sync,
    ) -> Vec<Result<T>> {
        std::thread::scope(|scope| {
            let work = &work;
            let threads: Vec<_> = (self.parts.iter().zip(items))
                .map(|(part, item)| scope.spawn(move || part.run(|_| work(item))))
                .collect();
            threads.into_iter().map(|thread| joined(thread.join())).collect()
        })
    }

    /// The source and the target, for messages.
    pub fn names(&self) -> [String; 2] {
        match self.parts.as_slice() {
            [Part { database: None, endpoints }] => {
                [endpoints.source.to_string(), endpoints.target.to_string()]
            }
            _ => [self.servers.source.host_and_port(), self.servers.target.host_and_port()],
        }
    }

    pub fn say_servers(&self) {
        let [source, target] = self.names();
        say_servers(source, target);
    }
}

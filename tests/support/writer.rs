use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use pgmi_harness::connect;

use super::{Db, Session, wait};

#[derive(Default)]
struct Shared {
    is_done: AtomicBool,
    acknowledged: Mutex<Vec<String>>,
    errors: Mutex<Vec<String>>,
}

/// An application that repeats a transaction, and reconnects after any error.
pub struct Writer {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl Writer {
    /// It keeps the last value that each transaction returns, and has written some when this returns.
    pub fn start(database: &Db, transaction: &str) -> Self {
        let (conninfo, transaction) = (database.conninfo.clone(), transaction.to_owned());
        let shared = Arc::new(Shared::default());
        let own = shared.clone();
        let thread = thread::spawn(move || {
            let mut session = None;
            while !own.is_done.load(Relaxed) {
                thread::sleep(Duration::from_millis(2));
                session = session.or_else(|| connect(&conninfo).ok().map(Session));
                match session.as_mut().map(|session| session.try_rows(&transaction)) {
                    Some(Ok(mut rows)) => {
                        own.acknowledged.lock().unwrap().push(rows.pop().unwrap_or_default())
                    }
                    failure => {
                        own.errors.lock().unwrap().push(format!("{failure:?}"));
                        session = None;
                        thread::sleep(Duration::from_millis(20));
                    }
                }
            }
        });
        let writer = Self { shared, thread: Some(thread) };
        writer.wait_for_more();
        writer
    }

    pub fn wait_for_more(&self) {
        let count = || self.shared.acknowledged.lock().unwrap().len();
        let before = count();
        wait("a writer to commit", || count() > before + 5);
    }

    pub fn stop(mut self) -> Self {
        self.shared.is_done.store(true, Relaxed);
        self.thread.take().into_iter().for_each(|thread| thread.join().unwrap());
        self
    }

    /// Demands that `table` has a row with each acknowledged `id`. Returns the errors that it met.
    #[track_caller]
    pub fn assert_all_in(self, database: &Db, table: &str) -> Vec<String> {
        let shared = self.stop().shared.clone();
        let ids = shared.acknowledged.lock().unwrap().join(",");
        let lost = database
            .rows(&format!("SELECT unnest('{{{ids}}}'::int8[]) EXCEPT ALL SELECT id FROM {table}"));
        assert_eq!(lost, [""; 0]);
        shared.errors.lock().unwrap().clone()
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.shared.is_done.store(true, Relaxed);
    }
}

//! Ctrl-C becomes an error, so that databases, slots and clusters are still removed.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use anyhow::{Result, ensure};
use signal_hook::consts::{SIGINT, SIGTERM};

static IS_RAISED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// A second signal ends the process at once.
pub fn listen() -> Result<()> {
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register_conditional_shutdown(signal, 1, IS_RAISED.clone())?;
        signal_hook::flag::register(signal, IS_RAISED.clone())?;
    }
    Ok(())
}

pub fn check() -> Result<()> {
    ensure!(!IS_RAISED.load(Relaxed), "interrupted");
    Ok(())
}

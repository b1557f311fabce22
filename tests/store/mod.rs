//! The state that earlier releases have stored.

mod release;
mod state_versions;

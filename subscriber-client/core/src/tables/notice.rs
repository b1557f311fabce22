//! What to tell the user about a table.

/// What to tell the user once the records are saved.
#[derive(Debug, Clone, PartialEq)]
pub enum Notice {
    Info(String),
    Warning(String),
}

impl Notice {
    pub fn log(&self) {
        match self {
            Self::Info(text) => log::info!("{text}"),
            Self::Warning(text) => log::warn!("{text}"),
        }
    }
}

//! The man pages and shell completions of the packages, made from the command line's own help.

use std::path::Path;

use clap::CommandFactory;
use clap_complete::Shell;
use pgmi_core::model::error::{Error, Result};

use super::arguments::Cli;

pub fn write(dir: &Path) -> Result<bool> {
    let completions = |shell: Shell| {
        clap_complete::generate_to(shell, &mut Cli::command(), "pgmi", dir).map(drop)
    };
    std::fs::create_dir_all(dir)
        .and_then(|()| clap_mangen::generate_to(Cli::command(), dir))
        .and_then(|()| [Shell::Bash, Shell::Zsh, Shell::Fish].into_iter().try_for_each(completions))
        .map_err(|error| Error::fatal(format!("cannot write to {}: {error}", dir.display())))?;
    Ok(true)
}

//! The flags that stand for types of `pgmi-core`, which knows nothing of the command line.

use clap::{Args, ValueEnum};
use pgmi_core::model::options::{OnConflict, Plugin, SchemaOptions, SwitchedOff};

use crate::cutover::Hooks;

#[derive(Clone, Copy, ValueEnum)]
pub enum ConflictChoice {
    /// Stop before the transaction that has the conflict
    Stop,
    /// Keep the target's row
    Skip,
    /// Take the source's row
    Overwrite,
}

impl From<ConflictChoice> for OnConflict {
    fn from(choice: ConflictChoice) -> Self {
        match choice {
            ConflictChoice::Stop => Self::Stop,
            ConflictChoice::Skip => Self::Skip,
            ConflictChoice::Overwrite => Self::Overwrite,
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum PluginChoice {
    /// pgmi's own, which is the fastest and sends the least
    PgmiOutput,
    /// PostgreSQL's own, which every source has
    Pgoutput,
}

impl From<PluginChoice> for Plugin {
    fn from(choice: PluginChoice) -> Self {
        match choice {
            PluginChoice::PgmiOutput => Self::PgmiOutput,
            PluginChoice::Pgoutput => Self::Pgoutput,
        }
    }
}

/// The choices about the schema that a subscription remembers, and the flags that end them.
#[derive(Clone, Copy, Args)]
pub struct SchemaChoices {
    /// Let pgmi's role own the objects that it creates. The subscription remembers it until --owner
    #[arg(long)]
    no_owner: bool,
    /// Do not copy grants or default privileges. The subscription remembers it until --acl
    #[arg(long, visible_alias = "no-privileges")]
    no_acl: bool,
    /// Switch off the --copy-schema of an earlier run
    #[arg(long, conflicts_with = "copy_schema")]
    no_copy_schema: bool,
    /// Switch off the --ddl of an earlier run
    #[arg(long, conflicts_with = "ddl")]
    no_ddl: bool,
    /// Switch off the --no-owner of an earlier run
    #[arg(long, conflicts_with = "no_owner")]
    owner: bool,
    /// Switch off the --no-acl of an earlier run
    #[arg(long, conflicts_with = "no_acl")]
    acl: bool,
}

impl SchemaChoices {
    pub fn options(self) -> SchemaOptions {
        SchemaOptions { no_owner: self.no_owner, no_acl: self.no_acl, is_way_back: false }
    }

    pub fn switched_off(self) -> SwitchedOff {
        SwitchedOff {
            no_copy_schema: self.no_copy_schema,
            no_ddl: self.no_ddl,
            owner: self.owner,
            acl: self.acl,
        }
    }
}

#[derive(Clone, Args)]
#[command(next_help_heading = "Hooks for a pooler")]
pub struct HookArguments {
    /// A shell command that holds the pooler's clients. It runs after the slow checks
    #[arg(long, value_name = "CMD")]
    on_pause: Option<String>,
    /// A shell command that points them at the new primary. It runs only if the cutover completes
    #[arg(long, value_name = "CMD")]
    on_switch: Option<String>,
    /// A shell command that lets them go on. It runs after every pause, also one that has failed
    #[arg(long, value_name = "CMD")]
    on_resume: Option<String>,
}

impl HookArguments {
    pub fn hooks(&self) -> Hooks {
        Hooks::new(self.on_pause.clone(), self.on_switch.clone(), self.on_resume.clone())
    }
}

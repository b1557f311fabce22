//! What a database needs of its server, and pg_dump does not bring: the roles that it uses, and the settings.

pub mod roles;
pub mod settings;

use pgmi_core::model::error::{Result, Warning};
use pgmi_core::model::options::SubscriptionOptions;
use pgmi_core::model::role::{self, RoleComparison};
use pgmi_core::model::server_difference::ServerDifference;
use pgmi_core::model::server_settings::SettingsComparison;
use pgmi_core::model::sql;

use crate::pg::Connection;

#[derive(Default)]
pub struct ServerComparison {
    /// A cutover refuses each of these.
    pub differences: Vec<ServerDifference>,
    /// What could not be compared.
    pub warnings: Vec<Warning>,
    /// A sentence on the settings that differ and only tune.
    pub tuning: Option<String>,
}

impl ServerComparison {
    /// Under `--map` there is nothing to compare, since the tables move into a database that has a life of its own.
    pub fn of(
        options: &SubscriptionOptions,
        source: &mut Connection,
        target: &mut Connection,
    ) -> Result<Self> {
        if !options.map.is_empty() {
            return Ok(Self::default());
        }
        // A move sees to the roles of all its databases at once.
        let roles = if options.part_of.is_some() {
            RoleComparison::default()
        } else {
            let [wanted, present] = roles::read_both(options.schema, source, target)?;
            role::compare(&wanted, &present, target.capabilities().has_set_role_option)
        };
        let database: String = target.query("SELECT current_database()")?.get(0)?;
        Ok(Self::new(roles, settings::compare(Some(&database), source, target)?))
    }

    pub fn new(roles: RoleComparison, settings: SettingsComparison) -> Self {
        let mut warnings = Vec::new();
        warnings.extend((!roles.unknown_passwords.is_empty()).then(|| Warning {
            what: format!(
                "pgmi cannot tell whether these roles have the same password on both servers: {}",
                sql::list(&roles.unknown_passwords)
            ),
            fix: "before the cutover, log in to the target as each of them".into(),
        }));
        warnings.extend((!settings.unknown.is_empty()).then(|| Warning {
            what: format!(
                "pgmi's role cannot see the servers' own values of these settings: {}",
                sql::list(&settings.unknown)
            ),
            fix: "before the cutover, compare them with SHOW, as another role".into(),
        }));
        let tuning = (!settings.tuning.is_empty()).then(|| {
            format!(
                "these settings differ, but do not change results: {}",
                sql::list(&settings.tuning)
            )
        });
        Self { differences: [roles.differences, settings.differences].concat(), warnings, tuning }
    }
}

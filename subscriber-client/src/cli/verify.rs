//! `pgmi verify`: prints what the comparison of the tables finds.

use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::sql::TableName;

use super::arguments::Verify;
use crate::subscription::{
    SubscriptionHandle, VerifyRequest, find_table, schema_differences, verdict,
};
use crate::telemetry::say;

pub fn verify(client: &mut SubscriptionHandle, arguments: &Verify) -> Result<bool> {
    let mut request =
        VerifyRequest { tables: None, repairs: arguments.repair, jobs: arguments.jobs.into() };
    if !arguments.tables.is_empty() {
        let published = client.published(&mut client.endpoints().source.connect()?)?;
        let names: Vec<TableName> =
            published.tables.iter().map(|table| table.name.clone()).collect();
        let tables = arguments.tables.iter().map(|argument| find_table(argument, &names));
        request.tables = Some(tables.collect::<Result<_>>()?);
    }
    let check_schemas = |client: &mut SubscriptionHandle| match request.tables {
        None => schema_differences::check(client),
        Some(_) => Ok(Vec::new()),
    };
    if arguments.json {
        let mut report = verdict::compare(client, &request, |_| {})?;
        report.schema_differences = check_schemas(client)?;
        report.equal &= report.schema_differences.is_empty();
        say(serde_json::to_string_pretty(&report).map_err(Error::unexpected)?);
        return Ok(report.equal);
    }
    let has_equal_rows = verdict::compare_rows(client, &request)?;
    let differences = check_schemas(client)?;
    differences.iter().for_each(|what| say(format!("{:<16}{what}", "DIFFERENT")));
    Ok(has_equal_rows && differences.is_empty())
}

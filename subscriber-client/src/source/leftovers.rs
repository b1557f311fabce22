//! What the source holds that replication does not move.

use pgmi_core::bind;
use pgmi_core::model::capabilities::Capabilities;
use pgmi_core::model::captured::IS_PUBLICATION;
use pgmi_core::model::error::{Error, Result, Warning};
use pgmi_core::model::fingerprint::RowFilter;
use pgmi_core::model::oid::SourceOid;
use pgmi_core::model::options::{LeftBehind, SubscriptionOptions};
use pgmi_core::model::query::Query;
use pgmi_core::model::sql::{self, TableName};
use pgmi_wire::internal::{STATE_SCHEMA, STATE_TABLES};
use serde::Deserialize;

use super::description::SourceTable;
use super::published_tables::PublishedTables;
use super::publishing::{HAS_VIRTUAL_COLUMN, Needs, statement_to_add};
use super::replica_identity::HAS_KEY;
use crate::pg::Connection;

const MAX_NAMED: usize = 20;
/// A transaction has room for the locks of only so many tables.
const PROBES_PER_TRANSACTION: usize = 500;

pub struct Leftover {
    pub kind: LeftBehind,
    pub what: String,
    pub fix: String,
}

pub struct Leftovers {
    pub data: Vec<Leftover>,
    /// The tables that would be among `data` if they had rows.
    pub empty_tables: Vec<(SourceOid, LeftBehind)>,
}

/// A table that is not published.
#[derive(Deserialize)]
pub struct OtherTable {
    pub oid: SourceOid,
    pub name: TableName,
    pub is_unlogged: bool,
    has_blocks: bool,
    pub may_read: bool,
    /// For an extension's table, the WHERE clause for the rows that are the user's.
    pub condition: String,
}

/// A condition on a row `c` of `pg_class`, that no publication can send the table, and that pgmi moves it beside the stream.
pub fn is_unstreamed(options: &SubscriptionOptions) -> String {
    format!(
        "CASE relpersistence WHEN 'u' THEN {} ELSE {} AND ({HAS_VIRTUAL_COLUMN} AND NOT {HAS_KEY} \
             OR EXISTS (SELECT FROM pg_extension WHERE extcondition[array_position(extconfig, c.oid)] <> '')) END",
        options.moves(LeftBehind::Unlogged),
        options.moves(LeftBehind::Unpublished)
    )
}

/// The query for the tables that meet this condition, but for those that are `moved` or no part of the subscription.
fn other_tables(
    condition: &str,
    mut moved: Vec<SourceOid>,
    options: &SubscriptionOptions,
    source: Capabilities,
) -> Query<'static> {
    moved.extend(options.way_back.iter().flat_map(|way_back| &way_back.own_tables));
    let is_excluded = options.exclusions.has_relation("c.oid");
    let query =
        format!("{} AND {condition} AND NOT {is_excluded}", include_str!("other_tables.sql"));
    bind!(source.spell(&query), moved, STATE_SCHEMA, STATE_TABLES.as_slice())
}

/// The tables that meet `is_unstreamed`.
pub fn unstreamed_tables(
    source: &mut Connection,
    options: &SubscriptionOptions,
) -> Result<Vec<OtherTable>> {
    if options.part_of.is_none() {
        return Ok(Vec::new());
    }
    source.select(other_tables(&is_unstreamed(options), Vec::new(), options, source.capabilities()))
}

impl Leftovers {
    pub fn find(
        source: &mut Connection,
        published: &PublishedTables,
        options: &SubscriptionOptions,
    ) -> Result<Self> {
        let moved = published.tables.iter().flat_map(|table| table.fingerprint.oids()).collect();
        let others = other_tables(
            &format!("NOT {}", is_unstreamed(options)),
            moved,
            options,
            source.capabilities(),
        );
        let replies = source.run_all([
            others.rows_as_json(),
            bind!(
                "SELECT count(*) FROM pg_largeobject_metadata WHERE NOT $1",
                options.moves(LeftBehind::LargeObjects)
            ),
        ])?;
        let [others, large_objects] = replies.as_slice() else {
            return Err(Error::unexpected("too few results"));
        };
        let (others, large_objects): (Vec<OtherTable>, u64) =
            (others.json()?, large_objects.get(0)?);
        let (filled, empty) = split_by_rows(others, source)?;

        let mut data = Vec::new();
        let mut add = |kind: LeftBehind, what: &str, names: Vec<&TableName>, fix: String| {
            let more =
                names.len().checked_sub(MAX_NAMED + 1).map(|more| format!("and {} more", more + 1));
            let named =
                sql::list(names.iter().take(MAX_NAMED).map(ToString::to_string).chain(more));
            data.extend((!names.is_empty()).then(|| Leftover {
                kind,
                what: format!("{what} {named}"),
                fix,
            }));
        };
        let of_kind = |is_unlogged: bool| -> Vec<&TableName> {
            filled
                .iter()
                .filter(|table| table.is_unlogged == is_unlogged)
                .map(|table| &table.name)
                .collect()
        };
        let unlogged = of_kind(true);
        let unpublished = of_kind(false);
        let publications = published.arguments();
        if !unlogged.is_empty() {
            let set_logged = sql::join(
                unlogged.iter().map(|name| format!("ALTER TABLE {name} SET LOGGED;")),
                " ",
            );
            let fix = Needs::of(unlogged.iter().copied(), source)?.fix(
                &publications,
                &set_logged,
                source,
            )?;
            let fix = format!("to move them, make them LOGGED on the target too, and {fix}");
            add(LeftBehind::Unlogged, "the rows of unlogged table(s)", unlogged, fix);
        }
        if let Some(publication) = publications.first().filter(|_| !unpublished.is_empty()) {
            let publish = statement_to_add(publication, &unpublished, source)?;
            let fix = Needs::of(unpublished.iter().copied(), source)?.fix(
                &publications[..1],
                &publish,
                source,
            )?;
            let first = match options.way_back {
                Some(_) => {
                    "to move them, create them on the target, where they must be empty. If they are older than the cutover, then"
                }
                None => "to move them,",
            };
            add(
                LeftBehind::Unpublished,
                "the rows of unpublished table(s)",
                unpublished,
                format!("{first} {fix}"),
            );
        }
        type Applies = fn(&SourceTable) -> bool;
        let partial: [(&str, Applies); 3] = [
            ("the rows that a row filter leaves out of", |table| {
                table.fingerprint.row_filter != RowFilter::None
            }),
            ("the columns that a column list leaves out of", |table| table.leaves_out_columns),
            ("the kinds of change that are not published for", |table| {
                !table.fingerprint.publishes_all_actions()
            }),
        ];
        for (what, applies) in partial {
            let names =
                published.tables.iter().filter(|table| applies(table)).map(|table| &table.name);
            let fix = "to move them, publish those tables whole, and run pgmi resync for them";
            add(LeftBehind::Unpublished, what, names.collect(), fix.to_owned());
        }
        data.extend((large_objects > 0).then(|| Leftover {
            kind: LeftBehind::LargeObjects,
            what: format!("{large_objects} large object(s)"),
            fix: "pgmi migrate moves them. Or move them yourself once writes have stopped, with pg_dump --data-only --blobs --exclude-table-data='*.*'".into(),
        }));
        let kind = |table: &OtherTable| {
            if table.is_unlogged { LeftBehind::Unlogged } else { LeftBehind::Unpublished }
        };
        Ok(Self {
            data,
            empty_tables: empty.iter().map(|table| (table.oid, kind(table))).collect(),
        })
    }

    /// Fails unless the user has accepted the kind of each.
    pub fn check_accepted(&self, accepted: &[LeftBehind]) -> Result<()> {
        let refused: Vec<&Leftover> =
            self.data.iter().filter(|leftover| !accepted.contains(&leftover.kind)).collect();
        if refused.is_empty() {
            return Ok(());
        }
        let mut kinds: Vec<LeftBehind> = self.data.iter().map(|leftover| leftover.kind).collect();
        kinds.dedup();
        let mut fixes: Vec<&str> = refused.iter().map(|leftover| leftover.fix.as_str()).collect();
        fixes.dedup();
        Err(Error::stop(
            format!(
                "this would stay behind on the source: {}",
                sql::join(refused.iter().map(|leftover| &leftover.what), "; ")
            ),
            format!(
                "{}\n  or accept that with --leave-behind {}",
                fixes.join("\n  "),
                sql::join(kinds, ",")
            ),
        ))
    }
}

/// Returns the tables that have rows, and the others. One that cannot be read counts as having rows if it has blocks.
fn split_by_rows(
    tables: Vec<OtherTable>,
    source: &mut Connection,
) -> Result<(Vec<OtherTable>, Vec<OtherTable>)> {
    let (to_probe, known): (Vec<OtherTable>, Vec<OtherTable>) =
        tables.into_iter().partition(|table| table.has_blocks && table.may_read);
    let (mut filled, mut empty): (Vec<OtherTable>, Vec<OtherTable>) =
        known.into_iter().partition(|table| table.has_blocks);
    let mut replies = Vec::new();
    for chunk in to_probe.chunks(PROBES_PER_TRANSACTION) {
        let probes = chunk.iter().map(|table| {
            format!("SELECT FROM ONLY {} {} LIMIT 1", table.name.quoted(), table.condition)
        });
        let probes: Vec<String> = probes.collect();
        replies.extend(source.run_all(probes.iter().map(Query::from))?);
    }
    for (table, reply) in to_probe.into_iter().zip(replies) {
        if reply.rows > 0 { filled.push(table) } else { empty.push(table) }
    }
    filled.sort_by(|a, b| a.name.cmp(&b.name));
    Ok((filled, empty))
}

/// The source's own publications and subscriptions. They hold no data, so they stop no cutover.
pub fn replication_objects(source: &mut Connection, followed: &[String]) -> Result<Vec<Warning>> {
    let publications: Vec<String> = source.column(bind!(
        format!(
            "SELECT quote_ident(pubname) FROM pg_publication WHERE pubname <> ALL ($1) AND NOT {IS_PUBLICATION} \
             AND pubname !~ '^pgmi_(slot|had)_' ORDER BY 1"
        ),
        followed
    ))?;
    let subscriptions: Vec<String> = source.column(
        "SELECT quote_ident(subname) FROM pg_subscription \
         WHERE subdbid = (SELECT oid FROM pg_database WHERE datname = current_database()) ORDER BY 1",
    )?;
    let found = [("publication", publications), ("subscription", subscriptions)].into_iter();
    Ok(found
        .filter(|(_, names)| !names.is_empty())
        .map(|(kind, names)| Warning {
            what: format!("{kind}(s) {}", sql::list(&names)),
            fix: "if they are still needed, create them on the target after the cutover; pg_dump --schema-only prints them".into(),
        })
        .collect())
}
